"""The hidden `.part` files and folders of a write in progress, which are removed however that ends."""

import contextlib
import os
import re
import secrets
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_SECONDS_TO_LOCK = 60  # far more than passes between making a temporary and locking it


class Temporaries:
    """Makes the temporaries of one write. The first stays locked, which tells later writes that this one lives."""

    def __init__(self, target: Path, cleanup: contextlib.ExitStack) -> None:
        self._cleanup = cleanup
        self._first = target.with_name(f"{_prefix(target)}{secrets.token_hex(4)}.part")
        self._count = 0

    def file(self, mode: int) -> Path:
        (path := self._next()).touch(mode, exist_ok=False)
        return self._locked(path)

    def folder(self) -> Path:
        (path := self._next()).mkdir(0o700)
        return self._locked(path)

    def _next(self) -> Path:
        path = self._first.with_suffix(f".{self._count}.part") if self._count else self._first
        self._count += 1
        self._cleanup.callback(_remove, path)
        return path

    def _locked(self, path: Path) -> Path:
        if path == self._first:
            self._cleanup.enter_context(_lock(path))
        return path


@contextlib.contextmanager
def temporaries_for(target: Path) -> Iterator[Temporaries]:
    """Temporaries beside `target`. It first removes those of earlier writes to it that were killed outright."""
    _remove_abandoned(target)
    with _unwinding_on_stop(), contextlib.ExitStack() as cleanup:
        yield Temporaries(target, cleanup)


@contextlib.contextmanager
def _unwinding_on_stop() -> Iterator[None]:
    """Lets SIGTERM run the cleanup that Ctrl-C would, before it ends the process. A program's own handler stays."""
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        if len(received) == 1:  # A second would cut the cleanup short.
            raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()  # Only that may set a handler.
    taken = [number for number in _STOP_SIGNALS if is_main and signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in taken:
            signal.signal(number, interrupt)
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def _prefix(target: Path) -> str:
    return f".{target.name[:50]}."


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[bool]:
    """Gives whether the lock was taken. Windows and some network file systems have none."""
    with contextlib.ExitStack() as held:
        is_taken = False
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                held.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_taken = True
        yield is_taken


def _remove_abandoned(target: Path) -> None:
    pattern = re.compile(rf"({re.escape(_prefix(target))}[0-9a-f]{{8}})(\.\d+)?\.part")
    with contextlib.suppress(OSError):  # Another write may be removing them too.
        found = [(match[1], path) for path in target.parent.iterdir() if (match := pattern.fullmatch(path.name))]
        for write in {write for write, _ in found}:
            if _is_abandoned(target.with_name(f"{write}.part")):
                for path in [path for own, path in found if own == write]:
                    _remove(path)


def _is_abandoned(first: Path) -> bool:
    has_contents = any(first.iterdir()) if first.is_dir() else first.stat().st_size > 0
    if not has_contents and time.time() - first.stat().st_mtime < _SECONDS_TO_LOCK:
        return False
    with _lock(first) as is_taken:
        return is_taken


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
