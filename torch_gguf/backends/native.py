"""The CPU back end: a binding to the kernels in `csrc`, with torch's GEMM for the exact matmul of many tokens."""

import ctypes
import importlib
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_gguf.backends import panels
from torch_gguf.formats import Format, codebook

_DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

# The most tokens for which the kernels' own float32 matmul is used.
_EXACT_TOKENS = 32


def _load_kernels() -> Any:
    kernels = importlib.import_module("_torch_gguf_kernels")
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
    bundled = Path(torch.__file__).parent / "lib" / name
    library = ctypes.CDLL(str(bundled) if bundled.exists() else name)
    functions = library.torch_parallel_for, library.torch_get_num_threads
    kernels.use_threads(*(ctypes.cast(function, ctypes.c_void_p).value for function in functions))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=kernels.after_fork)
    return kernels


class _MissingKernels:
    def __getattr__(self, name: str) -> Any:
        raise RuntimeError(_unavailable_reason)


_unavailable_reason: str | None = None
try:
    _kernels = _load_kernels()
except (ImportError, OSError, AttributeError) as error:
    _fault = "were not built" if isinstance(error, ModuleNotFoundError) else f"did not load ({error})"
    _unavailable_reason = (
        f"the native CPU kernels {_fault}. Install a C++20 compiler and Python's headers, then repeat the "
        "`pip install` of torch-gguf with `--force-reinstall --no-deps --no-cache-dir --verbose`"
    )
    _kernels = _MissingKernels()

_loaded_formats: dict[str, object] = {}


def unavailable_reason() -> str | None:
    """Why this back end cannot run, or None if it can."""
    return _unavailable_reason


def instruction_set() -> str:
    """The set that `TORCH_GGUF_ISA` names, or else the fastest. Every call into the kernels reads the variable."""
    return _kernels.instruction_set()


def instruction_sets() -> tuple[str, ...]:
    """The sets that this processor can run, the fastest last."""
    return _kernels.instruction_sets()


def _weights(blocks: Tensor, format: Format) -> tuple[object, int, int, int, int]:
    """A matrix or a stack as the kernels take it: format, address, rows, columns, matrices."""
    loaded = _loaded_formats.get(format.name)
    if loaded is None:
        table = codebook(format)
        loaded = _kernels.load_format(format.name, b"" if table is None else table.tobytes())
        _loaded_formats[format.name] = loaded
    shape = blocks.shape
    return loaded, blocks.data_ptr(), shape[-2], format.columns(shape[-1]), shape[0] if len(shape) == 3 else 1


def dequantize(blocks: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    out = blocks.new_empty(blocks.shape[0], format.columns(blocks.shape[1]), dtype=dtype)
    _kernels.dequantize(*_weights(blocks, format), _DTYPE_CODES[dtype], out.data_ptr())
    return out


def encode(values: Tensor, format: Format, importance: Tensor | None) -> Tensor:
    """Packs contiguous float32 rows that are in the format's range, given contiguous float32 `[columns]` or None."""
    blocks = values.new_empty(len(values), format.row_bytes(values.shape[1]), dtype=torch.uint8)
    _kernels.encode(*_weights(blocks, format), values.data_ptr(), 0 if importance is None else importance.data_ptr())
    return blocks


def gather(blocks: Tensor, ids: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    count = ids.numel()
    out = blocks.new_empty(count, format.columns(blocks.shape[1]), dtype=dtype)
    _kernels.gather(*_weights(blocks, format), ids.data_ptr(), count, _DTYPE_CODES[dtype], out.data_ptr())
    return out


def linear(x: Tensor, blocks: Tensor, bias: Tensor | None, format: Format, fast: bool) -> Tensor:
    if not fast and x.numel() > _EXACT_TOKENS * x.shape[-1]:
        return panels.linear(dequantize, x, blocks, bias, format)
    out = x.new_empty((*x.shape[:-1], blocks.shape[0]))
    bind_linear(out, x, blocks, bias, format, fast)()
    return out


def bind_linear(
    out: Tensor, x: Tensor, blocks: Tensor, bias: Tensor | None, format: Format, fast: bool
) -> Callable[[], None]:
    """A call that writes the product to `out`. It holds only addresses, so the caller keeps the tensors alive."""
    operands = x.data_ptr(), out.data_ptr(), x.numel() // x.shape[-1], _DTYPE_CODES[x.dtype], fast
    return partial(_kernels.linear, *_weights(blocks, format), *operands, 0 if bias is None else bias.data_ptr())


def linear_backward(grad: Tensor, blocks: Tensor, format: Format) -> Tensor:
    return panels.linear_backward(dequantize, grad, blocks, format)


def experts(x: Tensor, blocks: Tensor, ids: Tensor, format: Format, fast: bool) -> Tensor:
    if not fast and ids.numel() > _EXACT_TOKENS * len(blocks):
        return panels.by_expert(partial(linear, bias=None, format=format, fast=False), x, blocks, ids)
    out = x.new_empty(*ids.shape, blocks.shape[1])
    bind_experts(out, x, blocks, ids, format, fast)()
    return out


def bind_experts(out: Tensor, x: Tensor, blocks: Tensor, ids: Tensor, format: Format, fast: bool) -> Callable[[], None]:
    """As `bind_linear`. Each call reads the ids anew, and checks them."""
    operands = x.data_ptr(), out.data_ptr(), x.shape[0] * x.shape[1], _DTYPE_CODES[x.dtype], fast
    return partial(_kernels.experts, *_weights(blocks, format), *operands, ids.data_ptr(), ids.numel())


def experts_backward(grad: Tensor, blocks: Tensor, ids: Tensor, format: Format) -> Tensor:
    return panels.by_expert(partial(linear_backward, format=format), grad, blocks, ids)
