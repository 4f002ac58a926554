"""Compiles the shaders with `torch.mps.compile_shader`, which needs no Xcode, and dispatches them."""

import functools
import importlib.resources
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_gguf.backends.proving import CompileError, note_launch
from torch_gguf.formats import FORMATS, Format

LANES = 32  # in a SIMD group
UNIT = 32  # the weights that a thread unpacks
_GROUP_THREADS = 256  # in an elementwise kernel. A kernel that needs many registers may not have all 1,024.

_TYPES = {torch.float32: "float", torch.float16: "half", torch.bfloat16: "bfloat_bits", torch.bool: "uchar"}
_UNPACKERS = "unit", "unpack", "unpack_codebooks"
# The files that a kernel needs between `common` and its own.
_NEEDS = {"decode": _UNPACKERS, "gemv": _UNPACKERS, "attention": ("softmax_parts",), "join_splits": ("softmax_parts",)}


class Kernel:
    """The function `name` of `shaders/name.metal`, compiled with some macros.

    A macro's value may be a dtype, a format, a bool, an int or a name. It is left undefined if that is None.
    """

    def __init__(self, name: str, **macros: Any) -> None:
        source, self._simd_groups = source_of(name, **macros), macros.get("SIMD_GROUPS")
        self._reports_errors = "ErrorMessages" in source
        self._has_run = False
        try:
            self._library = torch.mps.compile_shader(source)
            self._function = getattr(self._library, name)
        except (RuntimeError, SyntaxError) as error:
            raise CompileError(_cause(error)) from error

    def over_values(self, columns: int, rows: int, *arguments: Any) -> None:
        """Runs a thread for each column of each row."""
        across = min(columns, _GROUP_THREADS)
        self._dispatch((columns, rows), (across, min(rows, _GROUP_THREADS // across)), arguments)

    def over_groups(self, across: int, down: int, *arguments: Any) -> None:
        """Runs a grid of threadgroups, each with `SIMD_GROUPS` SIMD groups."""
        assert self._simd_groups
        threads = self._simd_groups * LANES
        self._dispatch((across * threads, down), (threads, 1), arguments)

    def _dispatch(self, threads: tuple[int, int], group: tuple[int, int], arguments: Sequence[Any]) -> None:
        """Runs the kernel. torch passes an int as a `long`, a float as a `float`, and a tuple as a struct of longs."""
        errors_at = len(arguments) if self._reports_errors else None  # torch raises them when the host next waits
        try:
            self._function(*arguments, threads=threads, group_size=group, error_buf_idx=errors_at)
        except (RuntimeError, TypeError, ValueError) as error:
            if self._has_run or isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
                raise
            raise CompileError(_cause(error)) from error
        self._has_run = True
        note_launch(self)


kernel = functools.cache(Kernel)


def _cause(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return next((line for line in lines if "error" in line), lines[0])


def source_of(name: str, **macros: Any) -> str:
    needs = _NEEDS.get(name, ())
    body = [_shader(file) for file in ("common", *needs, name)]
    head = ["#include <metal_stdlib>", *["#include <c10/metal/error.h>"] * ("ErrorMessages" in body[-1])]
    head += [f"#define {macro} {_spelled(value)}" for macro, value in macros.items() if value is not None]
    head += map(_struct_of, FORMATS.values() if needs is _UNPACKERS else ())
    return "\n".join(head + body)


@functools.cache
def _shader(name: str) -> str:
    return (importlib.resources.files(__package__) / "shaders" / f"{name}.metal").read_text("ascii")


def _spelled(value: Any) -> str:
    if isinstance(value, torch.dtype):
        return _TYPES[value]
    if isinstance(value, bool):
        return str(value).lower()
    return value.name if isinstance(value, Format) else str(value)


def _struct_of(format: Format) -> str:
    constants = {"bytes": format.block_bytes, "units": format.block_size // UNIT, "alignment": _alignment(format)}
    constants |= {name: field.start for name, field in format.fields.items()}
    listed = ", ".join(f"{name} = {value}" for name, value in constants.items())
    return f"struct {format.name} {{ enum : uint {{ {listed} }}; }};"


def _alignment(format: Format) -> int:
    return math.gcd(format.block_bytes, 16)


def aligned(blocks: Tensor, format: Format) -> Tensor:
    """`blocks`, copied if they are less aligned than their size allows. Only a view into a byte buffer can be."""
    return blocks.clone() if blocks.storage_offset() % _alignment(format) else blocks


def check_device(first: Tensor, *others: Tensor | None) -> None:
    for other in others:
        if other is not None and other.is_mps != first.is_mps:
            raise RuntimeError(f"expected all tensors to be on one device, but found {first.device} and {other.device}")


def cdiv(a: int, b: int) -> int:
    return -(-a // b)
