"""What all rules share: giving up, and fitting tensors to the kernels' four dimensions."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torch_gguf.backends.extension import Call

Calls = list[Call] | None
Rules = dict[str, Callable[..., Calls]]  # by an operator's name, with or without its overload's


class Unsupported(Exception):
    """The kernels lack this case."""


def require(condition: Any) -> None:
    if not condition:
        raise Unsupported


def merged(shape: Sequence[int], strides: list[Sequence[int]], most: int) -> tuple[list[int], list[list[int]]]:
    """The same elements of several tensors in exactly `most` dimensions, with the first one's densest last."""
    sizes, merged = list[int](), list[list[int]]()
    for dim in sorted((dim for dim, size in enumerate(shape) if size > 1), key=lambda dim: -strides[0][dim]):
        steps = [each[dim] for each in strides]
        if merged and merged[-1] == [step * shape[dim] for step in steps]:
            sizes[-1], merged[-1] = sizes[-1] * shape[dim], steps
        else:
            sizes.append(shape[dim])
            merged.append(steps)
    require(len(sizes) <= most)
    missing = most - len(sizes)
    return [1] * missing + sizes, [[0] * missing + [steps[i] for steps in merged] for i in range(len(strides))]


def around(dim: int, *tensors: Tensor) -> list[Tensor]:
    """The tensors in four dimensions, of which `dim` is the third. The first one's other sizes count for all."""
    require(tensors[0].dim())
    shape = list(tensors[0].shape)
    shape[dim] = 1
    (a, b, c), strides = merged(shape, [x.stride() for x in tensors], 3)
    return [
        x.as_strided((a, b, x.shape[dim], c), (*steps[:2], x.stride(dim), steps[2]))
        for x, steps in zip(tensors, strides, strict=True)
    ]
