"""Which back end serves a device."""

import functools
import importlib
import importlib.util
import os
import warnings
from typing import Any

import torch

from torch_gguf.backends import Backend, extension

# By the values of TORCH_GGUF_BACKEND.
_MODULES = {"native": "native", "triton": "triton", "compiled": "inductor", "reference": "reference"}
_NATIVE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_PREFERRED = {"cpu": "native", "cuda": "triton"}


def backend_for(device: torch.device, dtype: torch.dtype) -> Backend:
    return _backend(device.type, dtype, os.environ.get("TORCH_GGUF_BACKEND"))


def is_native(tensor: torch.Tensor) -> bool:
    """Whether the CPU kernels serve this tensor."""
    return tensor.is_cpu and tensor.dtype in _NATIVE_DTYPES and _native_is_chosen()


def _native_is_chosen() -> bool:
    return extension.unavailable_reason is None and (os.environ.get("TORCH_GGUF_BACKEND") or "native") == "native"


def describe_backend(device: torch.device | str) -> str:
    name = _choose(torch.device(device).type, torch.float32, os.environ.get("TORCH_GGUF_BACKEND"))
    return f"native ({_load(name).instruction_set()})" if name == "native" else name


@functools.cache
def _backend(device_type: str, dtype: torch.dtype, forced: str | None) -> Backend:
    return _load(_choose(device_type, dtype, forced))


def _load(name: str) -> Any:
    return importlib.import_module(f"torch_gguf.backends.{_MODULES[name]}")


def _choose(device_type: str, dtype: torch.dtype, forced: str | None) -> str:
    if forced:
        if forced not in _MODULES:
            raise ValueError(f"TORCH_GGUF_BACKEND is {forced!r}; it must be one of {', '.join(_MODULES)}")
        if obstacle := _obstacle(forced, device_type, dtype):
            raise RuntimeError(f"TORCH_GGUF_BACKEND={forced} cannot run: {obstacle}")
        return forced
    if dtype == torch.float64:
        return "reference"
    name = _PREFERRED.get(device_type, "compiled")
    if obstacle := _obstacle(name, device_type, dtype):
        if name == "native" and (isa := os.environ.get("TORCH_GGUF_ISA")):
            raise RuntimeError(f"TORCH_GGUF_ISA={isa} cannot run: {obstacle}")
        # Inductor writes Triton for CUDA and C++ for the CPU. Without those, only the eager decoders are left.
        name = "compiled" if name == "native" and _can_compile_for_cpu() else "reference"
        _warn_once(f"torch_gguf is using its much slower {name} back end: {obstacle}")
    return name


@functools.cache  # Python's own record of warnings is cleared whenever a library changes the filters
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def _can_compile_for_cpu() -> bool:
    """Whether Inductor can build the C++ that it writes."""
    from torch._inductor import cpp_builder  # takes a second to import

    try:
        cpp_builder.get_cpp_compiler()
    except RuntimeError:
        return False
    # What failed to build our kernels, such as an old compiler or missing headers, may fail Inductor too.
    return not extension.unavailable_reason or _load("compiled").runs_on_cpu()


def _obstacle(name: str, device_type: str, dtype: torch.dtype) -> str | None:
    if dtype == torch.float64 and name != "reference":
        return "only the reference back end computes in float64"
    if name == "native":
        return _load(name).unavailable_reason() if device_type == "cpu" else f"it takes CPU tensors, not {device_type}"
    if name == "triton":
        if importlib.util.find_spec("triton") is None:
            return "the triton package is not installed"
        if device_type != "cuda" and not (device_type == "cpu" and _load(name).INTERPRETED):
            return f"it takes CUDA tensors, or CPU tensors with TRITON_INTERPRET=1, and these are on {device_type}"
    return None
