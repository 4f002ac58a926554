"""Runs the PTX that Triton compiles on CPU tensors, with checks of bounds, alignment and races.

Unlike Triton's interpreter, this sees a card's real tiles, layouts, barriers and inline assembly. It shows nothing of
ptxas, streams or speed. An instruction that it does not know raises LookupError.
"""

import contextlib
import itertools
from types import SimpleNamespace

import numpy as np
import torch

from helpers import offline
from helpers.ptx.memory import Fault, GlobalMemory
from helpers.ptx.parsing import parse
from helpers.ptx.program import Program

__all__ = ["Fault", "run", "running_as"]

_MOST_PROGRAMS = 2**31 - 1, 65535, 65535
_MULTIPROCESSORS = 4  # few, yet enough that small problems are split too


@contextlib.contextmanager
def running_as(card):
    """Meanwhile Triton compiles for this card of `offline.CARDS`, and its launches run here."""
    stand_in, most_shared = offline.CARDS[card]

    def launch(launched):
        if launched.kernel.metadata.shared > most_shared:
            raise Fault(f"{launched.kernel.name} needs more shared memory than the card has")
        run(launched, launched.kernel.asm["ptx"])

    with (
        offline.driving(card, stand_in._replace(multiprocessors=_MULTIPROCESSORS)),
        offline.listening(SimpleNamespace(append=launch)),
    ):
        yield


def _parameters(kinds, values):
    """The arguments that are not constants, with tuples flattened, as Triton's launcher passes them."""
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from _parameters(kind, value)
        elif kind != "constexpr":
            yield value


def _as_bits(value):
    if torch.is_tensor(value):
        return value.data_ptr()
    return int(np.float32(value).view(np.uint32)) if isinstance(value, float) else value % 2**64


def run(launched, ptx):
    """Runs an `offline.Launched` with this text. Programs run last to first, which few kernels would expect."""
    kernel, grid = launched.kernel, launched.grid
    if any(size > most for size, most in zip(grid, _MOST_PROGRAMS, strict=True)):
        raise Fault(f"no card takes a grid of {grid}")
    values = list(_parameters(kernel.src.signature.values(), launched.arguments))
    memory = GlobalMemory([value.untyped_storage() for value in values if torch.is_tensor(value)])
    code, bits = parse(ptx), list(map(_as_bits, values))
    with np.errstate(all="ignore"):
        for number, place in enumerate(itertools.product(*(range(size)[::-1] for size in grid)), 1):
            memory.start_program(number)
            Program(kernel.metadata, bits, place, grid, memory).run(code)
