"""All that knows the insides of PEFT. Importing this package does not import PEFT."""

from torch_gguf.peft import wrappers  # noqa: F401  (importing it makes it wait for the first packed module)
