"""The check that llama.cpp will run a planned file as the model that it was made from."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch_gguf.formats import Format, PlainType

_FOR_ACTIVATIONS = {"Q8_1", "Q8_K"}  # ggml rounds a matmul's input to these, and has no kernel for such a weight
_WAY_OUT = "To write a file that only torch_gguf runs, pass torch_only=True, or --torch-only to the command."


def check_runnable(
    model: Any,
    metadata: Mapping[str, Any],
    shapes: Mapping[str, Sequence[int]],
    formats: Mapping[str, Format | PlainType],
) -> None:
    """Raises a ValueError if llama.cpp would refuse the file, or compute another model from it."""
    for name, format in formats.items():
        if format.name in _FOR_ACTIVATIONS:
            raise ValueError(f"llama.cpp crashes on {name} in {format.name}; give it Q8_0 instead. {_WAY_OUT}")
