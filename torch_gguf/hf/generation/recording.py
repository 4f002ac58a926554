"""What a recording of one step is, on any device."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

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
