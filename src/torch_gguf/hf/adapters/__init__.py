"""PEFT's LoRA as llama.cpp's adapter files, and back."""

try:
    import peft  # noqa: F401
except ImportError as error:
    raise ImportError("adapters need PEFT: pip install peft") from error

from torch_gguf.hf.adapters.loading import load_adapter
from torch_gguf.hf.adapters.saving import save_adapter

__all__ = ["load_adapter", "save_adapter"]
