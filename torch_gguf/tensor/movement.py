"""Copies, casts and row operations, which move packed bytes without decoding them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_gguf import ops
from torch_gguf.backends import staging
from torch_gguf.internals.of_torch import COLLECTIVES, PIN_MEMORY, TO_COPY, UNSAFE_VIEW, counting_writes, tree_map_only
from torch_gguf.tensor.fallback import read_only_array, refuse_training, refuse_write, warn_once
from torch_gguf.tensor.packed import GGUFTensor, implements, reshaped, rows_to_fill_blocks, wrap

aten = torch.ops.aten


def _on_blocks(func: Any, w: GGUFTensor, *args: Any, **kwargs: Any) -> Any:
    return tree_map_only(Tensor, lambda blocks: wrap(blocks, w._encoding), _call(func, w.blocks, *args, **kwargs))


def _call(func: Any, blocks: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not func.is_view or type(blocks) is not Tensor:
        return func(blocks, *args, **kwargs)
    with counting_writes():  # Detaching keeps the count of writes, and drops the link to the base.
        return tree_map_only(Tensor, Tensor.detach, func(blocks, *args, **kwargs))


def _mirrors_blocks(w: Any) -> bool:
    """Whether each dimension of the values is the same dimension of the blocks."""
    return isinstance(w, GGUFTensor) and not (w._encoding.transposed or w._encoding.folded)


def _keeps_rows_whole(w: Any, dim: int) -> bool:
    return _mirrors_blocks(w) and dim % w.dim() < w.dim() - 1


def _is_along_blocks(w: GGUFTensor, dim: int) -> bool:
    return _mirrors_blocks(w) and dim % w.dim() == w.dim() - 1


def _is_along_folded_rows(w: Any, dim: int) -> bool:
    return isinstance(w, GGUFTensor) and bool(w._encoding.folded) and not w._encoding.transposed and not dim % w.dim()


def _in_bytes(w: GGUFTensor, columns: Sequence[int]) -> list[int] | None:
    """Converts counts of columns to counts of bytes, if they are all whole blocks."""
    return None if any(count % w.format.block_size for count in columns) else list(map(w.format.row_bytes, columns))


def _between_blocks(w: GGUFTensor, dim: int, counts: Sequence[int]) -> list[int] | None:
    """Converts counts along the blocked dimension to counts along `w.blocks`, if none cuts a block."""
    if _is_along_folded_rows(w, dim):
        rows = rows_to_fill_blocks(w.format, w._encoding.folded)
        return None if any(count % rows for count in counts) else [count // rows for count in counts]
    return _in_bytes(w, counts) if _is_along_blocks(w, dim) else None


implements(aten.detach.default, aten.alias.default, PIN_MEMORY)(_on_blocks)


@implements(aten.clone.default, TO_COPY)
def _copy(
    func: Any, w: GGUFTensor, *, dtype: Any = None, memory_format: Any = None, layout: Any = None, **placement: Any
) -> Any:
    """Clones, moves or casts. A cast between floating dtypes changes only what the blocks decode to."""
    encoding = w._encoding._replace(dtype=dtype or w.dtype)
    if encoding.dtype not in ops.FLOAT_DTYPES or (encoding.transposed and memory_format == torch.contiguous_format):
        return NotImplemented
    if dtype not in (None, w.dtype) and placement.get("device") in (None, w.device) and not placement.get("pin_memory"):
        return wrap(_call(aten.detach.default, w.blocks), encoding)
    if (device := placement.get("device")) and staging.suits_staging(w.blocks, device):
        return wrap(staging.to_device(w.blocks, device), encoding)
    order = torch.contiguous_format if memory_format == torch.contiguous_format else torch.preserve_format
    return wrap(func(w.blocks, memory_format=order, **placement), encoding)


@implements(Tensor.to)
def _copy_on_request(func: Any, w: Any, *args: Any, **kwargs: Any) -> Any:
    """Copies the blocks in a cast if the caller asks for a copy. Otherwise a cast shares them."""
    flags = [flag for flag in args if isinstance(flag, bool)]  # `non_blocking` and `copy`
    if not (isinstance(w, GGUFTensor) and kwargs.get("copy", flags[1:] == [True])):
        return NotImplemented
    result = func(w, *args, **kwargs)
    return result.clone() if result.dtype != w.dtype and result.device == w.device else result


@implements(aten.copy_.default)
def _copy_into(func: Any, target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not isinstance(target, GGUFTensor):
        return NotImplemented
    if not isinstance(source, GGUFTensor):  # DDP's first broadcast, for one, brings a weight's own values back
        return target if not target.is_meta and holds(target, source) else NotImplemented
    ours, theirs = target._encoding, source._encoding
    if (ours.format, ours.transposed, ours.folded) != (theirs.format, theirs.transposed, theirs.folded):
        raise RuntimeError(f"cannot copy {source} into {target}: their blocks differ; assign the tensor instead")
    with counting_writes():  # by which autograd notices that blocks which it saved have changed
        target.blocks.copy_(source.blocks, non_blocking)
    return target


def holds(w: GGUFTensor, values: Tensor) -> bool:
    return w.shape == values.shape and torch.equal(w.dequantize(), values.to(w.device, w.dtype))


if torch.distributed.is_available():

    @implements(torch.ops.c10d.broadcast_.default)
    def _broadcast(func: Any, tensors: list[GGUFTensor], *args: Any, **kwargs: Any) -> Any:
        return tensors, func([tensor.blocks for tensor in tensors], *args, **kwargs)[1]

    @implements(torch.ops.c10d.scatter_.default)
    def _refuse_scatter(func: Any, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(
            "a packed weight cannot be scattered, and need not be, since every rank maps the file. With accelerate, "
            "pass `--fsdp_cpu_ram_efficient_loading false`; with `distribute_tensor`, src_data_rank=None"
        )

    # `DTensor.full_tensor()` takes these, as for the head in TRL's trainers.
    @implements(COLLECTIVES.all_gather_into_tensor.default)
    def _all_gather(func: Any, w: GGUFTensor, *args: Any) -> Any:
        if not _keeps_rows_whole(w, 0):
            return NotImplemented
        return wrap(COLLECTIVES.wait_tensor(func(w.blocks.contiguous(), *args)), w._encoding)

    @implements(COLLECTIVES.wait_tensor.default)
    def _has_arrived(func: Any, w: GGUFTensor) -> GGUFTensor:
        return w


@implements(aten.constant_pad_nd.default)
def _pad_rows(func: Any, w: GGUFTensor, pad: list[int], value: float = 0) -> Any:
    is_of_rows = _keeps_rows_whole(w, 0) and not any(pad[:2]) and value == 0
    return _on_blocks(func, w, pad) if is_of_rows else NotImplemented


@implements(Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(func: Any, target: GGUFTensor, source: Tensor) -> None:
    if not isinstance(source, GGUFTensor):
        raise refuse_write("assigning a plain tensor to .data")
    func(target, source)
    target.blocks, target._encoding, target._is_part = source.blocks, source._encoding, source._is_part


@implements(Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _require_grad(func: Any, w: GGUFTensor, requires_grad: bool = True) -> Any:
    """Refuses to unfreeze a packed parameter.

    `nn.Parameter(w)` asks too, without meaning it, before `w` is a parameter. That raises in the backward pass.
    """
    if requires_grad and isinstance(w, torch.nn.Parameter) and not w.requires_grad:
        raise refuse_training()
    return NotImplemented


# A wrapper has no memory of its own, and accelerate takes tensors with equal pointers for one tied weight.
@implements(Tensor.data_ptr, getattr(Tensor, "const_data_ptr", Tensor.data_ptr), Tensor.is_shared)
@implements(Tensor.is_pinned, aten.is_pinned.default)
def _ask_blocks(func: Any, w: GGUFTensor, *args: Any, **kwargs: Any) -> Any:
    return func(w.blocks, *args, **kwargs)


@implements(aten.is_set_to.default)
def _is_set_to(func: Any, first: Any, second: Any) -> bool:
    is_alike = type(first) is type(second) and first._encoding == second._encoding
    return is_alike and func(first.blocks, second.blocks)


@implements(Tensor.nbytes.__get__)  # type: ignore[attr-defined]
def _nbytes(func: Any, w: GGUFTensor) -> int:
    return w.blocks.nbytes


@implements(Tensor.share_memory_, Tensor.record_stream)
def _tell_blocks(func: Any, w: GGUFTensor, *args: Any) -> GGUFTensor | None:
    return None if func(w.blocks, *args) is None else w


@implements(Tensor.tolist)
def _tolist(func: Any, w: GGUFTensor) -> Any:
    warn_once("tolist")
    return w.dequantize().tolist()


@implements(Tensor.__array__)
def _array(func: Any, w: GGUFTensor, dtype: Any = None) -> Any:
    values = _numpy(func, w)
    return values if dtype is None else values.astype(dtype, copy=False)


@implements(Tensor.numpy)
def _numpy(func: Any, w: GGUFTensor, *, force: bool = False) -> Any:
    warn_once("numpy")
    return read_only_array(w.dequantize(), force)


@implements(aten.select.int, aten.index_select.default, aten.unbind.int)
def _along_dim(func: Any, w: Any, dim: int = 0, *args: Any) -> Any:
    return _on_blocks(func, w, dim, *args) if _keeps_rows_whole(w, dim) else NotImplemented


@implements(aten.slice.Tensor)
def _slice(func: Any, w: GGUFTensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    if not start and step == 1 and (end is None or end >= w.shape[dim]):
        return _on_blocks(aten.alias.default, w)
    if step == 1 and (edges := _between_blocks(w, dim, slice(start, end).indices(w.shape[dim])[:2])):
        return _on_blocks(func, w, dim % w.dim(), *edges)
    return _along_dim(func, w, dim, start, end, step)


@implements(aten.split.Tensor, aten.split_with_sizes.default)
def _split(func: Any, w: GGUFTensor, sizes: Any, dim: int = 0) -> Any:
    is_list = isinstance(sizes, list | tuple)
    if runs := _between_blocks(w, dim, sizes if is_list else [sizes]):
        return _on_blocks(func, w, runs if is_list else runs[0], dim % w.dim())
    return _on_blocks(func, w, sizes, dim) if _keeps_rows_whole(w, dim) else NotImplemented


@implements(aten.index.Tensor)
def _index(func: Any, w: Any, indices: list[Tensor | None]) -> Any:
    masks = (torch.bool, torch.uint8)
    indexed = sum(index.dim() if index is not None and index.dtype in masks else 1 for index in indices)
    return _on_blocks(func, w, indices) if indexed < w.dim() and _keeps_rows_whole(w, 0) else NotImplemented


@implements(aten.cat.default)
def _cat(func: Any, parts: list[Any], dim: int = 0) -> Any:
    are_rows = all(_keeps_rows_whole(part, dim) or _is_along_folded_rows(part, dim) for part in parts)
    if are_rows and all(part._encoding == parts[0]._encoding for part in parts):
        return wrap(func([part.blocks for part in parts], dim % parts[0].dim()), parts[0]._encoding)
    return NotImplemented


@implements(aten.stack.default)
def _stack(func: Any, parts: list[Any], dim: int = 0) -> Any:
    return torch.cat([part.unsqueeze(dim) for part in parts], dim)


@implements(aten.view.default, UNSAFE_VIEW, aten.expand.default)
def _reshape(func: Any, w: GGUFTensor, shape: list[int], **options: Any) -> Any:
    stand_in = torch.empty_strided(w.shape, w.stride(), device="meta")
    shape = func(stand_in, shape, **options).shape
    if _is_along_folded_rows(w, 0) and shape.numel() == w.numel():
        return reshaped(w, shape)
    if not _mirrors_blocks(w) or not shape or not (row_bytes := _in_bytes(w, shape[-1:])):
        return NotImplemented
    return _on_blocks(func, w, [*shape[:-1], *row_bytes], **options)


@implements(aten.unsqueeze.default)
def _unsqueeze(func: Any, w: GGUFTensor, dim: int) -> Any:
    return _on_blocks(func, w, dim) if _mirrors_blocks(w) and dim not in (-1, w.dim()) else NotImplemented


@implements(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _squeeze(func: Any, w: GGUFTensor, *dims: Any) -> Any:
    return _on_blocks(func, w, *dims) if _mirrors_blocks(w) else NotImplemented


@implements(aten.permute.default)
def _permute(func: Any, w: GGUFTensor, order: list[int]) -> Any:
    """Permutes dimensions. Stays packed while the dimension that the blocks run along ends up last or last but one."""
    last = w.dim() - 1
    stored = [dim % w.dim() for dim in order]
    if w._encoding.transposed:
        stored = [{last: last - 1, last - 1: last}.get(dim, dim) for dim in stored]
    if last not in stored[-2:]:
        return NotImplemented
    transposed = stored[-1] != last
    stored.remove(last)
    if w._encoding.folded and stored != sorted(stored):
        return NotImplemented
    blocks = _call(aten.alias.default, w.blocks) if w._encoding.folded else _call(func, w.blocks, [*stored, last])
    return wrap(blocks, w._encoding._replace(transposed=transposed))


@implements(aten.transpose.int, aten.t.default)
def _transpose(func: Any, w: GGUFTensor, first: int = 0, second: int = -1) -> Any:
    order = list(range(w.dim()))
    order[first], order[second] = order[second], order[first]
    return _permute(aten.permute.default, w, order)


# FSDP2 pads a shard with the first of these, and takes the gathered whole through the second.
@implements(aten.new_zeros.default)
def _more_rows(
    func: Any, w: GGUFTensor, shape: list[int], dtype: Any = None, device: Any = None, **options: Any
) -> Any:
    """Makes packed zeros. Zero bytes decode to zero in every format."""
    if dtype or device or not _keeps_rows_whole(w, 0) or shape[1:] != list(w.shape[1:]):
        return func(w.blocks, shape, dtype=dtype or w.dtype, device=device, **options)
    return _on_blocks(func, w, [*shape[:-1], w.blocks.shape[-1]], **options)


@implements(aten.as_strided.default)
def _same_layout(func: Any, w: GGUFTensor, shape: list[int], strides: list[int], offset: int | None = None) -> Any:
    is_at_start = offset is None or (offset == 0 and not w._is_part)
    is_same = is_at_start and w.shape == tuple(shape) and w.stride() == tuple(strides)
    return _on_blocks(aten.alias.default, w) if is_same else NotImplemented
