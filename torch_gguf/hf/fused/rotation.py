"""Rotary position embedding: a family's angles, and its `apply_rotary_pos_emb` on the fused operator."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_gguf.backends import reference_layers
from torch_gguf.backends.selection import is_native
from torch_gguf.hf.fused.probing import agrees, sample
from torch_gguf.hf.fused.stock import Code
from torch_gguf.ops.dispatch import is_recording
from torch_gguf.ops.layers import fits_kernels, rotate_each


def fused_forward(stock: Any, code: Code) -> Any:
    """Makes a rotary embedding round its cosines and sines correctly on the CPU, as a replayed step's kernels do.

    One in 20 of torch's is off in the last bit, so eager and replayed steps would drift apart and choose other tokens.
    """
    if not stock.__name__.endswith("RotaryEmbedding"):
        return None

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else None
        if torch.compiler.is_compiling() or is_recording.get() or not (isinstance(x, Tensor) and is_native(x)):
            return stock.forward(self, *args, **kwargs)
        with _RoundedCorrectly():
            return stock.forward(self, *args, **kwargs)

    return forward


class _RoundedCorrectly(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.cos, Tensor.sin) and args[0].dtype == torch.float32:
            return func(args[0].double()).float()
        return func(*args, **(kwargs or {}))


def fused_rotation(stock: Any) -> Any:
    """Returns the fused RoPE if `stock` rotates the two halves of each head, and otherwise `stock` itself."""
    x, other = sample(2, 3, 5, 8), sample(2, 3, 5, 8, seed=2)
    for angles_per_pair in (2, 1):
        cos, sin = sample(2, 2, 5, 4 * angles_per_pair, seed=3)
        turned = [reference_layers.rotate(each, cos[:, None], sin[:, None], 4, False) for each in (x, other)]
        if agrees(partial(stock, x, other, cos, sin, unsqueeze_dim=1), *turned):
            return _rotation(stock, angles_per_pair, inputs=2)
        if agrees(partial(stock, x, cos, sin, unsqueeze_dim=1), turned[0]):
            return _rotation(stock, angles_per_pair, inputs=1)
    return stock


def _rotation(stock: Any, angles_per_pair: int, inputs: int) -> Any:
    def rotate(*args: Tensor, unsqueeze_dim: int = 1) -> Any:
        x, last, cos, sin = args[0], args[inputs - 1], args[-2], args[-1]
        is_alike = x.dtype == last.dtype == cos.dtype and x.shape[-1] == last.shape[-1]
        if len(args) != inputs + 2 or not (is_alike and fits_kernels(x)):
            return stock(*args, unsqueeze_dim=unsqueeze_dim)
        cos, sin, half = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim), cos.shape[-1] // angles_per_pair
        turned = rotate_each(args[:inputs], cos, sin, half)
        return turned[0] if inputs == 1 else tuple(turned)

    return rotate
