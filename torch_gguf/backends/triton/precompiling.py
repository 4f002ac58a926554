"""Compiles kernels on several threads while the caller does something else, and shows that it is compiling."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any

import torch
import triton
from tqdm import tqdm

_MOST_THREADS = 8  # A model has about a dozen kernels, and each compilation holds a few hundred MB.
_SILENT_SECONDS = 0.5  # Kernels that Triton finds on disk show no progress line.
_LINE: dict[str, Any] = {"leave": False, "disable": None}  # It goes away afterwards, and stays out of logs.


class _Compilers(ThreadPoolExecutor):
    """Keeps the futures, of which Triton submits one for each kernel."""

    def __init__(self) -> None:
        super().__init__(min(_MOST_THREADS, os.cpu_count() or 1), "torch_gguf compiler")
        self.futures: list[Future[Any]] = []

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        self.futures.append(future := super().submit(function, *arguments, **options))
        return future


@contextlib.contextmanager
def compiling(calls: Iterable[Callable[[], Any]], gpu: int) -> Iterator[None]:
    """Compiles the kernels of some calls during a block, and at its end waits for them, with a progress line.

    The calls take meta tensors, for which a `Launch` only compiles. Whatever fails here is left to the first real
    launch, which reports it.
    """
    compilers, planner, planned = _Compilers(), ThreadPoolExecutor(1), Future[None]()

    def plan() -> None:
        try:
            with torch.cuda.device(gpu), triton.AsyncCompileMode(compilers, ignore_errors=True):
                for call in calls:
                    with contextlib.suppress(RuntimeError, ValueError):
                        call()
                planned.set_result(None)
        finally:
            compilers.shutdown()

    finished = planner.submit(plan)
    planner.shutdown(wait=False)
    yield
    next(as_completed([planned, finished]))
    done, count = as_completed(compilers.futures), len(compilers.futures)
    for _ in tqdm(done, "Compiling GPU kernels, once", count, unit="kernel", delay=_SILENT_SECONDS, **_LINE):
        pass
    finished.exception()  # which waits until Triton has put them in its table


@contextlib.contextmanager
def announcing(name: str) -> Iterator[None]:
    """Shows a line if a kernel's first launch takes long, as it does when that has to compile the kernel."""
    with contextlib.ExitStack() as shown:
        timer = threading.Timer(
            _SILENT_SECONDS, lambda: shown.enter_context(tqdm(bar_format=f"Compiling {name}, once", **_LINE))
        )
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
