"""The fused layer operations on Triton kernels. `reference_layers` says what each computes."""

from torch_gguf.backends.triton.layers.attention import attention
from torch_gguf.backends.triton.layers.convolution import causal_conv
from torch_gguf.backends.triton.layers.cross_entropy import cross_entropy, cross_entropy_backward
from torch_gguf.backends.triton.layers.delta_rule import delta_rule
from torch_gguf.backends.triton.layers.gated import gated, gated_backward
from torch_gguf.backends.triton.layers.half_linear import half_linear
from torch_gguf.backends.triton.layers.kv_cache import store
from torch_gguf.backends.triton.layers.norm import rms_norm, rms_norm_backward
from torch_gguf.backends.triton.layers.rotation import rotate, rotate_backward, rotate_each

__all__ = [
    "attention",
    "causal_conv",
    "cross_entropy",
    "cross_entropy_backward",
    "delta_rule",
    "gated",
    "gated_backward",
    "half_linear",
    "rms_norm",
    "rms_norm_backward",
    "rotate",
    "rotate_backward",
    "rotate_each",
    "store",
]
