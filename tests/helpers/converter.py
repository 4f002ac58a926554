"""Runs llama.cpp's converter on checkpoints, without their vocabularies. It needs a process with its own `gguf`.

python converter.py LLAMA_CPP_SOURCE CHECKPOINT...
"""

import json
import sys
import traceback
from pathlib import Path


def no_vocabulary(self):
    self.gguf_writer.add_tokenizer_model("none")


def convert(folder):
    import conversion
    import gguf

    converter = conversion.get_model_class(conversion.ModelBase.load_hparams(folder, False)["architectures"][0])
    for each in (converter, *vars(converter).values()):  # One class hands its work to those inside it.
        if isinstance(each, type) and hasattr(each, "set_vocab"):
            each.set_vocab = no_vocabulary
    converter.no_mtp = converter.supports_mtp_export
    # Left to itself, it would let transformers rename and add to the keys of a published config.
    options = {"hparams": json.loads(raw.read_text())} if (raw := folder / "published.json").exists() else {}
    converter(folder, gguf.LlamaFileType.MOSTLY_Q8_0, folder / "theirs.gguf", **options).write()


if __name__ == "__main__":
    source, *folders = map(Path, sys.argv[1:])
    sys.path[:1] = [str(source / "gguf-py"), str(source)]
    for folder in folders:
        try:
            convert(folder)
        except Exception:
            (folder / "failure").write_text(traceback.format_exc())
