"""Compiles kernels ahead of their first launch, on several threads, while the caller does something else."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any

import torch
import triton
from tqdm import tqdm

_MOST_THREADS = 8  # A model has about a dozen kernels, and each compilation holds a few hundred MB.
_SILENT_SECONDS = 0.5  # Kernels that Triton finds on disk show no progress line.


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
    futures, line = compilers.futures, {"unit": "kernel", "leave": False, "disable": None, "delay": _SILENT_SECONDS}
    for _ in tqdm(as_completed(futures), "Compiling GPU kernels, once", len(futures), **line):
        pass
    finished.exception()  # which waits until Triton has put them in its table
