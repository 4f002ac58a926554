"""The fused layer operations on Triton kernels, each behind its proof. `reference_layers` says what each computes."""

import functools

from torch import Tensor

from torch_gguf.backends.proving import proven_layer
from torch_gguf.backends.triton.layers import (
    butterflies,
    convolution,
    gating,
    half_gemv,
    kv_cache,
    loss,
    mixing,
    norm,
    recurrence,
    recurrence_backward,
    rotation,
    softmax_attention,
    state_space,
)

_proven = functools.partial(proven_layer, "triton")

rms_norm = _proven(norm.rms_norm)
rms_norm_backward = _proven(norm.rms_norm_backward)
gated = _proven(gating.gated)
gated_backward = _proven(gating.gated_backward)
mix = _proven(mixing.mix)
rotate = _proven(rotation.rotate)
rotate_each = _proven(rotation.rotate_each)
rotate_backward = _proven(rotation.rotate_backward)
hadamard = _proven(butterflies.hadamard)
attention = _proven(softmax_attention.attention)
store = _proven(kv_cache.store)
half_linear = _proven(half_gemv.half_linear)
causal_conv = _proven(convolution.causal_conv)
causal_conv_backward = _proven(convolution.causal_conv_backward)
delta_rule = _proven(recurrence.delta_rule)
delta_rule_backward = _proven(recurrence_backward.delta_rule_backward)
scan = _proven(state_space.scan)
scan_backward = _proven(state_space.scan_backward)
cross_entropy = _proven(loss.cross_entropy)
cross_entropy_backward = _proven(loss.cross_entropy_backward)
# A replayed step merges several launches into each of these.
add_and_normalize = _proven(norm.add_and_normalize)
rotate_and_store = _proven(kv_cache.rotate_and_store)


def selective_scan(*arguments: Tensor) -> Tensor:
    """`scan`, which overwrites its last argument with the last state."""
    out, last = scan(*arguments)
    arguments[-1].copy_(last)
    return out
