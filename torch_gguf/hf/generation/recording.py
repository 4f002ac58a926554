"""What a recording of one step is, on any device."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor


class Unrecordable(Exception):
    """A step cannot be recorded. The message says why."""


class Recording(Protocol):
    """The calls of one step. It owns all the memory that they use, except for the cache's."""

    def record(self, step: Callable[[], Any], cache: Sequence[Tensor], rewind: Callable[[], None]) -> Any:
        """Runs `step` once, and returns its result, which each replay overwrites. `rewind` undoes a run.

        Raises:
            Unrecordable: if a replay could not do the same. The step may have run in part.
        """

    def attach(self, cache: Sequence[Tensor]) -> bool:
        """Prepares to run on these tensors, which are shaped like the recorded cache's. False if it cannot."""

    def release(self) -> None:
        """Lets go of the cache."""

    def replay(self) -> bool:
        """Repeats the calls. False, with the cache unchanged, if the step would have taken another branch."""


def refuse_reading_values(func: Any, args: Any) -> None:
    """Raises `Unrecordable` for an operator that hands a tensor's values to Python, or shapes its result by them."""
    if torch.Tag.data_dependent_output in func.tags:
        raise Unrecordable(f"its forward reads a tensor's value into Python, with {func}")
    if func is torch.ops.aten.index.Tensor:
        is_shaped = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    else:
        is_shaped = torch.Tag.dynamic_output_shape in func.tags
    if is_shaped:
        raise Unrecordable(f"a shape in its forward depends on a tensor's values, in {func}")
