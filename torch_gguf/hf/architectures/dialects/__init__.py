"""Other converters' names and omissions, translated into what llama.cpp's converter writes today.

The architectures' tables and the tokenizers see only the result, and a model that is saved again keeps it.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torch_gguf.hf.architectures.dialects import llama_cpp, ollama
from torch_gguf.hf.architectures.dialects.translation import Translation


def translate(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns a file's keys and tensors in today's names, without copying a tensor. A tokenizer needs no tensors."""
    file = Translation(metadata, tensors)
    ollama.translate(file)
    llama_cpp.translate(file)
    return file.metadata, file.tensors
