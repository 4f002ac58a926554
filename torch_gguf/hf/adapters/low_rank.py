"""Low-rank updates, and how they follow their weight's layout between a model and a file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from torch_gguf.hf.architectures.table import Layout
from torch_gguf.hf.architectures.transforms import Config, Cut, Padded, Reordered
from torch_gguf.peft.factors import Factors

ALPHA_KEY, TYPE_KEY = "adapter.lora.alpha", "adapter.type"
EMBEDDING = "token_embd.weight"  # whose `a` a file holds transposed, so that a token is a row


def joined(parts: Mapping[str, Factors], runs: Mapping[str, Tensor]) -> Factors:
    """Joins the updates of a fused weight's parts into one.

    Args:
        parts: the updates, by tensor name. A tensor without one gets zeros.
        runs: every tensor of the fused weight, in the order of its rows.
    """
    if len(runs) == 1:
        return next(iter(parts.values()))
    shared = next(iter(parts.values())).a
    is_shared = all(torch.equal(part.a, shared) for part in parts.values())
    a = shared if is_shared else torch.cat([part.a for part in parts.values()], -2)
    rows = [run.shape[-2] for run in runs.values()]
    b = a.new_zeros(*a.shape[:-2], sum(rows), a.shape[-2])
    slots = dict(zip(runs, b.split(rows, -2), strict=True))
    first = 0
    for name, part in parts.items():
        slots[name][..., first : first + part.rank] = part.b
        first += 0 if is_shared else part.rank
    return Factors(a, b)


def summed(terms: Sequence[Factors]) -> Factors:
    return Factors(torch.cat([term.a for term in terms], -2), torch.cat([term.b for term in terms], -1))


def to_file(update: Factors, layout: Layout, config: Config) -> dict[str, Factors]:
    columns, rows = _sides(layout, update)
    (a,) = columns.to_file(update.a, config).values()
    return {name: Factors(a, b) for name, b in rows.to_file(update.b, config).items()}


def from_file(update: Factors, layout: Layout, config: Config) -> Factors:
    """An update in the model's order. `update` is for the layout's tensors once joined."""
    columns, rows = _sides(layout, update)
    return Factors(columns.from_file([update.a], config), rows.from_file([update.b], config))


def can_follow(layout: Layout) -> bool:
    """Whether the file's tensors are plain runs of the weight's rows."""
    return type(layout.cut) is Cut


def _sides(layout: Layout, update: Factors) -> tuple[Layout, Layout]:
    """Splits a weight's layout into one for each factor.

    Columns are `a`'s and rows are `b`'s. PEFT's factors are the same whether or not a module keeps its transpose.
    """
    moves = [transform for transform in layout.transforms if isinstance(transform, Reordered | Padded)]
    of_columns = tuple(move for move in moves if isinstance(move, Reordered) and move.dim == update.a.dim() - 1)
    of_rows = tuple(move for move in moves if move not in of_columns)
    return Layout(("a",), of_columns), replace(layout, transforms=of_rows)
