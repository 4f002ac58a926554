"""Applies a chat template in a process of its own, which is stopped if it takes too long or too much memory."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import psutil

TEMPLATE_SECONDS, TEMPLATE_BYTES = 5, 1 << 30


class TemplateProcess:
    """Calls `render` in a child, which starts at the first call and again after it was stopped. For one thread."""

    def __init__(self, render: Callable[..., Any]) -> None:
        self._render = render
        self._child: Any = None

    def __call__(self, *arguments: Any) -> Any:
        """Renders the template in the child. Raises `ValueError` if it fails or passes a limit."""
        try:
            self.start()
            self._pipe.send(arguments)
            self._wait()
            result, problem = self._pipe.recv()
        except (EOFError, OSError):
            self.close()
            raise ValueError("the file's chat template crashed; try --raw") from None
        except BaseException:
            self.close()
            raise
        if problem:
            raise ValueError(f"the file's chat template failed: {problem}")
        return result

    def start(self) -> None:
        if self._child is None:  # A fork spares it the imports.
            processes: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
            self._pipe, other_end = processes.Pipe()
            child = processes.Process(target=_answer_calls, args=(other_end, self._render), daemon=True)
            child.start()
            other_end.close()
            self._child = child
            self._memory_at_start = self._pipe.recv()

    def close(self) -> None:
        if (child := self._child) is not None:
            self._child = None
            child.kill()
            child.join()
            self._pipe.close()

    def _wait(self) -> None:
        deadline = time.monotonic() + TEMPLATE_SECONDS
        while not self._pipe.poll(0.01):
            if time.monotonic() > deadline:
                raise ValueError(f"the file's chat template was stopped after {TEMPLATE_SECONDS} s; try --raw")
            with contextlib.suppress(psutil.NoSuchProcess):
                if psutil.Process(self._child.pid).memory_info().rss > self._memory_at_start + TEMPLATE_BYTES:
                    raise ValueError(f"the file's chat template was stopped at {TEMPLATE_BYTES >> 30} GB; try --raw")


def _answer_calls(pipe: Connection, render: Callable[..., Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    alarm = getattr(signal, "alarm", int)  # ends a loop whose parent has been killed
    if sys.platform == "linux":  # A fork would keep the parent's connections open, and its end of the pipe.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        os.closerange(3, pipe.fileno())
        os.closerange(pipe.fileno() + 1, 1 << 16)
    pipe.send(psutil.Process().memory_info().rss)
    with contextlib.suppress(EOFError, OSError):
        while True:
            arguments = pipe.recv()
            alarm(2 * TEMPLATE_SECONDS)
            try:
                answer: tuple[Any, str | None] = render(*arguments), None
            except Exception as error:
                answer = None, str(error)[:500] or type(error).__name__
            alarm(0)
            pipe.send(answer)
