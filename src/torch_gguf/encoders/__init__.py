"""Dense values to packed blocks."""

import torch
from torch import Tensor

from torch_gguf.encoders.symmetric import encode_q4_0, encode_q8_0
from torch_gguf.formats import Format

# Each takes float32 `[blocks, block_size]` and returns the format's fields.
ENCODERS = {"Q4_0": encode_q4_0, "Q8_0": encode_q8_0}

_CHUNK_WEIGHTS = 2**18  # bounds the temporaries, which then stay in cache


@torch.no_grad()
def encode(dense: Tensor, format: Format) -> Tensor:
    """`[..., columns]` as uint8 `[..., row_bytes]`."""
    if format.name not in ENCODERS:
        raise ValueError(f"there is no encoder for {format.name}, only for {', '.join(ENCODERS)}")
    row_bytes = format.row_bytes(dense.shape[-1])
    values = dense.reshape(-1, format.block_size)
    blocks = values.new_empty(len(values), format.block_bytes, dtype=torch.uint8)
    step = _CHUNK_WEIGHTS // format.block_size
    for start in range(0, len(values), step):
        chunk = values[start : start + step].float()
        if not chunk.isfinite().all():
            raise ValueError(f"cannot encode NaN or infinity as {format.name}")
        for name, field in ENCODERS[format.name](chunk).items():
            if field.is_floating_point() and not field.isfinite().all():
                raise ValueError(f"a value of {chunk.abs().max():.3g} is too large for {format.name}'s scales")
            blocks[start : start + step, format.fields[name]] = field.view(torch.uint8)
    return blocks.view(*dense.shape[:-1], row_bytes)
