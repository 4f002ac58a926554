"""PEFT's LoRA as llama.cpp's adapter files, and back."""

import importlib.util
from typing import TYPE_CHECKING

from torch_gguf.versions import require

if TYPE_CHECKING or importlib.util.find_spec("peft"):
    require("peft")
    from torch_gguf.hf.adapters.loading import load_adapter
    from torch_gguf.hf.adapters.saving import save_adapter
else:  # PEFT is optional, and `from torch_gguf import *` has to work without it

    def load_adapter(*args: object, **kwargs: object) -> None:
        raise ImportError("adapters need PEFT: pip install peft")

    save_adapter = load_adapter

__all__ = ["load_adapter", "save_adapter"]
