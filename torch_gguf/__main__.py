from torch_gguf.cli import main

raise SystemExit(main())
