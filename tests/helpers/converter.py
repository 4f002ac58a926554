"""Runs llama.cpp's converter on checkpoints. It needs a process with its own `gguf`.

A checkpoint with settings for images gives a projector too. The others go without their vocabularies.

python converter.py LLAMA_CPP_SOURCE CHECKPOINT...
"""

import json
import sys
import traceback
from pathlib import Path


def no_vocabulary(self):
    self.gguf_writer.add_tokenizer_model("none")


def byte_level_vocabulary(self):
    self.get_vocab_base_pre = lambda tokenizer: "smollm"  # It knows a split only by a real vocabulary's hash.
    self._set_vocab_gpt2()


def convert(folder):
    import conversion
    import gguf

    settings, sees = conversion.ModelBase.load_hparams(folder, False), (folder / "preprocessor_config.json").exists()
    if sees:
        projector = conversion.get_model_class(settings["architectures"][0], mmproj=True)
        projector(folder, gguf.LlamaFileType.MOSTLY_Q8_0, folder / "mmproj-theirs.gguf").write()
    text_classes = {"idefics3": "LlamaForCausalLM", "llava": "LlamaForCausalLM", "lfm2_vl": "Lfm2ForCausalLM"}
    name = text_classes.get(settings["model_type"], settings["architectures"][0])
    converter = conversion.get_model_class(name)
    for each in (converter, *vars(converter).values()):  # One class hands its work to those inside it.
        if isinstance(each, type) and hasattr(each, "set_vocab"):
            each.set_vocab = byte_level_vocabulary if sees else no_vocabulary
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
