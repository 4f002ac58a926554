"""Runs a dense model's linear layers and attention through float32, on a processor that cannot multiply its dtype.

There torch's own matmul takes five times as long over a prompt. Both sum in float32 and round the result.
"""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_gguf import ops
from torch_gguf.backends.modes import is_autocast
from torch_gguf.backends.panels import is_slow_on_cpu
from torch_gguf.ops import dispatch
from torch_gguf.tensor.half_precision import NAMES


def widened(model: Any) -> contextlib.AbstractContextManager[Any]:
    """Returns the context for a call of `model`. It is empty for a packed model, where a mode would turn fusion off."""
    is_dense = not hasattr(model.config, "quantization_config")
    helps = is_dense and model.device.type == "cpu" and is_slow_on_cpu(model.dtype)
    return _Widening() if helps else contextlib.nullcontext()


class _Widening(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and _is_plain(*args):
            return _linear(*args)
        if func is F.scaled_dot_product_attention and len(args) == 3 and _is_plain(*args):
            return _attention(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _is_plain(x: Tensor, other: Tensor, *rest: Tensor | None) -> bool:
    is_half = x.is_cpu and x.dtype == other.dtype in NAMES
    return is_half and not (dispatch.is_needed(x, other, *rest) or is_autocast(x))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_matrix = weight.dim() == 2 and weight.stride() == (weight.shape[1], 1)
    if not is_matrix or (bias is not None and bias.shape != weight.shape[:1]):
        return F.linear(x, weight, bias)
    return ops.call_linear(x, weight.detach().view(torch.uint8), bias, NAMES[weight.dtype], False)


def _attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
    mask = attn_mask.float() if attn_mask is not None and attn_mask.is_floating_point() else attn_mask
    return F.scaled_dot_product_attention(query.float(), key.float(), value.float(), mask, **options).to(query.dtype)
