"""Writes a file's tensors in the formats that were chosen for them, one at a time."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from torch_gguf.checkpoint.tensors import stored
from torch_gguf.file import PendingTensor
from torch_gguf.file.writer import file_size, write_shards
from torch_gguf.formats import Format, PlainType
from torch_gguf.hf.export.tensors import Source
from torch_gguf.nn.assembled import dense
from torch_gguf.quantization.encoding import encode
from torch_gguf.quantization.presets import TYPES

# Gives the blocks or the plain values of a tensor that has to change its format.
Converter = Callable[[str, Source, Format | PlainType], Tensor]


class Plan(NamedTuple):
    """Describes a file to be written: its metadata, and each tensor's source and format."""

    metadata: dict[str, Any]
    sources: Mapping[str, Source]
    formats: Mapping[str, Format | PlainType]

    def shapes(self) -> dict[str, torch.Size]:
        return {name: source.shape for name, source in self.sources.items()}

    def size(self) -> int:
        return file_size(self.metadata, self._pending(lambda name, source, format: source.like))

    def head(self) -> str:
        """The name of the matrix that gives the logits."""
        return "output.weight" if "output.weight" in self.sources else "token_embd.weight"

    def changed(self) -> list[str]:
        """The tensors that are to be quantized."""
        formats = self.formats.items()
        return [name for name, format in formats if isinstance(format, Format) and format != self.sources[name].format]

    @torch.no_grad()
    def write(self, path: Path, title: str, convert: Converter, max_shard_size: int | None = None) -> list[Path]:
        def make(name: str, source: Source, format: Format | PlainType) -> Tensor:
            try:
                result = stored(source.read()) if format == source.format else convert(name, source, format)
                if isinstance(format, PlainType) and not source.is_original and not result.isfinite().all():
                    raise ValueError(f"holds NaN, infinity or a value too large for {format.name}")
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
            progress.update(source.shape.numel())
            return result

        total = sum(source.shape.numel() for source in self.sources.values())
        with tqdm(desc=title, total=total, unit=" weights", unit_scale=True, disable=None) as progress:
            return write_shards(path, self.metadata, self._pending(make), max_shard_size)

    def _pending(self, make: Converter) -> dict[str, PendingTensor]:
        pending = {}
        for name, source in self.sources.items():
            format = self.formats[name]
            pending[name] = PendingTensor(format, tuple(source.shape), functools.partial(make, name, source, format))
            for side, scale in source.scales.items() if format == source.format else ():
                pending[name.removesuffix("weight") + side] = PendingTensor(TYPES["F32"], scale.shape, scale.float)
        return pending


def nearest(name: str, source: Source, format: Format | PlainType, importance: Tensor | None = None) -> Tensor:
    """Quantizes or casts a tensor to `format`, each block alone.

    A run of rows or one expert at a time, so that a packed tensor is never dense as a whole.
    """
    tensor, scale = source.read(), source.scales.get("scale")
    if tensor.dim() == 2:
        runs = [(run, scale, importance) for run in tensor.split(max(1, 2**24 // tensor.shape[1]))]
    else:
        scales = [None] * len(tensor) if scale is None else scale.flatten().expand(len(tensor))
        runs = list(
            zip(tensor.unbind(), scales, [None] * len(tensor) if importance is None else importance, strict=True)
        )
    rounded = []
    for run, own_scale, weights in runs:
        values = dense(run, None if own_scale is None else own_scale.to(run.device), torch.float32)
        weights = None if weights is None else weights.to(run.device)
        rounded.append(encode(values, format, weights) if isinstance(format, Format) else values.to(format.dtype))
    return torch.cat(rounded).view(*tensor.shape[:-1], -1)


def row_reader(source: Source) -> Callable[[Tensor], Tensor]:
    """Makes a function that reads rows by number, as float32 on the numbers' device. A stack is one matrix."""
    tensor, scale = source.read(), source.scales.get("scale")
    matrix = tensor.flatten(0, -2)

    def read(rows: Tensor) -> Tensor:
        own = rows.to(matrix.device)
        factors = None if scale is None else scale.to(own.device).flatten()[own * scale.numel() // len(matrix)]
        return dense(matrix.index_select(0, own), factors, torch.float32).to(rows.device)

    return read


def all_rows(source: Source) -> Tensor:
    """Reads the whole tensor as float32, on the CPU."""
    return row_reader(source)(torch.arange(source.shape[:-1].numel())).view(source.shape)
