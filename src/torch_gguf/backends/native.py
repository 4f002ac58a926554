"""The CPU back end: a binding to the kernels in `csrc`, with torch's GEMM for the exact product of many tokens."""

import ctypes
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_gguf.formats import Format, codebook

_DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

# The most tokens for which the kernels' own float32 product is used.
_EXACT_TOKENS = 32
# Weights decoded at a time for torch's GEMM: 4 MB, which stays in the cache.
_PANEL_VALUES = 1 << 20


def _load_kernels() -> Any:
    kernels = importlib.import_module("torch_gguf.backends._kernels")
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
    _unavailable_reason = f"the native CPU kernels did not load ({error}); reinstall torch-gguf with a C++20 compiler"
    _kernels = _MissingKernels()

_supported = frozenset(() if _unavailable_reason else _kernels.formats())
_loaded_formats: dict[str, object] = {}


def unavailable_reason() -> str | None:
    """Why this back end cannot run, or None if it can."""
    return _unavailable_reason


def supports(format: Format) -> bool:
    return format.name in _supported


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


def gather(blocks: Tensor, ids: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    count = ids.numel()
    out = blocks.new_empty(count, format.columns(blocks.shape[1]), dtype=dtype)
    _kernels.gather(*_weights(blocks, format), ids.data_ptr(), count, _DTYPE_CODES[dtype], out.data_ptr())
    return out


def linear(x: Tensor, blocks: Tensor, bias: Tensor | None, format: Format, fast: bool) -> Tensor:
    weights = _weights(blocks, format)
    rows, columns = weights[2:4]
    tokens = x.numel() // columns
    if not fast and tokens > _EXACT_TOKENS:
        return _linear_by_panels(x.view(tokens, columns), blocks, bias, format).view(*x.shape[:-1], rows)
    out = x.new_empty((*x.shape[:-1], rows))
    bias_address = 0 if bias is None else bias.data_ptr()
    _kernels.linear(*weights, x.data_ptr(), out.data_ptr(), tokens, _DTYPE_CODES[x.dtype], fast, bias_address)
    return out


def linear_backward(grad: Tensor, blocks: Tensor, format: Format) -> Tensor:
    out = grad.new_zeros(grad.shape[0], format.columns(blocks.shape[1]), dtype=torch.float32)
    for rows, panel in _panels(blocks, format):
        out.addmm_(grad[:, rows].float(), panel)
    return out.to(grad.dtype)


def experts(x: Tensor, blocks: Tensor, ids: Tensor, format: Format, fast: bool) -> Tensor:
    if not fast and ids.numel() > _EXACT_TOKENS * len(blocks):
        return _by_expert(x, blocks, ids, blocks.shape[1], lambda x, matrix: linear(x, matrix, None, format, False))
    out = x.new_empty(*ids.shape, blocks.shape[1])
    operands = x.data_ptr(), out.data_ptr(), x.shape[0] * x.shape[1], _DTYPE_CODES[x.dtype], fast
    _kernels.experts(*_weights(blocks, format), *operands, ids.data_ptr(), ids.numel())
    return out


def experts_backward(grad: Tensor, blocks: Tensor, ids: Tensor, format: Format) -> Tensor:
    columns = format.columns(blocks.shape[2])
    return _by_expert(grad, blocks, ids, columns, lambda grad, matrix: linear_backward(grad, matrix, format))


def _panels(blocks: Tensor, format: Format) -> Iterator[tuple[slice, Tensor]]:
    """Runs of rows with their float32 values. Each overwrites the one before."""
    columns = format.columns(blocks.shape[1])
    step = min(max(_PANEL_VALUES // columns, 64), len(blocks))
    panel = blocks.new_empty(step, columns, dtype=torch.float32)
    for start in range(0, len(blocks), step):
        packed = blocks[start : start + step]
        _kernels.dequantize(*_weights(packed, format), _DTYPE_CODES[panel.dtype], panel.data_ptr())
        yield slice(start, start + step), panel[: len(packed)]


def _linear_by_panels(x: Tensor, blocks: Tensor, bias: Tensor | None, format: Format) -> Tensor:
    out = x.new_empty(len(x), len(blocks))
    x = x.float()
    with torch.autocast("cpu", enabled=False):
        for rows, panel in _panels(blocks, format):
            out[:, rows] = torch.nn.functional.linear(x, panel, None if bias is None else bias[rows].float())
    return out


def _by_expert(
    x: Tensor, blocks: Tensor, ids: Tensor, width: int, product: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Applies `product` to each chosen expert's matrix and the rows of `x` that chose it."""
    out = x.new_empty(*ids.shape, width)
    x = x.expand(*ids.shape, -1)
    for expert in ids.unique().tolist():
        chosen = torch.where(ids == expert)
        out[chosen] = product(x[chosen], blocks[expert])
    return out
