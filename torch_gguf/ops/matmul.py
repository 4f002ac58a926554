"""The operators that read packed weights: schemas, argument checks, fakes and autograd.

Each operator has a `_check_` function that validates its arguments and returns the shape of its result. The kernel and
the fake both call it, so eager and compiled code refuse the same input.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from torch_gguf.backends import Backend, Layer, half_precision, heap, native
from torch_gguf.backends.selection import backend_for, is_native, kernels_for
from torch_gguf.formats import FORMATS, HALVES, Format, held_format
from torch_gguf.internals.of_torch import schema_of
from torch_gguf.ops import dispatch
from torch_gguf.ops.library import FLOAT_DTYPES, Shape, define, library, readable
from torch_gguf.ops.linear_map import LinearMap


def _backend(format: Format, device: torch.device, dtype: torch.dtype) -> Backend:
    return half_precision if format.block_size == 1 else backend_for(device, dtype)


def _check_weight(blocks: Tensor, format: Format, dtype: torch.dtype, dims: int, *others: Tensor | None) -> int:
    """Checks a packed weight against its inputs. Returns the number of columns."""
    if blocks.dtype != torch.uint8 or blocks.dim() != dims:
        raise ValueError(f"blocks must be uint8 with {dims} dimensions, not {blocks.dtype} {list(blocks.shape)}")
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"packed weights work with float32, bfloat16, float16 and float64, not {dtype}")
    for other in others:
        if other is not None and other.device != blocks.device:
            raise RuntimeError(
                f"the packed weight is on device {blocks.device} but its input is on device {other.device}; "
                "move one of them with .to()"
            )
    return format.columns(blocks.shape[-1])


def _check_width(x: Tensor, width: int) -> None:
    if x.dim() == 0 or x.shape[-1] != width:
        raise RuntimeError(f"an input of shape {list(x.shape)} cannot be multiplied: the packed weight takes {width}")


def _check_ids(ids: Tensor) -> None:
    if ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"ids must be int64 or int32, not {ids.dtype}")


def _ids_below(limit: int, ids: Tensor) -> Tensor:
    if not ids.numel():
        return ids.long()
    ids = readable(ids)
    # Reading a GPU's ids would wait for it. There the kernels check them, as they do in a replayed step.
    if (ids.is_cpu and not dispatch.is_recording.get()) or not limit:
        for extreme in map(int, torch.aminmax(ids)):
            if not 0 <= extreme < limit:
                raise IndexError(f"index {extreme} is out of range for a packed weight of length {limit}")
    return ids.long()


def _check_dequantize(blocks: Tensor, format: Format, dtype: torch.dtype) -> Shape:
    return *blocks.shape[:-1], _check_weight(blocks, format, dtype, max(blocks.dim(), 1))


def _dequantize(blocks: Tensor, name: str, dtype: torch.dtype) -> Tensor:
    format = held_format(name)
    shape = _check_dequantize(blocks, format, dtype)
    if not blocks.numel():
        return blocks.new_empty(shape, dtype=dtype)
    rows = readable(blocks).view(-1, blocks.shape[-1])
    return _backend(format, blocks.device, dtype).dequantize(rows, format, dtype).view(shape)


dequantize = define(
    "dequantize(Tensor blocks, str format, ScalarType dtype) -> Tensor",
    _dequantize,
    lambda blocks, name, dtype: blocks.new_empty(_check_dequantize(blocks, held_format(name), dtype), dtype=dtype),
)


def _check_embedding(ids: Tensor, blocks: Tensor, format: Format, dtype: torch.dtype) -> Shape:
    _check_ids(ids)
    return *ids.shape, _check_weight(blocks, format, dtype, 2, ids)


def _embedding(ids: Tensor, blocks: Tensor, name: str, dtype: torch.dtype) -> Tensor:
    format = held_format(name)
    shape = _check_embedding(ids, blocks, format, dtype)
    ids = _ids_below(len(blocks), ids).view(-1)
    if 0 in shape:
        return blocks.new_empty(shape, dtype=dtype)
    return _backend(format, blocks.device, dtype).gather(readable(blocks), ids, format, dtype).view(shape)


embedding = define(
    "embedding(Tensor ids, Tensor blocks, str format, ScalarType dtype) -> Tensor",
    _embedding,
    lambda ids, blocks, name, dtype: ids.new_empty(
        _check_embedding(ids, blocks, held_format(name), dtype), dtype=dtype
    ),
)


def _check_linear(x: Tensor, blocks: Tensor, bias: Tensor | None, format: Format) -> Shape:
    _check_width(x, _check_weight(blocks, format, x.dtype, 2, x, bias))
    rows = blocks.shape[0]
    if bias is not None and (bias.shape != (rows,) or bias.dtype != x.dtype):
        raise RuntimeError(f"the bias must be {x.dtype} [{rows}], not {bias.dtype} {list(bias.shape)}")
    return *x.shape[:-1], rows


def _linear(x: Tensor, blocks: Tensor, bias: Tensor | None, name: str, fast: bool) -> Tensor:
    format = held_format(name)
    backend = _backend(format, x.device, x.dtype)
    # On a GPU, the checks would take longer than the matmul.
    repeat = getattr(backend, "repeat_linear", None)
    if repeat and (out := repeat(x, blocks, bias, format, fast)) is not None:
        return out
    shape = _check_linear(x, blocks, bias, format)
    if not (x.numel() and blocks.numel()):
        return x.new_zeros(shape) if bias is None else x.new_zeros(shape) + bias
    bias = None if bias is None else readable(bias)
    return backend.linear(readable(x), readable(blocks), bias, format, fast)


linear = define(
    "linear(Tensor x, Tensor blocks, Tensor? bias, str format, bool fast) -> Tensor",
    _linear,
    lambda x, blocks, bias, name, fast: x.new_empty(_check_linear(x, blocks, bias, held_format(name))),
)


def call_linear(x: Tensor, blocks: Tensor, bias: Tensor | None, name: str, fast: bool) -> Tensor:
    """`linear`, without the cost of the dispatcher where that has nothing to do."""
    if not dispatch.is_needed(x, blocks, bias):
        return _linear(x, blocks, bias, name, fast)
    if not dispatch.is_transformed():
        return linear(x, blocks, bias, name, fast)
    out = LinearMap.apply(*_both_ways(name, fast), x, blocks)
    return out if bias is None else out + bias


def call_linear_backward(grad: Tensor, blocks: Tensor, name: str) -> Tensor:
    """The same for the fast `linear_backward`."""
    return (linear_backward if dispatch.is_needed(grad, blocks) else _linear_backward)(grad, blocks, name, True)


def call_transposed_linear(x: Tensor, blocks: Tensor, name: str) -> Tensor:
    """`x @ weight`."""
    if dispatch.is_transformed():
        return LinearMap.apply(*reversed(_both_ways(name, False)), x, blocks)
    return linear_backward(x, blocks, name)


def _both_ways(name: str, fast: bool) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    return (
        lambda x, blocks: linear(x, blocks, None, name, fast),
        lambda grad, blocks: linear_backward(grad, blocks, name, fast),
    )


Operands = tuple[Tensor, Tensor | None, str]  # a layer's blocks, bias and format


def _for_kernels(x: Tensor, layers: Sequence[Operands]) -> list[Layer] | None:
    """The layers as the native and Triton kernels take them, if those may be called directly."""
    all_blocks, biases, names = zip(*layers, strict=True)
    if not (kernels_for(x) and x.dim() and x.numel() and HALVES.keys().isdisjoint(names)):
        return None
    if dispatch.is_needed(x, *all_blocks, *biases):
        return None
    return [
        (readable(blocks), bias if bias is None else readable(bias), FORMATS[name]) for blocks, bias, name in layers
    ]


def call_fast_linears(x: Tensor, layers: Sequence[Operands]) -> Sequence[Tensor] | None:
    """The fast `linear` for each layer, in one call. None if they must run apart."""
    if checked := _for_kernels(x, layers):
        with contextlib.suppress(ValueError):  # The kernel refused its tensors, and `linear` says why.
            return cast(Any, backend_for(x.device, x.dtype)).linears(readable(x), checked, True)
    return None


def call_gated_linear(x: Tensor, gate: Operands, up: Operands, activation: str) -> Tensor | None:
    """`activation(gate(x)) * up(x)` in one call of a back end. None if they must run apart."""
    if checked := _for_kernels(x, (gate, up)):
        with contextlib.suppress(ValueError):
            return cast(Any, backend_for(x.device, x.dtype)).gated_linear(readable(x), *checked, activation)
    return None


def _check_linear_backward(grad: Tensor, blocks: Tensor, format: Format) -> Shape:
    columns = _check_weight(blocks, format, grad.dtype, 2, grad)
    _check_width(grad, blocks.shape[0])
    return *grad.shape[:-1], columns


def _linear_backward(grad: Tensor, blocks: Tensor, name: str, fast: bool = False) -> Tensor:
    format = held_format(name)
    shape = _check_linear_backward(grad, blocks, format)
    if not (grad.numel() and blocks.numel()):
        return grad.new_zeros(shape)
    rows = readable(grad).view(-1, len(blocks))
    return _backend(format, grad.device, grad.dtype).linear_backward(rows, readable(blocks), format, fast).view(shape)


linear_backward = define(
    "linear_backward(Tensor grad, Tensor blocks, str format, bool fast=False) -> Tensor",
    _linear_backward,
    lambda grad, blocks, name, fast=False: grad.new_empty(_check_linear_backward(grad, blocks, held_format(name))),
)


def _check_experts(x: Tensor, blocks: Tensor, ids: Tensor, format: Format, backward: bool) -> Shape:
    columns = _check_weight(blocks, format, x.dtype, 3, x, ids)
    inputs, outputs = (blocks.shape[1], columns) if backward else (columns, blocks.shape[1])
    _check_ids(ids)
    _check_width(x, inputs)
    # `len` would fix the number of tokens in a traced graph.
    if ids.dim() != 2 or x.dim() != 3 or x.shape[0] != ids.shape[0] or x.shape[1] not in (ids.shape[1], 1):
        raise RuntimeError(
            f"ids [tokens, slots] need an input [tokens, slots or 1, {inputs}], "
            f"but they are {list(ids.shape)} and {list(x.shape)}"
        )
    return *ids.shape, outputs


def _experts(x: Tensor, blocks: Tensor, ids: Tensor, name: str, fast: bool) -> Tensor:
    format = held_format(name)
    shape = _check_experts(x, blocks, ids, format, backward=False)
    # The native kernel for a few tokens checks the ids itself, which is quicker than reading them.
    is_checked_later = is_native(x) and blocks.numel() and ids.numel() <= native.EXACT_TOKENS * len(blocks)
    ids = readable(ids).long() if is_checked_later and ids.numel() else _ids_below(len(blocks), ids)
    if not (ids.numel() and blocks.numel()):
        return x.new_zeros(shape)
    return _backend(format, x.device, x.dtype).experts(readable(x), readable(blocks), ids, format, fast)


experts = define(
    "experts(Tensor x, Tensor blocks, Tensor ids, str format, bool fast) -> Tensor",
    _experts,
    lambda x, blocks, ids, name, fast: x.new_empty(_check_experts(x, blocks, ids, held_format(name), backward=False)),
)


def call_experts(x: Tensor, blocks: Tensor, ids: Tensor, name: str, fast: bool) -> Tensor:
    """`experts`, without the cost of the dispatcher where that has nothing to do."""
    if dispatch.is_transformed():
        ways = (lambda *tensors, op=op: op(*tensors, name, fast) for op in (experts, experts_backward))
        return LinearMap.apply(*ways, x, blocks, ids)
    return (experts if dispatch.is_needed(x, blocks, ids) else _experts)(x, blocks, ids, name, fast)


def _experts_backward(grad: Tensor, blocks: Tensor, ids: Tensor, name: str, fast: bool = False) -> Tensor:
    format = held_format(name)
    shape = _check_experts(grad, blocks, ids, format, backward=True)
    ids = _ids_below(len(blocks), ids)
    if not (ids.numel() and blocks.numel()):
        return grad.new_zeros(shape)
    grad = readable(grad).expand(*ids.shape, -1).contiguous()
    return _backend(format, grad.device, grad.dtype).experts_backward(grad, readable(blocks), ids, format, fast)


experts_backward = define(
    "experts_backward(Tensor grad, Tensor blocks, Tensor ids, str format, bool fast=False) -> Tensor",
    _experts_backward,
    lambda grad, blocks, ids, name, fast=False: grad.new_empty(
        _check_experts(grad, blocks, ids, held_format(name), backward=True)
    ),
)


def _differentiate(op: Any, adjoint: Callable[..., Tensor]) -> None:
    """Registers the backward pass of a matmul.

    A matmul is linear in its first argument, so its gradient is `adjoint(grad, *the other arguments)`.
    """
    names = [argument.name for argument in schema_of(op).arguments]

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        given = dict(zip(names, inputs, strict=True))
        ctx.save_for_backward(given["blocks"], given.get("ids"))
        ctx.format, ctx.fast, ctx.input_shape = given["format"], given["fast"], inputs[0].shape
        heap.release_holes(output)

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        heap.release_holes(grad)
        grads: dict[str, Tensor] = {}
        given = names[: len(ctx.needs_input_grad)]  # the dispatcher drops a last argument that has its default
        needed = {name for name, needs in zip(given, ctx.needs_input_grad, strict=True) if needs}
        if names[0] in needed:
            grads[names[0]] = adjoint(grad, *ctx.saved_tensors, ctx.format, ctx.fast).sum_to_size(ctx.input_shape)
        if "bias" in needed:
            grads["bias"] = grad.sum_to_size(grad.shape[-1])
        return tuple(grads.get(name) for name in given)

    torch.library.register_autograd(op, backward, setup_context=save, lib=library)


def _batch(op: Any) -> None:
    """Registers `vmap` for a matmul, which takes any leading dimensions. Anything else that is batched takes a loop."""

    def batched(info: Any, dims: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, int]:
        moved = [each if dim is None else each.movedim(dim, 0) for each, dim in zip(arguments, dims, strict=True)]
        if all(dim is None for dim in dims[1:]):
            return op(*moved), 0
        calls = ([a if d is None else a[i] for a, d in zip(moved, dims, strict=True)] for i in range(info.batch_size))
        return torch.stack([op(*call) for call in calls]), 0

    torch.library.register_vmap(op, batched, lib=library)


_batch(linear)
_batch(linear_backward)
_differentiate(linear, lambda grad, blocks, _, name, fast: linear_backward(grad, blocks, name, fast))
_differentiate(linear_backward, lambda grad, blocks, _, name, fast: linear(grad, blocks, None, name, fast))
_differentiate(experts, experts_backward)
_differentiate(experts_backward, experts)
