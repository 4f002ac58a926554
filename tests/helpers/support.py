"""Random packed weights and the error measure that the kernel tests share."""

import functools
import itertools

import torch

from torch_gguf.backends import reference
from torch_gguf.formats import FORMATS


def random_blocks(name, *shape, seed=0):
    """Random bytes for a weight of logical `shape`, with the largest value of every block in [1/8, 8]."""
    format = FORMATS[name]
    count = torch.Size(shape).numel() // format.block_size
    draws = next(draws for draws in itertools.count() if len(_usable(name, seed, draws)[0]) >= min(count, 1021))
    kept, state = _usable(name, seed, draws)
    chosen = torch.randint(len(kept), (count,), generator=torch.Generator().set_state(state))
    return kept[chosen].view(*shape[:-1], format.row_bytes(shape[-1]))


@functools.cache
@torch.inference_mode(False)
def _usable(name, seed, draws):
    """The blocks that some draws of random bytes leave, and the generator's state after them."""
    format = FORMATS[name]
    if not draws:
        return torch.empty(0, format.block_bytes, dtype=torch.uint8), torch.Generator().manual_seed(seed).get_state()
    kept, state = _usable(name, seed, draws - 1)
    generator = torch.Generator().set_state(state)
    drawn = torch.randint(256, (2048, format.block_bytes), dtype=torch.uint8, generator=generator)
    largest = reference.dequantize(drawn, format, torch.float32).abs().amax(1)
    return torch.cat([kept, drawn[(largest >= 1 / 8) & (largest <= 8)]]), generator.get_state()


def relative_error(actual, expected):
    """The error as a share of the expected norm; NaN passes no bound."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())
