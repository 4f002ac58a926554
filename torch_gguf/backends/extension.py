"""The extension that `csrc` builds: loading it, and the one way to call its kernels."""

import contextvars
import ctypes
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_INTERFACE = 8  # kInterface in csrc/python/module.cpp
_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.uint8: 3, torch.bool: 3, torch.int64: 4}
_DTYPES[torch.int32] = 5

Call = tuple[Any, ...]  # a kernel's name, then its arguments

# While a step is recorded, this is told of every call. torch's dispatcher does not see them.
listener: contextvars.ContextVar[Callable[[Call], None] | None] = contextvars.ContextVar("listener", default=None)


def _load() -> Any:
    module = importlib.import_module("_torch_gguf_kernels")
    if module.interface_version() != _INTERFACE:  # a clone may have moved on since it was installed
        raise ImportError("they were built from another version of torch_gguf")
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
    bundled = Path(torch.__file__).parent / "lib" / name
    library = ctypes.CDLL(str(bundled) if bundled.exists() else name)
    functions = library.torch_parallel_for, library.torch_get_num_threads
    module.use_torch(*(ctypes.cast(function, ctypes.c_void_p).value for function in functions), _DTYPES)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=module.after_fork)
    return module


class _Missing:
    def __getattr__(self, name: str) -> Any:
        raise RuntimeError(unavailable_reason)


unavailable_reason: str | None = None
try:
    kernels = _load()
except (ImportError, OSError, AttributeError) as error:
    _fault = "were not built" if isinstance(error, ModuleNotFoundError) else f"did not load ({error})"
    unavailable_reason = (
        f"the native CPU kernels {_fault}. Install a C++20 compiler and Python's headers, then repeat the "
        "`pip install` of torch-gguf with `--force-reinstall --no-deps --no-cache-dir --verbose`"
    )
    kernels = _Missing()


def run(*call: Any) -> None:
    """Runs a kernel, which checks its tensors and writes to its outputs. csrc/python/calls.cpp lists them."""
    kernels.run(*call)
    if tell := listener.get():
        tell(call)
