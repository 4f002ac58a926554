"""Runs a chain of small operators in one launch, where each of torch's would take microseconds.

The links are the calls that `native_operators` makes of them. Each reads and writes memory, as it would alone. Their
sizes and strides are arguments, so a chain compiles once for all of a model's layers and all lengths of its cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_gguf.backends.extension import Call
from torch_gguf.backends.native_operators.elementwise import POINTWISE
from torch_gguf.backends.native_operators.layout import Unsupported, merged, require
from torch_gguf.backends.triton.floats import narrow
from torch_gguf.backends.triton.launch import Launch, cdiv, next_power_of_2
from torch_gguf.backends.triton.overlap import wait_for_inputs
from torch_gguf.backends.triton.sampler import key_of, score_of
from torch_gguf.backends.triton.unpacker import item_of

BLOCK = tl.constexpr(512)  # elements at a time, and one for each of NVIDIA's threads
LEAST_RANK = tl.constexpr(-(2**63))
_CURVES = "copy", "abs", "exp", "log", "sqrt", "rsqrt", "sigmoid", "silu", "softplus"
_OF_PAIRS = "add", "sub", "mul", "div", "minimum", "maximum", "eq", "ne", "lt", "le", "logical_and", "logical_or"
_POINTWISE = {POINTWISE[name]: name for name in (*_CURVES, *_OF_PAIRS, "where")}
_REDUCTIONS = "sum", "mean"  # by their numbers in the CPU's calls
_MOST_TOP_K = 16


@dataclass(frozen=True)
class Kind:
    """The compile-time constant that describes a link."""

    name: str
    on_floats: bool  # or else on int64
    dims: int
    width: int  # for a link that works on whole rows, their padded length; otherwise 0


@triton.jit
def unveiled(number: tl.tensor) -> tl.tensor:
    return (number >> 1) - 1


@triton.jit
def locate(tensors: tl.tuple, index: tl.tensor, sizes: tl.tuple, strides: tl.tuple, DIMS: tl.constexpr) -> tl.tuple:
    """The pointers to each tensor's elements at a flat index. The first size counts all elements."""
    places = []
    for dim in tl.static_range(DIMS - 1):
        places += [index % unveiled(sizes[DIMS - 1 - dim])]
        index //= unveiled(sizes[DIMS - 1 - dim])
    places += [index]
    pointers = []
    for i in tl.static_range(len(tensors)):
        pointer = tensors[i]
        for dim in tl.static_range(DIMS):
            pointer += places[dim] * unveiled(strides[i][DIMS - 1 - dim])
        pointers += [pointer]
    return pointers


@triton.jit
def put(pointer: tl.tensor, values: tl.tensor, live: tl.tensor) -> None:
    DTYPE: tl.constexpr = pointer.dtype.element_ty
    if DTYPE.is_floating():
        tl.store(pointer, narrow(values.to(tl.float32), DTYPE), live)
    else:
        tl.store(pointer, values != 0 if DTYPE == tl.int1 else values.to(DTYPE), live)


