"""The short causal convolution of recurrent layers. A thread slides one channel's window along a run of tokens."""

import triton
import triton.language as tl
from torch import Tensor

from torch_gguf.backends.shapes import check_convolution, check_fit
from torch_gguf.backends.triton.floats import activate, narrow
from torch_gguf.backends.triton.launch import Launch, cdiv, planned

CHANNELS, TOKENS = 256, 16


@triton.jit
def input_at(x: tl.tensor, stride: tl.tensor, history: tl.tensor, token: tl.tensor, TAPS: tl.constexpr) -> tl.tensor:
    """One token's values. Those before the first come from the history, or are zero."""
    token += tl.zeros(x.shape, tl.int32)  # The interpreter takes no scalar mask.
    values = tl.load(x + token.to(tl.int64) * stride, token >= 0, 0.0).to(tl.float32)
    if history is not None:
        values += tl.load(history + TAPS + token, token < 0, 0.0).to(tl.float32)
    return values


@triton.jit(do_not_specialize=["tokens", "runs"])
def convolution_kernel(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    history: tl.tensor,
    strides: tl.tuple,
    channels: tl.tensor,
    tokens: tl.tensor,
    runs: tl.tensor,
    SILU: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    batch, first = (tl.program_id(0) // runs).to(tl.int64), tl.program_id(0) % runs * TOKENS
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    live, channel = channel < channels, tl.minimum(channel, channels - 1)
    x += batch * strides[0] + channel.to(tl.int64) * strides[1]
    if history is not None:
        history += (batch * channels + channel) * TAPS
    taps, window = [], []
    for i in tl.static_range(TAPS):
        taps += [tl.load(weight + channel * TAPS + i).to(tl.float32)]
        window += [input_at(x, strides[2], history, first + i - TAPS, TAPS)]
    added = tl.zeros((CHANNELS,), tl.float32) if bias is None else tl.load(bias + channel).to(tl.float32)

    for token in range(first, tl.minimum(first + TOKENS, tokens)):
        moved, total = [], added
        for i in tl.static_range(TAPS):
            moved += [
                window[i + 1] if i + 1 < TAPS else tl.load(x + tl.cast(token, tl.int64) * strides[2]).to(tl.float32)
            ]
            total += taps[i] * moved[i]
        window = moved
        result = narrow(activate(total, "silu") if SILU else total, out.dtype.element_ty)
        tl.store(out + (batch * tokens + token) * channels + channel, result, live)

    if history is not None:  # noqa: SIM102, since only the first is known at compile time
        if first == 0:  # No other program reads the history.
            last = []
            for i in tl.static_range(TAPS):
                last += [input_at(x, strides[2], history, tokens + i - TAPS, TAPS)]
            tl.debug_barrier()
            for i in tl.static_range(TAPS):
                tl.store(history + i, narrow(last[i], history.dtype.element_ty), live)


@triton.jit(do_not_specialize=["tokens", "runs"])
def convolution_backward_kernel(
    out: tl.tensor,
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    grad_strides: tl.tuple,
    strides: tl.tuple,
    channels: tl.tensor,
    tokens: tl.tensor,
    runs: tl.tensor,
    SILU: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """An input's gradient is whole when the window leaves it, so the window slides past the end of the run."""
    batch, first = (tl.program_id(0) // runs).to(tl.int64), tl.program_id(0) % runs * TOKENS
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    live, channel = channel < channels, tl.minimum(channel, channels - 1)
    x += batch * strides[0] + channel.to(tl.int64) * strides[1]
    grad += batch * grad_strides[0] + channel.to(tl.int64) * grad_strides[1]
    zeros, taps, window = tl.zeros((CHANNELS,), tl.float32), [], []
    for i in tl.static_range(TAPS):
        taps += [tl.load(weight + channel * TAPS + i).to(tl.float32)]
        window += [input_at(x, strides[2], None, first + i - TAPS, TAPS)]
    added, sums = zeros if bias is None else tl.load(bias + channel).to(tl.float32), [zeros] * TAPS

    for token in range(first, tl.minimum(first + TOKENS, tokens) + TAPS - 1):
        within = tl.minimum(token, tokens - 1).to(tl.int64)
        moved, total = [], added
        for i in tl.static_range(TAPS):
            moved += [window[i + 1] if i + 1 < TAPS else tl.load(x + within * strides[2]).to(tl.float32)]
            total += taps[i] * moved[i]
        incoming = tl.load(grad + within * grad_strides[2]).to(tl.float32)
        if SILU:
            opened = tl.sigmoid(total)
            incoming *= opened * (1 + total * (1 - opened))
        incoming, updated = tl.where(token < tokens, incoming, 0.0), []
        for i in tl.static_range(TAPS):
            updated += [(sums[i + 1] if i + 1 < TAPS else zeros) + taps[i] * incoming]
        window, sums, left = moved, updated, token - (TAPS - 1)
        result = narrow(sums[0], out.dtype.element_ty)
        is_own = left + tl.zeros_like(channel) >= first  # The interpreter takes no scalar mask.
        tl.store(out + (batch * tokens + left) * channels + channel, result, live & is_own)


@planned
def _launch(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor | None, *, silu: bool
) -> Launch:
    (batch, channels, tokens), taps = x.shape, weight.shape[-1]
    check_convolution(x, weight, bias, history, most_taps=TOKENS)
    runs = cdiv(tokens, TOKENS)
    settings = x.stride(), channels, tokens, runs, silu, taps, CHANNELS, TOKENS
    return Launch(convolution_kernel, (batch * runs, cdiv(channels, CHANNELS)), x.device, *settings)


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, history: Tensor | None = None) -> Tensor:
    """Runs a causal convolution. `history[batch, channels, taps]` has the inputs before `x`, and is updated."""
    batch, channels, tokens = x.shape
    out, dense = x.new_empty((batch, tokens, channels)), history if history is None else history.contiguous()
    _launch(out, x, weight.contiguous(), bias if bias is None else bias.contiguous(), dense, silu=silu)
    if history is not None and dense is not None and dense is not history:
        history.copy_(dense)
    return out.mT


@planned
def _launch_backward(
    out: Tensor, grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool
) -> Launch:
    check_convolution(x, weight, bias, None, most_taps=TOKENS)
    check_fit(grad.shape == x.shape, grad, x)
    (batch, channels, tokens), runs = x.shape, cdiv(x.shape[2], TOKENS)
    settings = grad.stride(), x.stride(), channels, tokens, runs, silu, weight.shape[-1], CHANNELS, TOKENS
    return Launch(convolution_backward_kernel, (batch * runs, cdiv(channels, CHANNELS)), x.device, *settings)


def causal_conv_backward(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> tuple[Tensor]:
    out = grad.new_empty(x.mT.shape)
    _launch_backward(out, grad, x, weight.contiguous(), bias if bias is None else bias.contiguous(), silu=silu)
    return (out.mT,)
