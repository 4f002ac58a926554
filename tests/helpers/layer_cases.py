"""Inputs of the fused layer operators, for the tests of each back end."""

import torch


def attention_by_definition(query, key, value, mask, sinks, scale, softcap, causal):
    cached = key.dtype if key.dtype != torch.float32 else torch.float16
    key, value = (
        each.to(cached).double().repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value)
    )
    scores = query.double() @ key.mT * scale
    weights = (softcap * (scores / softcap).tanh() if softcap else scores).exp()
    if mask is not None:
        weights = weights * (mask.double().exp() if mask.is_floating_point() else mask)
    weights = weights.tril() if causal else weights
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.double().exp()[:, None, None])
    return ((weights / total).nan_to_num(0) @ value).transpose(1, 2)


def masks(batch, heads, queries, keys, dtype):
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    window = ((distance >= 0) & (distance < 290)).repeat(batch, 1, 1, 1)
    window[0, ..., : keys - queries + 1] = False  # padding, so that the first query sees nothing
    yield from (None, window, torch.rand(1, heads, queries, keys) < 0.5)
    yield torch.randn(batch, 1, queries, keys, dtype=dtype).masked_fill(~window, -torch.inf)
    yield torch.zeros(queries, keys, dtype=dtype).masked_fill(distance < 0, torch.finfo(dtype).min)[None, None]


def delta_inputs(tokens, key_size, value_size, dtype=torch.float32):
    query, key = torch.randn(2, 2, tokens, 2, key_size, dtype=dtype)
    value, state = torch.randn(2, tokens, 4, value_size, dtype=dtype), torch.randn(2, 4, key_size, value_size)
    return query, key, value, -torch.rand(2, tokens, 4) / 4, torch.rand(2, tokens, 4, dtype=dtype), state


def scan_inputs(tokens, heads, channels, groups, size, rates, dtype=torch.float32):
    x, steps = torch.randn(2, tokens, heads, channels, dtype=dtype), torch.rand(2, tokens, heads, dtype=dtype)
    writes, reads = torch.randn(2, 2, tokens, groups, size, dtype=dtype)
    return x, steps, -3 * torch.rand(heads, rates), writes, reads, torch.randn(2, heads, channels, size)


def samples():
    heads = [torch.randn(2, count, 20, 16) for count in (4, 2, 2)]
    return [
        ("rms_norm", torch.randn(3, 4, 37), torch.randn(37), 0.1, 1.0),
        ("gated", torch.randn(5, 37), torch.randn(5, 37), "silu"),
        ("gated", torch.randn(5, 37), torch.randn(5, 37), "gelu_tanh"),
        ("rotate", heads[0], torch.randn(20, 12), torch.randn(20, 12), 6, False),
        ("attention", *heads, None, None, 0.3, 0.0, True),
        ("attention", *heads, torch.rand(2, 1, 20, 20) < 0.7, torch.randn(4), 0.3, 5.0, False),
        ("cross_entropy", torch.randn(5, 37), torch.tensor([3, -100, 36, 0, 7]), -100),
        ("causal_conv", torch.randn(2, 6, 9), torch.randn(6, 4), torch.randn(6), True),
        ("delta_rule", *delta_inputs(5, 8, 6)),
    ]
