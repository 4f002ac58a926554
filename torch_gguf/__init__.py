"""GGUF as a first-class quantized weight in PyTorch and transformers."""

import importlib
from typing import TYPE_CHECKING, Any

from torch_gguf.checkpoint.load_into import load_into
from torch_gguf.checkpoint.tensors import load_file, save_file
from torch_gguf.errors import GGUFError
from torch_gguf.file import GGUFFile
from torch_gguf.nn import QuantLinear
from torch_gguf.peft.merge import requantize
from torch_gguf.quantization import quantize
from torch_gguf.quantization.in_place import quantize_
from torch_gguf.tensor import GGUFTensor

if TYPE_CHECKING:
    from torch_gguf.hf.adapters import load_adapter, save_adapter
    from torch_gguf.hf.api import from_pretrained
    from torch_gguf.hf.by_name import enable
    from torch_gguf.hf.calibration.importance import Importance
    from torch_gguf.hf.decoding.compile import compile
    from torch_gguf.hf.export import save_model
    from torch_gguf.hf.loading.processor import load_processor
    from torch_gguf.hf.tokenizer import load_tokenizer

__version__ = "0.2.0"

__all__ = [
    "GGUFError",
    "GGUFFile",
    "GGUFTensor",
    "Importance",
    "QuantLinear",
    "compile",
    "enable",
    "from_pretrained",
    "load_adapter",
    "load_file",
    "load_into",
    "load_processor",
    "load_tokenizer",
    "quantize",
    "quantize_",
    "requantize",
    "save_adapter",
    "save_file",
    "save_model",
]

# These need transformers, which takes seconds to import.
_IMPORTED_ON_USE = {
    "Importance": "hf.calibration.importance",
    "save_model": "hf.export",
    "load_adapter": "hf.adapters",
    "save_adapter": "hf.adapters",
    "compile": "hf.decoding.compile",
    "enable": "hf.by_name",
    "from_pretrained": "hf.api",
    "load_processor": "hf.loading.processor",
    "load_tokenizer": "hf.tokenizer",
}

if not TYPE_CHECKING:  # a visible __getattr__ would make type checkers accept any name

    def __getattr__(name: str) -> Any:
        if name not in _IMPORTED_ON_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_IMPORTED_ON_USE[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
