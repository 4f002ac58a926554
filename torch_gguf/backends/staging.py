"""Copies to a GPU through pinned memory. CUDA is many times slower at reading a file's private map itself."""

import torch
from torch import Tensor

CHUNK_BYTES = 4 << 20  # A 7B model's matrices are several of these, so that filling one overlaps sending another.


def suits_staging(source: Tensor, device: torch.device) -> bool:
    if device.type != "cuda" or type(source) is not Tensor or not source.is_cpu or source.requires_grad:
        return False
    return source.nbytes >= CHUNK_BYTES // 4 and source.is_contiguous() and not source.is_pinned()


def to_device(source: Tensor, device: torch.device) -> Tensor:
    """Copies a tensor to a device, through pinned buffers where that is faster."""
    if not suits_staging(source, device):
        return source.to(device)
    target = torch.empty_like(source, device=device)
    with torch.cuda.device(device):
        copy_in_chunks(target, source, torch.cuda.current_stream())
    return target


def copy_in_chunks(target: Tensor, source: Tensor, stream: torch.cuda.Stream) -> None:
    """Copies through two pinned buffers in turn. torch's allocator reuses each once its copy is done."""
    chunks = (each.view(-1).view(torch.uint8).split(CHUNK_BYTES) for each in (target, source))
    for place, chunk in zip(*chunks, strict=True):
        pinned = chunk.pin_memory()  # while the last one is on the bus
        stream.synchronize()
        place.copy_(pinned, non_blocking=True)
    stream.synchronize()
