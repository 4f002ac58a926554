"""Notices when rounding takes a merged weight back to the quantized one that the adapter was trained over."""

import warnings

import torch
from torch import Tensor

from torch_gguf import ops
from torch_gguf.formats import Format, PlainType
from torch_gguf.hf.export.tensors import Source, original
from torch_gguf.hf.export.writing import row_reader
from torch_gguf.hf.loading.origin import Origin
from torch_gguf.tensor import GGUFTensor

_SAMPLED_ROWS = 64


class Erasure:
    """Sums, over a sample of each tensor's rows, how much of the update the new blocks hold."""

    def __init__(self, origin: Origin) -> None:
        self._origin, self._kept, self._whole = origin, 0.0, 0.0

    def add(self, name: str, source: Source, format: Format | PlainType, blocks: Tensor) -> None:
        was = self._origin.tensors.get(name)
        is_merged = isinstance(was, GGUFTensor) and was.shape == source.shape and isinstance(source.format, PlainType)
        if not (is_merged and isinstance(format, Format)):
            return
        blocks = blocks.flatten(0, -2)
        rows = torch.linspace(0, len(blocks) - 1, _SAMPLED_ROWS, device=blocks.device).long()
        base = row_reader(original(name, self._origin))(rows)
        update = row_reader(source)(rows) - base.to(source.like.dtype)
        self._kept += float(((ops.dequantize(blocks[rows], format.name, torch.float32) - base) * update).sum())
        self._whole += float(update.square().sum())

    def warn(self) -> None:
        if self._kept < self._whole / 2:
            warnings.warn(
                f"quantizing erased {min(1, 1 - self._kept / self._whole):.0%} of the merged update, which is smaller "
                'than the steps of this format. Keep it with effort="high" (--effort high), or ship the adapter.',
                stacklevel=5,
            )
