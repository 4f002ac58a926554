"""Predicts how much of a fine-tuning plain rounding would erase.

The base's weights lie on their format's grid, so an update that is smaller than a step is rounded away.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_gguf.checkpoint.tensors import format_of
from torch_gguf.formats import Format, PlainType
from torch_gguf.hf.export.tensors import Source, original, rebased
from torch_gguf.hf.export.writing import Plan, row_reader
from torch_gguf.hf.source_file import source_file_of
from torch_gguf.peft.merge import merged_weights
from torch_gguf.quantization.encoding import rounded

TOLERATED_LOSS = 0.1
_SAMPLED_ROWS = 64
_SCANNED_ROWS = 4096  # at once
_TOKEN_TABLES = ("token_embd.weight", "output.weight")


class _Sample(NamedTuple):
    """Some rows of one matrix, before and after the tuning."""

    base: Tensor
    tuned: Tensor
    format: Format | PlainType  # that they are about to get


@torch.no_grad()
def merge_loss(model: Any, plan: Plan, kind: type[Format | PlainType]) -> float:
    """Estimates the mean share of the update that is lost in tuned tensors with a `kind` of format.

    It is a lower bound, by two standard errors of the sample.
    """
    samples = _against_the_file(model, plan) if source_file_of(model).tensors else _against_the_merge(model, plan)
    count, loss, variance = 0, 0.0, 0.0
    for base, tuned, format in samples:
        if not (size := float((update := (tuned - base).double()).square().sum())) or not math.isfinite(size):
            continue
        count += 1
        if isinstance(format, kind):
            # Rounding the base too cancels the error that the format has with or without the update.
            lost = ((update - (rounded(tuned, format) - rounded(base, format))) * update).sum(1) / size
            loss, variance = loss + float(lost.sum()), variance + len(lost) * float(lost.var(correction=0))
    return min(1, max(0, loss - 2 * math.sqrt(variance)) / max(count, 1))


def formats_of_base(model: Any, plan: Plan) -> Mapping[str, Format | PlainType]:
    """The block formats that a plan's tensors had in the model's file."""
    had = {name: format_of(tensor) for name, tensor in source_file_of(model).tensors.items()}
    return {name: format for name, format in had.items() if name in plan.sources and isinstance(format, Format)}


def bases_of(model: Any, plan: Plan) -> dict[str, Source]:
    """Finds the source file's tensor for each dense matrix that the plan rounds. An embedding may have grown."""
    source_file, bases = source_file_of(model), {}
    for name, source in plan.sources.items():
        was = "token_embd.weight" if name == "output.weight" and name not in source_file.tensors else name  # once tied
        is_dense = isinstance(own := source.former or source.format, PlainType) and not source.is_original
        if not (is_dense and plan.formats[name] != own and was in source_file.tensors):
            continue
        if len((base := original(was, source_file)).shape) > 1 and base.shape[1:] == source.shape[1:]:
            bases[name] = rebased(base, source.basis)
    return bases


def _against_the_file(model: Any, plan: Plan) -> Iterator[_Sample]:
    for name, base in bases_of(model, plan).items():
        yield _Sample(*_sampled_rows(base, plan.sources[name], name in _TOKEN_TABLES), plan.formats[name])


def _sampled_rows(base: Source, tuned: Source, is_sparse: bool) -> tuple[Tensor, Tensor]:
    """Samples the same rows of both matrices: if the update `is_sparse`, from among those that changed."""
    read_base, read_tuned = row_reader(base), row_reader(tuned)

    def read(rows: Tensor) -> tuple[Tensor, Tensor]:
        before, after = read_base(rows), read_tuned(rows)
        return before, before + (after - before.to(tuned.like.dtype))  # Loading in 16 bits is no update.

    rows = torch.arange(min(base.shape[:-1].numel(), tuned.shape[:-1].numel()))
    if is_sparse:
        rows = torch.cat([run[torch.ne(*read(run)).any(1)] for run in rows.split(_SCANNED_ROWS)])
    return read(rows[:: max(1, len(rows) // _SAMPLED_ROWS)])


def _against_the_merge(model: Any, plan: Plan) -> Iterator[_Sample]:
    """Samples the tuned rows of a model that was pickled, or packed by `quantize_`, and so has no tensor names.

    Its matrices are told apart by their widths.
    """
    planned = {(plan.formats[name], plan.sources[name].shape[-1]) for name in plan.changed()}
    for weight in merged_weights(model):
        base, tuned = weight.sampled_rows()
        if (weight.format, base.shape[-1]) in planned:
            yield _Sample(base, tuned, weight.format)
