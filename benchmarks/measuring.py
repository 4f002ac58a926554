"""The clock, the memory of this process, and a process that nothing has warmed."""

import multiprocessing
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def memory(field: str) -> int:
    """Bytes, as Linux reports them: VmRSS now, or VmHWM at the peak."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def in_fresh_process(function: Callable, *arguments: Any, start: str = "spawn") -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as process:
        return process.submit(function, *arguments).result()