@triton.jit
def curve(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "abs":
        x = tl.abs(x)
    elif NAME == "exp":
        x = tl.exp(x)
    elif NAME == "log":
        x = tl.log(x)
    elif NAME == "sqrt":
        x = tl.sqrt(x)
    elif NAME == "rsqrt":
        x = tl.rsqrt(x)
    elif NAME == "sigmoid":
        x = tl.sigmoid(x)
    elif NAME == "silu":
        x *= tl.sigmoid(x)
    elif NAME == "softplus":  # The quotient undoes the rounding of the sum.
        grown = tl.exp(x)
        total = 1 + grown
        x = tl.where(x > 20, x, tl.where(total == 1, grown, tl.log(total) * (grown / (total - 1))))
    return x


@triton.jit
def combine(a: tl.tensor, b: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "add":
        result = a + b
    elif NAME == "sub":
        result = a - b
    elif NAME == "mul":
        result = a * b
    elif NAME == "div":
        result = a / b
    elif NAME == "minimum":
        result = tl.where((a < b) | (a != a), a, b)
    elif NAME == "maximum":
        result = tl.where((a > b) | (a != a), a, b)
    elif NAME == "eq":
        result = a == b
    elif NAME == "ne":
        result = ~(a == b)  # Triton's `!=` is false for NaN.
    elif NAME == "lt":
        result = a < b
    elif NAME == "le":
        result = a <= b
    elif NAME == "logical_and":
        result = ~((a == 0) | (b == 0))
    else:
        result = ~((a == 0) & (b == 0))
    return result


@triton.jit
def on_elements(at: tl.tuple, live: tl.tensor, along: tl.tuple, KIND: tl.constexpr) -> None:
    """A pointwise link, or a `take`, whose source has the length and the stride in `along`."""
    if KIND.name == "take":
        length, chosen = unveiled(along[0]), tl.load(at[1], live, 0)
        chosen += tl.where(chosen < 0, length, 0)
        is_known = (chosen >= 0) & (chosen < length)
        tl.device_assert(is_known, "index out of range")
        tl.store(at[0], tl.load(at[2] + chosen * unveiled(along[1]), live & is_known), live)
    else:
        NAME: tl.constexpr = KIND.name
        inputs = []
        for i in tl.static_range(1, len(at)):
            inputs += [tl.load(at[i], live).to(tl.float32 if KIND.on_floats else tl.int64)]
        if len(inputs) == 1:
            put(at[0], curve(inputs[0], NAME), live)
        elif len(inputs) == 2:
            put(at[0], combine(inputs[0], inputs[1], NAME), live)
        else:
            put(at[0], tl.where(inputs[0] != 0, inputs[1], inputs[2]), live)


@triton.jit
def on_rows(at: tl.tuple, live: tl.tensor, along: tl.tuple, KIND: tl.constexpr) -> None:
    """A link that reads whole rows. `along` has the lengths of an input's and an output's row, and their strides."""
    column, length = tl.arange(0, KIND.width)[None, :], unveiled(along[0])
    is_inside = live & (column < length)
    x = tl.load(at[len(at) - 1] + column * unveiled(along[len(at) + 1]), is_inside, 0.0).to(tl.float32)
    if KIND.name == "softmax":
        x = tl.where(column < length, x, -float("inf"))
        weights = tl.exp(x - tl.max(x, 1)[:, None])
        put(at[0] + column * unveiled(along[2]), weights / tl.sum(weights, 1)[:, None], is_inside)
    elif KIND.name == "top_k":  # Of equal values, the first ranks highest.
        ranks = tl.where(column < length, (key_of(x).to(tl.int64) << 32) + (KIND.width - 1 - column), LEAST_RANK)
        for place in range(unveiled(along[1])):
            best = tl.max(ranks, 1)[:, None]
            put(at[0] + place * unveiled(along[2]), score_of((best >> 32).to(tl.int32)), live)
            tl.store(at[1] + place * unveiled(along[3]), KIND.width - 1 - (best & (KIND.width - 1)), live)
            ranks = tl.where(ranks == best, LEAST_RANK, ranks)
    else:
        total = tl.sum(x, 1)[:, None]
        put(at[0], total / length if KIND.name == "mean" else total, live)


@triton.jit
def run_link(tensors: tl.tuple, sizes: tl.tuple, strides: tl.tuple, along: tl.tuple, KIND: tl.constexpr) -> None:
    count = unveiled(sizes[0])
    AT_ONCE: tl.constexpr = BLOCK // max(KIND.width, 1)
    for start in range(tl.program_id(0) * AT_ONCE, count, tl.num_programs(0) * AT_ONCE):
        if KIND.width:
            row = start + tl.arange(0, AT_ONCE)[:, None]
            on_rows(locate(tensors, row, sizes, strides, KIND.dims), row < count, along, KIND)
        else:
            index = start + tl.arange(0, AT_ONCE)
            on_elements(locate(tensors, index, sizes, strides, KIND.dims), index < count, along, KIND)


@triton.jit
def chain_kernel(tensors: tl.tuple, sizes: tl.tuple, strides: tl.tuple, alongs: tl.tuple, KINDS: tl.constexpr) -> None:
    wait_for_inputs()
    for i in tl.static_range(len(tensors)):
        run_link(tensors[i], sizes[i], strides[i], alongs[i], item_of(KINDS, i))
        tl.debug_barrier()


class Link(NamedTuple):
    """One operator of a chain."""

    kind: Kind
    tensors: tuple[Tensor, ...]  # the outputs, and then the inputs
    sizes: list[int]
    strides: list[list[int]]
    along: tuple[int, ...]

    @property
    def elements(self) -> int:
        """How many it goes through, with the padding of its rows."""
        return torch.Size(self.sizes).numel() * max(self.kind.width, 1)


def as_link(call: Call) -> Link | None:
    """Returns the link for one of the CPU kernels' calls, if there is one."""
    try:
        require(call[0] in _LINKS)
        return _LINKS[call[0]](*call[1:])
    except Unsupported:
        return None


def _link(name: str, tensors: Sequence[Tensor], dim: int | None, along: tuple[int, ...], width: int = 0) -> Link:
    shape = [1 if place == dim else size for place, size in enumerate(tensors[0].shape)]
    sizes, strides = merged(shape, [x.stride() for x in tensors], 4)
    dims = max(1, sum(size > 1 for size in sizes))
    require(width <= BLOCK.value and all(x.untyped_storage().nbytes() < 1 << 30 for x in tensors))  # int32 offsets
    kind = Kind(name, any(x.is_floating_point() for x in tensors), dims, width)
    return Link(kind, tuple(tensors), sizes[-dims:], [each[-dims:] for each in strides], along)


def _pointwise(out: Tensor, code: int, *inputs: Tensor) -> Link:
    require(code in _POINTWISE)
    return _link(_POINTWISE[code], [out, *(x.expand(out.shape) for x in inputs)], None, (0,))


def _take(out: Tensor, index: Tensor, x: Tensor) -> Link:
    link = _link("take", [out, index, x[:, :, :1].expand(out.shape)], None, (x.shape[2], x.stride(2)))
    return link._replace(tensors=(out, index, x))


def _over_rows(name: str, *tensors: Tensor) -> Link:
    (*_, kept), (*_, length) = tensors[0].shape, tensors[-1].shape
    require(name != "top_k" or kept <= _MOST_TOP_K)
    return _link(name, tensors, 3, (length, kept, *(x.stride(3) for x in tensors)), next_power_of_2(length))


def _reduce(out: Tensor, kind: int, x: Tensor, factors: Tensor | None) -> Link:
    require(kind < len(_REDUCTIONS) and factors is None)
    return _over_rows(_REDUCTIONS[kind], out.mT, x.mT)


_LINKS: dict[str, Any] = {
    "pointwise": _pointwise,
    "take": _take,
    "reduce": _reduce,
    "softmax": lambda out, x: _over_rows("softmax", out, x),
    "top_k": lambda values, ids, x, order: _over_rows("top_k", values, ids, x),
}


def plan(links: Sequence[Link], is_parallel: bool) -> Launch:
    """A launch that takes the links' tensors. If it `is_parallel`, each program runs all links on its own elements."""

    def veiled(*numbers: int) -> tuple[int, ...]:  # See `rows.veiled`. These may be zero.
        return tuple(2 * number + 3 for number in numbers)

    return Launch(
        chain_kernel,
        (cdiv(links[0].elements, BLOCK.value) if is_parallel else 1,),
        links[0].tensors[0].device,
        tuple(veiled(torch.Size(link.sizes).numel(), *link.sizes[1:]) for link in links),
        tuple(tuple(veiled(*each) for each in link.strides) for link in links),
        tuple(veiled(*link.along) for link in links),
        tuple(link.kind for link in links),
        num_warps=16,
        num_stages=1,
        enable_fp_fusion=False,
        debug=any(link.kind.name == "take" for link in links),
        overlaps=True,
    )
