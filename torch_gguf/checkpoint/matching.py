"""Checks a file's tensors against the ones that a model needs, and sets their per-tensor scales apart."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from torch_gguf.errors import GGUFError
from torch_gguf.nn.assembled import dense
from torch_gguf.tensor.packed import reshaped

Matched = tuple[dict[str, Tensor], dict[str, Tensor]]  # tensors and per-tensor scales, by the names that were wanted


def match(tensors: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> Matched:
    """Fits the tensors to the shapes of the `wanted` ones, and finds their scales. Raises if any is left over."""
    left, scales = dict(tensors), {}
    for name in wanted.keys() & tensors.keys():
        stem = name.removesuffix("weight")
        if stem != name and f"{stem}input_scale" not in wanted:
            left.pop(f"{stem}input_scale", None)  # calibrates kernels that round their input to 4 or 8 float bits
        if stem != name and f"{stem}scale" in left and f"{stem}scale" not in wanted:
            scales[name] = _per_tensor_scale(f"{stem}scale", left.pop(f"{stem}scale"), wanted[name])
    refuse_unmatched([name for name in wanted if name not in left], [name for name in left if name not in wanted])
    return {name: shaped(name, left[name], like) for name, like in wanted.items()}, scales


def refuse_unmatched(missing: Sequence[str], unused: Sequence[str]) -> None:
    kinds = {"are missing": missing, "would be left unused": unused}
    if problems := [f"tensors {kind}: {some(names)}" for kind, names in kinds.items() if names]:
        raise GGUFError("; ".join(problems))


def shaped(name: str, tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor` in the shape of `like`, or an error.

    Sizes of 1 are free: ggml drops the leading ones whenever it rewrites a file. It also has only four dimensions, so
    a 3-D convolution may come with its first two as one.
    """
    if like.dim() == 5 and tensor.shape == (like.shape[:2].numel(), *like.shape[2:]):
        tensor = reshaped(tensor, like.shape)
    if [size for size in tensor.shape if size != 1] != [size for size in like.shape if size != 1]:
        raise GGUFError(f"tensor {name!r} has the shape {tuple(tensor.shape)}, but the model needs {tuple(like.shape)}")
    if like.is_floating_point() and not tensor.is_floating_point():
        raise GGUFError(f"tensor {name!r} holds {tensor.dtype}, not weights")
    return tensor if tensor.shape == like.shape else reshaped(tensor, like.shape)


def _per_tensor_scale(name: str, scale: Tensor, weight: Tensor) -> Tensor:
    count = len(weight) if weight.dim() == 3 else 1
    if scale.numel() not in (1, count) or not scale.is_floating_point():
        raise GGUFError(f"tensor {name!r} must hold one scale, or one for each expert, not {tuple(scale.shape)}")
    scale = dense(scale, None, torch.float32).flatten().expand(count).contiguous()
    if not scale.isfinite().all():
        raise GGUFError(f"tensor {name!r} holds a scale that is not finite")
    return scale


def some(names: Iterable[str], limit: int = 4) -> str:
    names = list(names)
    shown = ", ".join(f"{name!r:.100}" for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"
