"""The error for a fault in a file, and how a file's text is made safe to print."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

# Controls, line and paragraph separators, overrides of the text's direction, and surrogates from invalid UTF-8.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    """`text` with whatever could steer a terminal escaped as in Python, apart from the characters in `keep`."""
    return _UNSAFE.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


class GGUFError(ValueError):
    """A GGUF file is damaged, or holds something that cannot be loaded.

    It is a `ValueError`. Its message names the file and the cause, with control characters escaped.

    Example:
        >>> try:
        ...     tg.GGUFFile("text.txt")
        ... except tg.GGUFError as error:
        ...     message = str(error)
    """

    def __str__(self) -> str:
        return printable(super().__str__(), keep="\n")  # it may quote the file, and a traceback goes to a terminal


@contextlib.contextmanager
def naming(path: Path | str) -> Iterator[None]:
    """Puts the file's name before any `GGUFError` from code that sees only its contents."""
    try:
        yield
    except GGUFError as error:
        raise GGUFError(f"{path}: {error}") from None


class NotFiniteError(FloatingPointError, RuntimeError):
    """A model's numbers have become NaN or infinite. When torch samples from such logits, it raises `RuntimeError`."""
