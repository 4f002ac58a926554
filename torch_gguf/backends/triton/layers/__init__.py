"""The fused layer operations on Triton kernels. `reference_layers` says what each computes."""

from torch_gguf.backends.triton.layers.proven import (
    add_and_normalize,
    attention,
    causal_conv,
    cross_entropy,
    cross_entropy_backward,
    delta_rule,
    gated,
    gated_backward,
    half_linear,
    rms_norm,
    rms_norm_backward,
    rotate,
    rotate_and_store,
    rotate_backward,
    rotate_each,
    store,
)

__all__ = [
    "add_and_normalize",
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
    "rotate_and_store",
    "rotate_backward",
    "rotate_each",
    "store",
]
