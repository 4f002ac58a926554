"""Dense values to packed blocks."""

import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torch_gguf import ops
from torch_gguf.backends import native
from torch_gguf.formats import HALVES, PLAIN_TYPES, Format, PlainType
from torch_gguf.quantization import symmetric
from torch_gguf.quantization.checks import check_range, checked_importance
from torch_gguf.tensor import GGUFTensor

# Bounds the staging buffer, which then stays in cache. It is a multiple of every block size.
_CHUNK_WEIGHTS = 2**20

_Encoder = Callable[[Tensor, Format, Tensor | None], Tensor]


@torch.no_grad()
def encode(dense: Tensor, format: Format, importance: Tensor | None = None) -> Tensor:
    """Quantizes `[..., columns]` to uint8 `[..., row_bytes]` on the same device, in float32 chunks on the CPU."""
    if dense.dim() == 0:
        raise ValueError("the values must have the shape [..., columns], not that of a scalar")
    if format.name in HALVES:
        return dense.to(PLAIN_TYPES[format.name].dtype).contiguous().view(torch.uint8)
    blocks = torch.empty(*dense.shape[:-1], format.row_bytes(dense.shape[-1]), dtype=torch.uint8, device=dense.device)
    if dense.is_meta or not dense.numel():
        return blocks
    if importance is not None:
        importance = checked_importance(torch.as_tensor(importance), dense.shape)
    encoder = _encoder(format, weighted=importance is not None)
    staging = torch.empty(min(dense.numel(), _CHUNK_WEIGHTS), dtype=torch.float32, device="cpu")
    for source, target, weights in _chunks(dense, blocks, importance, format):
        if isinstance(source, GGUFTensor):
            source = source.dequantize()
        values = staging[: source.numel()].view(source.shape).copy_(source).view(-1, source.shape[-1])
        check_range(values, source, format)
        target.copy_(encoder(values, format, weights).view(target.shape))
    return blocks


def rounded(values: Tensor, format: Format | PlainType) -> Tensor:
    """The values as a format holds them, in float32."""
    if isinstance(format, PlainType):
        return values.to(format.dtype).float()
    return ops.dequantize(encode(values, format), format.name, torch.float32)


def _encoder(format: Format, weighted: bool) -> _Encoder:
    reason = native.unavailable_reason()
    if reason is None:
        return native.encode
    if format.name not in symmetric.FIELDS:
        raise RuntimeError(f"cannot encode {format.name}, only {' and '.join(symmetric.FIELDS)}: {reason}")
    if weighted:
        warnings.warn(f"the importance is ignored: {reason}", stacklevel=1)
    return lambda values, format, _: symmetric.encode(values, format)


def _chunks(
    dense: Tensor, blocks: Tensor, importance: Tensor | None, format: Format
) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    """Matching views of at most a chunk, each with one row of importance. A reshape might copy everything."""
    per_expert = importance is not None and importance.dim() == 2
    step = _CHUNK_WEIGHTS * len(dense) // dense.numel()
    if step >= len(dense) and not per_expert:
        yield dense, blocks, importance
    elif dense.dim() == 1:
        for start in range(0, len(dense), step):
            columns, packed = slice(start, start + step), slice(format.row_bytes(start), format.row_bytes(start + step))
            yield dense[columns], blocks[packed], None if importance is None else importance[columns]
    elif per_expert or not step:
        for i in range(len(dense)):
            own = importance[i] if importance is not None and per_expert else importance
            yield from _chunks(dense[i], blocks[i], own, format)
    else:
        for start in range(0, len(dense), step):
            yield dense[start : start + step], blocks[start : start + step], importance
