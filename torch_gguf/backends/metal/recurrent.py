"""Dispatches the short convolution and the gated delta rule of Qwen3.5 and its kin."""

from torch import Tensor

from torch_gguf.backends.delta_state import delta_rule_buffers
from torch_gguf.backends.metal.launch import cdiv, check_device, kernel
from torch_gguf.backends.shapes import check_convolution, check_delta_rule, with_rows

_MOST_TAPS = 16  # in a thread's registers
_SIMD_GROUPS = 4


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, history: Tensor | None = None) -> Tensor:
    """Runs a causal convolution. `history[batch, channels, taps]` has the inputs before `x`, and is updated."""
    check_convolution(x, weight, bias, history, _MOST_TAPS)
    check_device(x, weight, bias, history)
    batch, channels, tokens = x.shape
    out = x.new_empty((batch, tokens, channels))
    added, past = x if bias is None else bias.contiguous(), out if history is None else history
    convolve = kernel(
        "causal_conv",
        DTYPE=x.dtype,
        WEIGHT=weight.dtype,
        BIAS=added.dtype,
        HISTORY=past.dtype,
        HAS_BIAS=bias is not None,
        HAS_HISTORY=history is not None,
        HAS_SILU=bool(silu),
        TAPS=weight.shape[1],
    )
    sizes = channels, tokens, *x.stride(), *past.stride()
    convolve.over_values(channels, batch, out, x, weight.contiguous(), added, past, sizes)
    return out.mT


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None,
    in_place: bool = False,
) -> tuple[Tensor, Tensor]:
    """Runs the gated delta rule. With `in_place`, a contiguous float32 `state` is overwritten and returned."""
    check_delta_rule(query, key, value, log_decay, beta, state)
    check_device(query, key, value, log_decay, beta, state)
    (batch, tokens, heads, size), (key_heads, key_size) = value.shape, key.shape[2:]
    out, old, new = delta_rule_buffers(key, value, state, in_place)
    vectors = [with_rows(each.to(value.dtype)) for each in (query, key, value)]
    sizes = sum((each.stride()[:3] for each in vectors), (tokens, heads, heads // key_heads, size))
    types = {"DTYPE": value.dtype, "DECAY": log_decay.dtype, "BETA": beta.dtype}
    recur = kernel("delta_rule", **types, HAS_STATE=old is not None, KEY_SIZE=key_size, SIMD_GROUPS=_SIMD_GROUPS)
    inputs = *vectors, log_decay.contiguous(), beta.contiguous(), new if old is None else old
    recur.over_groups(cdiv(size, _SIMD_GROUPS), batch * heads, out, new, *inputs, sizes)
    return out, new
