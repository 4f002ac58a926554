"""Which back end serves a device."""

import functools
import importlib
import importlib.util
import os
import subprocess
import sys
import warnings
from typing import Any

import torch

from torch_gguf.backends import Backend, extension

# By the values of TORCH_GGUF_BACKEND.
_MODULES = {"native": "native", "triton": "triton", "metal": "metal", "compiled": "inductor", "reference": "reference"}
_LAYER_MODULES = {"native": "native_layers", "triton": "triton.layers", "metal": "metal.layers"}
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_PREFERRED = {"cpu": "native", "cuda": "triton", "mps": "metal"}
_FALLBACKS = {"triton": "reference", "metal": "compiled"}  # On CUDA, Inductor would write Triton too.
_OLDEST_TRITON = "3.6"
VARIABLE = "TORCH_GGUF_BACKEND"

faults: dict[str, str] = {}  # the back ends with a kernel that has failed its proof


def give_up(name: str, fault: str) -> None:
    """Marks a back end as faulty, so that the next one takes its place from now on."""
    faults[name] = fault
    _backend.cache_clear()
    _runs.cache_clear()
    _warn_once(
        f"torch_gguf is using its much slower {_FALLBACKS[name]} back end, since {name.capitalize()}'s failed: "
        f"{fault}. Please report this, with the output of `torch-gguf info --check`"
    )


def fallback_of(name: str) -> Backend:
    return _load(_FALLBACKS[name])


def forced_backend() -> str | None:
    """The value of TORCH_GGUF_BACKEND."""
    return os.environ.get(VARIABLE)


def backend_for(device: torch.device, dtype: torch.dtype) -> Backend:
    return _backend(device, dtype, forced_backend())


def kernels_for(tensor: torch.Tensor) -> str | None:
    """Which back end with kernels of our own serves this tensor: "native", "triton", "metal" or none.

    Dynamo can trace it.
    """
    if tensor.dtype not in _KERNEL_DTYPES:
        return None
    name = forced_backend() or ("native" if tensor.is_cpu else _PREFERRED.get(tensor.device.type))
    if name == "native":
        return name if tensor.is_cpu and extension.unavailable_reason is None else None
    # A compiled graph calls the operator, which asks again.
    return name if name in _FALLBACKS and (torch.compiler.is_compiling() or _runs(name, tensor.device)) else None


def runs_triton(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the Triton kernels would serve such tensors."""
    return forced_backend() in (None, "triton") and dtype in _KERNEL_DTYPES and _runs("triton", device)


def is_native(tensor: torch.Tensor) -> bool:
    """Whether the CPU kernels serve this tensor."""
    return kernels_for(tensor) == "native"


@functools.cache
def layer_kernels(name: str) -> Any:
    """The module with the fused layer operations of the back end that `kernels_for` named."""
    return importlib.import_module(f"torch_gguf.backends.{_LAYER_MODULES[name]}")


def describe_backend(device: torch.device | str) -> str:
    name = _choose(torch.device(device).type, torch.float32, forced_backend())
    return f"native ({_load(name).instruction_set()})" if name == "native" else name


@functools.cache
def _backend(device: torch.device, dtype: torch.dtype, forced: str | None) -> Backend:
    return _load(_choose(device.type, dtype, forced))


@functools.cache
def _runs(name: str, device: torch.device) -> bool:
    return name not in faults and _why_unsupported(name, device.type, torch.float32) is None


def _load(name: str) -> Any:
    return importlib.import_module(f"torch_gguf.backends.{_MODULES[name]}")


def _choose(device_type: str, dtype: torch.dtype, forced: str | None) -> str:
    if (wanted := forced or _PREFERRED.get(device_type, "")) in faults:
        return "reference" if dtype == torch.float64 else _FALLBACKS[wanted]
    if forced:
        if forced not in _MODULES:
            raise ValueError(f"TORCH_GGUF_BACKEND is {forced!r}; it must be one of {', '.join(_MODULES)}")
        if obstacle := _why_unsupported(forced, device_type, dtype):
            raise RuntimeError(f"TORCH_GGUF_BACKEND={forced} cannot run: {obstacle}")
        return forced
    if dtype == torch.float64:
        return "reference"
    name = _PREFERRED.get(device_type, "compiled")
    if obstacle := _why_unsupported(name, device_type, dtype):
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


def _why_unsupported(name: str, device_type: str, dtype: torch.dtype) -> str | None:
    if dtype == torch.float64 and name != "reference":
        return "only the reference back end computes in float64"
    if name == "native":
        return _load(name).unavailable_reason() if device_type == "cpu" else f"it takes CPU tensors, not {device_type}"
    if name == "metal":
        return _why_metal_unsupported(device_type)
    return _why_triton_unsupported(device_type) if name == "triton" else None


def _why_metal_unsupported(device_type: str) -> str | None:
    return None if device_type == "mps" else f"it takes MPS tensors, not {device_type}"


def _why_triton_unsupported(device_type: str) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return f"Triton is not installed; {_how_to_get_triton()}"
    try:
        import triton
        from packaging.version import Version

        if Version(triton.__version__).release < Version(_OLDEST_TRITON).release:
            return f"Triton {triton.__version__} is older than {_OLDEST_TRITON}; {_how_to_get_triton()}"
        if _load("triton").INTERPRETED and device_type in ("cpu", "cuda"):
            return None
        if device_type != "cuda":
            return f"it takes CUDA tensors, or CPU tensors with TRITON_INTERPRET=1, and these are on {device_type}"
        triton.runtime.driver.active.get_current_target()  # builds Triton's bindings to the driver
    except (AssertionError, ImportError, OSError, RuntimeError, subprocess.CalledProcessError) as error:
        return f"Triton cannot start. It needs a C compiler, Python's headers and the GPU's driver, and says: {error}"
    return None


def _how_to_get_triton() -> str:
    if sys.platform == "win32":
        return "run `pip install --upgrade triton-windows`"
    if torch.version.hip:  # PyPI's would overwrite ROCm's own
        return "install torch again from its ROCm index, which brings Triton"
    return "run `pip install --upgrade triton`"
