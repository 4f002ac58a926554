"""Refuses an `as_strided` that would read other values from a packed tensor's decoded copy than from a dense one."""

from typing import Any

import torch
from torch import Tensor

from torch_gguf.tensor.addresses import NoAddress

aten = torch.ops.aten

_CUTS = {aten.select.int, aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int}
_OFFSET_POSITIONS = {aten.as_strided.default: 3, aten.as_strided_copy.default: 3, aten.as_strided_scatter.default: 4}


def mark_packed_views(func: Any, source: Any, result: Any) -> None:
    """Notes which results of a view operator may begin elsewhere than the tensor that they stem from."""
    if source._is_part or func in _CUTS:
        for view in result if isinstance(result, list | tuple) else [result]:
            view._is_part = True


def mark_decoded_view(view: NoAddress, source: Any, values: Tensor) -> Any:
    """Notes how a view of `values`, which `source` decodes to, lies otherwise than the same view of the dense twin."""
    view._is_part, view._is_moved = source._is_part, source._is_moved or _is_moved(source, values)
    return view


def _is_moved(tensor: Any, values: Tensor) -> bool:
    """Whether decoding put the elements of a packed tensor at other distances than its strides say."""
    steps = zip(tensor.shape, tensor.stride(), values.stride(), strict=True)
    return any(size > 1 and ours != theirs for size, ours, theirs in steps)


def check_addressing(func: Any, args: Any, kwargs: dict[str, Any], decoded: Any) -> None:
    """Raises if an operator would find other elements among its `decoded` arguments than among their dense twins."""
    position, tensor = _OFFSET_POSITIONS.get(func), args[0] if args else None
    if position is None or not isinstance(tensor, NoAddress):
        return
    offset = args[position] if position < len(args) else kwargs.get("storage_offset")
    if tensor._is_moved or _is_moved(tensor, decoded[0]) or (tensor._is_part and offset is not None):
        raise RuntimeError(
            f"{func} would read the memory around a view of a packed tensor, which holds no values; "
            "call .dequantize() on the whole tensor first"
        )
