"""The `torch_gguf::` operators, through which everything above reaches the back ends."""

# ruff: noqa: F401

from torch_gguf.backends.selection import describe_backend
from torch_gguf.ops import layers
from torch_gguf.ops.library import FLOAT_DTYPES
from torch_gguf.ops.matmul import (
    call_experts,
    call_fast_linears,
    call_gated_linear,
    call_linear,
    call_linear_backward,
    call_transposed_linear,
    dequantize,
    embedding,
    experts,
    experts_backward,
    linear,
    linear_backward,
)
