"""Random packed weights and the error measure that the kernel tests share."""

import torch

from torch_gguf.backends import reference
from torch_gguf.formats import FORMATS


def random_blocks(name, *shape, seed=0):
    """Random bytes for a weight of logical `shape`, with the largest value of every block in [1/8, 8]."""
    format = FORMATS[name]
    generator = torch.Generator().manual_seed(seed)
    count = torch.Size(shape).numel() // format.block_size
    kept = torch.empty(0, format.block_bytes, dtype=torch.uint8)
    while len(kept) < min(count, 1021):
        drawn = torch.randint(256, (2048, format.block_bytes), dtype=torch.uint8, generator=generator)
        largest = reference.dequantize(drawn, format, torch.float32).abs().amax(1)
        kept = torch.cat([kept, drawn[(largest >= 1 / 8) & (largest <= 8)]])
    chosen = torch.randint(len(kept), (count,), generator=generator)
    return kept[chosen].view(*shape[:-1], format.row_bytes(shape[-1]))


def relative_error(actual, expected):
    """The error as a share of the expected norm; NaN passes no bound."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())
