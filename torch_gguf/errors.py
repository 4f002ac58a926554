"""The error for a fault in a file."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from torch_gguf.terminal import printable


class GGUFError(ValueError):
    """A GGUF file is damaged, or holds something that cannot be loaded."""

    def __str__(self) -> str:
        return printable(super().__str__(), keep="\n")  # it may quote the file, and a traceback goes to a terminal


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Puts the file's name before any `GGUFError` from code that sees only its contents."""
    try:
        yield
    except GGUFError as error:
        raise GGUFError(f"{path}: {error}") from None
