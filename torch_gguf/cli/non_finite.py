"""Finds the tensors that would put NaN or infinity into a product."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torch_gguf import ops
from torch_gguf.file import GGUFFile
from torch_gguf.file.reader import map_stored
from torch_gguf.formats import Format

_WEIGHTS_AT_ONCE = 2**20
# The field and the bits of a scale that is NaN, for the formats in which ggml decodes it as a number.
_HIDDEN_NANS = {"MXFP4": ("e", 0xFF), "NVFP4": ("d", 0x7F)}


def find_non_finite(file: GGUFFile) -> Iterator[tuple[str, str]]:
    """The name and the fault of each such tensor."""
    for name, stored in map_stored(file).items():
        format = file.tensors[name].format
        if isinstance(format, Format):
            chunks = stored.view(-1, format.block_bytes).split(_WEIGHTS_AT_ONCE // format.block_size)
            count = sum(_count_blocks(blocks, format) for blocks in chunks)
            fault = f"a non-finite scale in {count:,} of {stored.numel() // format.block_bytes:,} blocks"
        else:
            count = sum(int(values.double().isfinite().logical_not().sum()) for values in stored.view(-1).split(2**16))
            fault = f"non-finite values: {count:,} of {stored.numel():,}"
        if count:
            yield name, fault


def _count_blocks(blocks: Tensor, format: Format) -> int:
    # Codes are integers, so only a scale can make a value NaN or infinite. Zero times either is NaN.
    damaged = ops.dequantize(blocks, format.name, torch.float32).mul_(0).sum(-1).isnan()
    if format.name in _HIDDEN_NANS:
        field, bits = _HIDDEN_NANS[format.name]
        damaged |= (blocks[:, format.fields[field]] & bits == bits).any(-1)
    return int(damaged.sum())
