"""Chooses each matrix's format, for the least KL in a given number of bytes."""

import functools
import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from torch_gguf import ops
from torch_gguf.formats import FORMATS, Format, PlainType
from torch_gguf.quantization.admm import STEPS, Springs, encode_band, is_steep
from torch_gguf.quantization.codes import rounder_for
from torch_gguf.quantization.curvature import COLUMN_SHRINKAGE, ROW_SHRINKAGE, Curvature, regularized
from torch_gguf.quantization.encoding import encode
from torch_gguf.quantization.feedback import eliminate

# The ternary and 4-bit float formats are for models that were trained in them.
_CANDIDATES = (
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "Q2_K", "IQ3_XXS", "IQ3_S", "Q3_K", "IQ4_XS", "IQ4_NL"),
    *("Q4_0", "Q4_K", "Q4_1", "Q5_0", "Q5_K", "Q5_1", "Q6_K", "Q8_0"),
)
_SAMPLED_ROWS = 64
# The part of what rows could make up for each other that they do, on a logarithmic scale.
_GAIN_OF_ADMM, _GAIN_OF_BANDS = 0.25, 0.75


class Option(NamedTuple):
    size: int  # in bytes
    loss: float  # the KL that it is expected to add
    format: Format | PlainType


def candidates(columns: int) -> list[Format]:
    return [FORMATS[name] for name in _CANDIDATES if not columns % FORMATS[name].block_size]


def estimate_losses(
    read: Callable[[Tensor], Tensor], formats: Iterable[Format], curvature: Curvature, with_admm: bool
) -> list[float]:
    """Estimates the KL that each format would add, from rows that are sampled in proportion to their cost."""
    columns = curvature.columns if curvature.columns.dim() == 2 else curvature.columns.sum(0)
    if not (total := columns.trace()):
        return [0.0 for _ in formats]
    row_costs = curvature.row_weights()
    if with_admm and curvature.rows.dim() == 2:
        rows = regularized(curvature.rows, ROW_SHRINKAGE)
        gain = _GAIN_OF_BANDS if is_steep(rows) else _GAIN_OF_ADMM
        row_costs = rows.unit * rows.sequential_costs**gain * rows.matrix.diagonal() ** (1 - gain)
    losses = (_losses_with_admm if with_admm else _plain_losses)(_sampled_rows(read, row_costs), formats, columns)
    return [float(loss / _SAMPLED_ROWS * row_costs.sum() / total / 2) for loss in losses]


def _plain_losses(values: Tensor, formats: Iterable[Format], columns: Tensor) -> Iterator[Tensor]:
    for format in formats:
        errors = values - ops.dequantize(encode(values, format, columns.diagonal()), format.name, torch.float32)
        yield (errors.square() @ columns.diagonal()).sum()


def _losses_with_admm(values: Tensor, formats: Iterable[Format], columns: Tensor) -> Iterator[Tensor]:
    springs = Springs(factor := regularized(columns, COLUMN_SHRINKAGE))
    in_runs = functools.cache(functools.partial(eliminate, factor.matrix))
    for format in formats:
        elimination = in_runs(rounder_for(format, values.device).run)
        blocks = encode_band(values, format, springs, None, elimination, STEPS["high"])
        errors = values - ops.dequantize(blocks, format.name, torch.float32)
        yield (errors @ factor.matrix - errors * springs.units.square()).mul_(errors).sum() * factor.unit


def input_losses(read: Callable[[Tensor], Tensor], formats: Iterable[Format], curvature: Curvature) -> list[float]:
    """The KL that a head would add in each format, because llama.cpp's CPU kernels round its input to eight bits.

    They do so in blocks of 256 for the K and IQ formats, and of 32 for the others. One huge input coarsens its whole
    block, and GPT-2's head has a few that are hundreds of times the rest.
    """
    squares, row_costs = curvature.columns.diagonal(), curvature.row_weights()
    if not (total := squares.sum()):
        return [0.0 for _ in formats]
    # A change that is common to all logits costs nothing.
    costs = _sampled_rows(read, row_costs).var(0) * row_costs.sum() / total / 2

    def loss(block: int) -> float:
        noise = squares.view(-1, block).amax(1) / 127**2 / 12
        return float(noise @ costs.view(-1, block).sum(1))

    return [loss(256 if format.block_size == 256 else 32) for format in formats]


def _sampled_rows(read: Callable[[Tensor], Tensor], costs: Tensor) -> Tensor:
    sums = costs.double().cumsum(0)
    shares = (torch.arange(_SAMPLED_ROWS, device=sums.device) + 0.5) / _SAMPLED_ROWS
    return read(torch.searchsorted(sums, shares * sums[-1]))


def allocate(options: Mapping[str, list[Option]], size: int) -> dict[str, Format | PlainType]:
    """Chooses one option for each name, in at most `size` bytes, which the smallest must fit.

    It starts from those, and keeps taking the step that saves the most loss for each byte, among all that still fit.
    """
    chosen = {name: min(own, key=lambda option: option[:2]) for name, own in options.items()}
    left = size - sum(option.size for option in chosen.values())
    steps: list[tuple[float, str, int]] = []

    def offer(name: str) -> None:
        now = chosen[name]
        own = [
            ((option.loss - now.loss) / max(option.size - now.size, 1), name, index)
            for index, option in enumerate(options[name])
            if option.loss < now.loss and option.size - now.size <= left
        ]
        if own:
            heapq.heappush(steps, min(own))

    for name in options:
        offer(name)
    while steps:
        _, name, index = heapq.heappop(steps)
        if (more := options[name][index].size - chosen[name].size) <= left:
            chosen[name], left = options[name][index], left - more
        offer(name)
    return {name: option.format for name, option in chosen.items()}
