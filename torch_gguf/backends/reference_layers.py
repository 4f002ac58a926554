"""The fused layer operations in plain torch: their definitions, for other devices and for gradients."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float, offset: float) -> Tensor:
    """`x` over its root mean square, times `offset + weight`."""
    wide = _wide(x)
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
    return (normed if weight is None else normed * (offset + _wide(weight))).to(x.dtype).contiguous()


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """`activation(gate) * up`, where the activation is "silu" or "gelu_tanh"."""
    opened = F.silu(_wide(gate)) if activation == "silu" else F.gelu(_wide(gate), approximate="tanh")
    return (opened * up).to(gate.dtype).contiguous()


def rotate(x: Tensor, cos: Tensor, sin: Tensor, half: int, transposed: bool) -> Tensor:
    """Rotary position embedding: turns each `x[i]` with `x[half + i]`, and keeps the values after those.

    There is an angle for each of the `2 * half` values, or one for each pair. Gradients take the transpose.
    """
    a, b, rest = _wide(x).split([half, half, x.shape[-1] - 2 * half], -1)
    from_b, from_a = -sin[..., :half], sin[..., -half:]
    if transposed:
        from_a, from_b = from_b, from_a
    return torch.cat([a * cos[..., :half] + b * from_b, b * cos[..., -half:] + a * from_a, rest], -1).to(x.dtype)


def hadamard(x: Tensor, signs: Tensor | None, block: int, inverse: bool) -> Tensor:
    """`(x * signs) @ H`, where `H` has the orthonormal Hadamard matrix of size `block` along its diagonal.

    `H` is its own inverse, so the inverse transform only applies the signs last. It is also the transpose.
    """
    if block < 1 or block & (block - 1) or x.shape[-1] % block:
        raise ValueError("a Hadamard block must be a power of two that divides the width")
    wide = (_wide(x) if signs is None or inverse else _wide(x) * signs) * block**-0.5
    for stage in range(block.bit_length() - 1):
        a, b = wide.unflatten(-1, (x.shape[-1] >> (stage + 1), 2, 1 << stage)).unbind(-2)
        wide = torch.stack([a + b, a - b], -2).flatten(-3)
    return (wide * signs if signs is not None and inverse else wide).to(x.dtype).contiguous()


def has_flash_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool) -> bool:
    backend = torch.backends.cuda
    return query.is_cuda and backend.can_use_flash_attention(
        backend.SDPAParams(query, key, value, mask, 0.0, causal, True)
    )


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
    causal: bool,
) -> Tensor:
    """Attention with grouped heads, from `[batch, heads, tokens, size]` to `[batch, queries, heads, size]`.

    Float32 keys and values are rounded to float16, as a KV cache holds them. `mask` and `causal` are as in
    `scaled_dot_product_attention`. `sinks` has a score for each head that takes weight and has no value. Scores become
    `softcap * tanh(score / softcap)`, unless the cap is zero.
    """
    key, value = (_as_cached(each).to(query.dtype) for each in (key, value))
    if query.is_cuda and key.shape[1] < query.shape[1] and not has_flash_attention(query, key, value, mask, causal):
        # There only FlashAttention takes grouped heads. With a mask, or on a T4, torch would store every score.
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    if sinks is None and not softcap and not (causal and mask is not None):
        mask = mask.to(query.dtype) if mask is not None and mask.is_floating_point() else mask
        out = F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=True)
        return out.transpose(1, 2).contiguous()
    key, value = (_wide(each).repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = _wide(query) @ key.mT * scale
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -torch.inf)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1), -torch.inf)
    # Without sinks, the lowest score takes the weight of a query that sees no key.
    sink = scores.new_full([1], torch.finfo(torch.float32).min / 2) if sinks is None else _wide(sinks)
    weights = torch.cat([scores, sink[:, None, None].expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]
    return (weights @ value).to(query.dtype).transpose(1, 2).contiguous()


def _as_cached(x: Tensor) -> Tensor:
    """Rounds the values and not their gradient, which float16 would flush to zero. Those that overflow stay."""
    return x + (x.half() - x).detach().nan_to_num(0, 0, 0) if x.dtype == torch.float32 else x


def store(caches: Sequence[Tensor], states: Sequence[Tensor], slots: Tensor | None) -> None:
    """Writes each of `[batch, heads, tokens, size]` to these slots of its cache, or else to all of them."""
    for cache, new in zip(caches, states, strict=True):
        cache.copy_(new) if slots is None else cache.index_copy_(2, slots, new.to(cache.dtype))


def mix(outputs: Tensor, weights: Tensor) -> Tensor:
    """The sum of `outputs[tokens, slots, width]` over the slots, times `weights[tokens, slots]`."""
    return (outputs * weights.unsqueeze(2)).sum(1)


def cross_entropy(logits: Tensor, labels: Tensor, ignored: int) -> Tensor:
    """The loss of each row of `[tokens, classes]`, in float32 or wider. It is zero where the label is `ignored`."""
    return F.cross_entropy(_wide(logits), labels, ignore_index=ignored, reduction="none")


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    """Convolves each channel of `[batch, channels, tokens]` with its own `[channels, taps]`, over the past alone."""
    padded = F.pad(_wide(x), (weight.shape[1] - 1, 0))
    out = F.conv1d(padded, _wide(weight)[:, None], bias if bias is None else _wide(bias), groups=x.shape[1])
    return (F.silu(out) if silu else out).to(x.dtype).mT.contiguous().mT


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The gated delta rule over `[batch, tokens, heads, size]`, and the last `[batch, heads, key size, size]` state.

    With normalized queries and keys, each token decays the state `S`, adds `outer(k, beta * (v - k @ S))`, and gives
    `q @ S / sqrt(key size)`. Tokens are solved a chunk at a time (Yang et al., Gated Delta Networks), so that autograd
    keeps one state for each chunk.
    """
    batch, _, heads, size = value.shape
    q, k = (_unit(_wide(each)).repeat_interleave(heads // each.shape[2], 2) for each in (query, key))
    inputs = q * key.shape[-1] ** -0.5, k, _wide(value), _wide(log_decay)[..., None], _wide(beta)[..., None]
    state = q.new_zeros(batch, heads, key.shape[-1], size) if state is None else _wide(state)
    outputs = []
    for q, k, v, step, rate in zip(*(each.transpose(1, 2).split(64, 2) for each in inputs), strict=True):
        decay = step.cumsum(2)  # since the start of the chunk, as a logarithm
        between = (decay - decay.mT).tril().exp().tril()
        errors = rate * (v - decay.exp() * (k @ state))
        changes = torch.linalg.solve_triangular(rate * (k @ k.mT) * between, errors, upper=False, unitriangular=True)
        outputs.append(decay.exp() * (q @ state) + (q @ k.mT * between) @ changes)
        state = decay[:, :, -1:].exp() * state + (k * (decay[:, :, -1:] - decay).exp()).mT @ changes
    return torch.cat(outputs, 2).transpose(1, 2).to(value.dtype).contiguous(), state


def selective_scan(x: Tensor, steps: Tensor, rates: Tensor, writes: Tensor, reads: Tensor, state: Tensor) -> Tensor:
    """Mamba's recurrence over `x[batch, tokens, heads, channels]`, in float32. It overwrites `state`.

    For each token, a channel's `state[batch, heads, channels, size]` becomes `exp(step * rates) * state + step * x *
    writes`, and gives `state @ reads`. `steps` is `[batch, tokens, heads]`, and `rates` is `[heads, size or 1]`. Groups
    of heads share `writes` and `reads`, which are `[batch, tokens, groups, size]`.
    """
    out, last = scan(x, steps, rates, writes, reads, state)
    state.copy_(last)
    return out


def scan(
    x: Tensor, steps: Tensor, rates: Tensor, writes: Tensor, reads: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """`selective_scan`, which returns the last state instead."""
    writes, reads = (_wide(each).repeat_interleave(x.shape[2] // each.shape[2], 2) for each in (writes, reads))
    outputs, wide = [], _wide(state)
    for values, step, write, read in zip(*(each.unbind(1) for each in (x, steps, writes, reads)), strict=True):
        step = _wide(step)[..., None, None]
        wide = (step * _wide(rates)[:, None]).exp() * wide + step * values[..., None] * write[:, :, None]
        outputs.append((wide * read[:, :, None]).sum(-1))
    return torch.stack(outputs, 1), wide.contiguous()


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
