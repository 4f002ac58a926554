"""Dispatches the kernels that read packed weights: dequantization, and the matmul for a few tokens."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_gguf.backends import Layer
from torch_gguf.backends.metal.launch import UNIT, Kernel, aligned, cdiv, kernel
from torch_gguf.formats import Format, codebook

MOST_MATRICES = 3  # in one dispatch
ROWS, SIMD_GROUPS = 4, 2  # for each SIMD group, as in gemv.metal, and in each threadgroup


@functools.cache
def table_on(device: torch.device, format: Format) -> Tensor:
    """The codebook as words of unsigned codes. A format without one gets a word that nothing reads."""
    table = codebook(format)
    if table is None:
        words = np.zeros(1, np.int32)
    elif table.size == 16:  # For each byte, the level of its low nibble, and 16 bits higher that of the other.
        levels = table.reshape(-1).astype(np.int32) + 128
        words = (levels[:, None] << 16) | levels
    else:
        words = np.ascontiguousarray(8 * (table + 1) if format.name.startswith("IQ1") else table).view(np.int32)
    with torch.inference_mode(False):  # The cache outlives the caller's mode.
        return torch.tensor(words.reshape(-1), device=device)


def decode(blocks: Tensor, ids: Tensor | None, format: Format, dtype: torch.dtype) -> Tensor:
    """Dequantizes the rows `ids`, or all of them."""
    rows, columns = len(blocks if ids is None else ids), format.columns(blocks.shape[1])
    out, units = blocks.new_empty((rows, columns), dtype=dtype), columns // UNIT
    inputs = aligned(blocks, format), table_on(blocks.device, format), out if ids is None else ids
    decoder = kernel("decode", DTYPE=dtype, FORMAT=format, HAS_IDS=ids is not None)
    decoder.over_values(units, rows, out, *inputs, (len(blocks), units))
    return out


def _gemv(dtype: torch.dtype, has_ids: bool, activation: str | None, layers: Sequence[Layer]) -> Kernel:
    macros: dict[str, Any] = {"DTYPE": dtype, "HAS_IDS": has_ids, "ACTIVATION": activation, "SIMD_GROUPS": SIMD_GROUPS}
    for i, (_, bias, format) in enumerate(layers):
        macros |= {f"FORMAT{i}": format, f"HAS_BIAS{i}": bias is not None}
    return kernel("gemv", **macros)


def gemv(x: Tensor, layers: Sequence[Layer], ids: Tensor | None = None, activation: str | None = None) -> list[Tensor]:
    """Multiplies `x` by each of up to three layers, in one dispatch.

    With `ids`, each slot is a matmul of one token with the matrix of its expert. With an activation there are two
    layers, and the one result is `activation(first) * second`.
    """
    leading, inputs = x.shape[:-1] if ids is None else ids.shape, x.numel() // x.shape[-1]
    rows = [blocks.shape[-2] for blocks, _, _ in layers]
    widths = rows[:1] if activation else rows
    outs, unused = [x.new_empty((*leading, width)) for width in widths], MOST_MATRICES - len(layers)
    matrices: list[Tensor] = []
    for i, (blocks, bias, format) in enumerate(layers):
        matrices += outs[i % len(outs)], aligned(blocks, format), table_on(x.device, format)
        matrices.append(x if bias is None else bias)
    sizes = *rows, *[0] * unused, x.shape[-1] // UNIT, len(layers[0][0]), leading.numel() // inputs
    groups = cdiv(sum(cdiv(width, ROWS) for width in widths), SIMD_GROUPS)
    multiply = _gemv(x.dtype, ids is not None, activation, layers)
    # Metal wants a buffer for every parameter, also for those that the macros leave unread.
    buffers = x, x if ids is None else ids, *matrices, *matrices[:4] * unused
    multiply.over_groups(leading.numel(), groups, *buffers, sizes)
    return outs


def half_linear(out: Tensor, x: Tensor, weights: Tensor, bias: Tensor | None, ids: Tensor | None) -> None:
    """Writes `x @ weights.T + bias` for an F16 or BF16 matrix, or with `ids` for each slot's matrix of a stack."""
    (slots, rows), has = out.shape, {"HAS_BIAS": bias is not None, "HAS_IDS": ids is not None}
    multiply = kernel("half_gemv", DTYPE=x.dtype, WEIGHT=weights.dtype, SIMD_GROUPS=4, **has)
    inputs = x, weights, x if bias is None else bias, x if ids is None else ids
    multiply.over_groups(slots, cdiv(rows, 4), out, *inputs, (rows, x.shape[1], len(weights), slots // len(x)))
