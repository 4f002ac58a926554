"""Raises where float16 has overflowed, in place of an answer of NaN."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_gguf.pickling import PickledByKey


class OverflowGuard(PickledByKey):
    """A forward hook for a model that runs in float16 although nobody asked for that."""

    def __call__(self, model: nn.Module, inputs: Any, output: Any) -> None:
        first = None if torch.compiler.is_compiling() else output[0]
        if not isinstance(first, Tensor) or first.is_meta:
            return
        is_captured = first.is_cuda and torch.cuda.is_current_stream_capturing()  # No value can be read then.
        if not is_captured and first.dim() > 1 and first[:, -1].isnan().any():
            raise FloatingPointError(
                "the model's output is NaN. If float16 overflowed, load it with dtype=torch.float32 or torch.bfloat16"
            )
