"""Dispatches attention for a few queries. A prompt goes to torch's kernels."""

import torch
from torch import Tensor

from torch_gguf.backends import reference_layers
from torch_gguf.backends.metal.launch import LANES, cdiv, check_device, kernel
from torch_gguf.backends.shapes import check_attention, strides_as, with_rows

FEW_QUERIES = 16
SIMD_GROUPS = 4
_BUSY_THREADGROUPS = 512  # several for each core of the largest chips
_MOST_SPLITS = 32
_MOST_VALUES = 1024  # in a head, for which the parts still fit in 32 KB of threadgroup memory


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
    check_attention(query, key, value, mask, sinks)
    (batch, heads, queries, key_size), (_, key_heads, keys, value_size) = query.shape, value.shape
    has_usual_heads = all(size % 4 == 0 and 0 < size <= _MOST_VALUES for size in (key_size, value_size))
    if queries > FEW_QUERIES or not (keys and has_usual_heads) or key.dtype != value.dtype:
        with torch.autocast(query.device.type, enabled=False):
            return reference_layers.attention(query, key, value, mask, sinks, scale, softcap, causal)
    check_device(query, key, value, mask, sinks)
    if key.dtype == torch.float32:
        key, value = key.half(), value.half()
    # The query stands in for a tensor that is not there, and that the kernel then does not read.
    inputs = [with_rows(query if each is None else each) for each in (query, key, value, mask, sinks)]
    strides = [each.stride()[:3] for each in inputs[:3]]
    strides.append((0, 0, 0) if mask is None else strides_as(inputs[3], query.shape[:3]))

    rows, at_once = batch * queries * heads, SIMD_GROUPS * LANES
    keys_per_split = at_once * cdiv(keys, at_once * min(_MOST_SPLITS, cdiv(_BUSY_THREADGROUPS, rows)))
    splits = cdiv(keys, keys_per_split)
    out = query.new_empty((batch, queries, heads, value_size))
    parts = out if splits == 1 else out.new_empty((rows, splits, value_size + 2), dtype=torch.float32)
    sizes = sum(strides, (heads, heads // key_heads, queries, keys, splits, keys_per_split, int(causal)))
    attend = kernel(
        "attention",
        DTYPE=query.dtype,
        CACHED=key.dtype,
        MASK=inputs[3].dtype,
        SINK=inputs[4].dtype,
        HAS_MASK=mask is not None,
        HAS_SINKS=sinks is not None,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        SIMD_GROUPS=SIMD_GROUPS,
    )
    attend.over_groups(rows, splits, out, parts, *inputs, sizes, float(scale), float(softcap))
    if splits > 1:
        join = kernel("join_splits", DTYPE=query.dtype, VALUE_SIZE=value_size)
        join.over_values(value_size, rows, out, parts, splits)
    return out
