"""The efforts that use gradients: the steps from a model to its file, each of which an interrupted run keeps."""

import contextlib
import functools
import hashlib
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from torch_gguf.checkpoint.tensors import load_file, stored
from torch_gguf.file.header import align, alignment_of, stored_bytes
from torch_gguf.formats import Format, PlainType
from torch_gguf.hf.architectures.sisters import as_saved
from torch_gguf.hf.calibration import fisher
from torch_gguf.hf.calibration.corpus import corpus
from torch_gguf.hf.calibration.perplexity import is_causal
from torch_gguf.hf.calibration.statistics import Statistics
from torch_gguf.hf.calibration.storage import load_tensors, save_tensors
from torch_gguf.hf.calibration.tuning import tune
from torch_gguf.hf.export.metadata import file_contents
from torch_gguf.hf.export.recipe import Recipe
from torch_gguf.hf.export.tensors import Source, sources_of
from torch_gguf.hf.export.writing import Plan, nearest, row_reader
from torch_gguf.hf.loading.model import open_in_float32
from torch_gguf.hf.tokenizer import read_tokenizer
from torch_gguf.quantization.budget import Option, allocate, candidates, estimate_losses
from torch_gguf.quantization.codes import can_recode
from torch_gguf.quantization.curvature import Curvature
from torch_gguf.quantization.feedback import encode_with_feedback
from torch_gguf.quantization.presets import fitting_format, is_quantizable


@contextlib.contextmanager
def workspace(path: Path) -> Iterator[Path]:
    """A hidden folder beside the output. It outlives a run that was stopped, but not one that was refused."""
    folder = path.with_name(f".{path.name}.work")
    try:
        yield folder
    except ValueError:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    shutil.rmtree(folder, ignore_errors=True)


class Calibration:
    """Measures a model once it is first asked about a tensor.

    What it runs is a Q8_0 copy. That lies in a memory map, has the file's layout whatever class the model had, and is
    several times as fast as float32 on a CPU.
    """

    def __init__(self, unchanged: Plan, recipe: Recipe, folder: Path) -> None:
        self._unchanged, self._recipe, self._folder = unchanged, recipe, folder
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        has_tokenizer = "tokenizer.ggml.tokens" in unchanged.metadata
        if recipe.calibration is not None and not has_tokenizer:
            raise ValueError("calibrating on a text needs the model's tokenizer")
        self._tokenizer = read_tokenizer(unchanged.metadata) if has_tokenizer else None

    def choose(self, plan: Plan, free: list[str], size: int) -> dict[str, Format | PlainType]:
        """The formats of the `free` tensors that give the least KL, if the whole file is to fit `size`."""
        alignment = alignment_of(plan.metadata)

        def bytes_of(name: str, format: Format | PlainType) -> int:
            return align(stored_bytes(format, tuple(plan.sources[name].shape)), alignment)

        formats = {name: candidates(plan.sources[name].shape[-1]) for name in free}
        left = size - plan.size() + sum(bytes_of(name, plan.formats[name]) for name in free)
        own = {name: Option(bytes_of(name, plan.sources[name].format), 0, plan.sources[name].format) for name in free}
        sizes = {name: [bytes_of(name, format) for format in formats[name]] for name in free}
        least = size - left + sum(min(own[name].size, *sizes[name]) for name in free)
        if least > size:
            raise ValueError(f"the smallest file of this model takes {least:,} bytes, which is more than {size:,}")

        options, statistics = {}, self._statistics
        for name in tqdm(free, desc="Choosing", unit=" tensors", disable=None):
            if curvature := self._curvature(statistics, name):
                read = row_reader(plan.sources[name])
                losses = estimate_losses(read, formats[name], curvature, self._recipe.effort != "quick")
            else:  # Nothing is known of it, so it is among the first to get the bits of Q8_0, and the last to get more.
                losses = [4.0 ** (-8 * each.block_bytes / each.block_size) for each in formats[name]]
            options[name] = [own[name], *map(Option, sizes[name], losses, formats[name])]
        return allocate(options, left)

    def prepare(self, plan: Plan) -> Plan:
        """Does all that comes before the writing. At the highest effort, the new plan's tensors are finished."""
        if plan.changed() or self._recipe.statistics:
            _ = self._statistics
        return plan._replace(sources=self._tuned(plan)) if plan.changed() and self._recipe.effort == "max" else plan

    @functools.cached_property
    def _statistics(self) -> Statistics:
        recipe, sources, copy = self._recipe, self._unchanged.sources, self._folder / "copy.gguf"
        self._folder.mkdir(exist_ok=True)
        formats = {name: _format_of_copy(name, source) for name, source in sources.items()}
        self._unchanged._replace(formats=formats).write(copy, "Copying", nearest)
        if not is_causal(model := open_in_float32(copy, self._device)):
            raise ValueError(
                f"a {type(model).__name__} is no causal model, so it takes only a preset and the quick effort"
            )
        digests = _digest(load_file(copy)), recipe.calibration and _digest_of_text(recipe.calibration)
        statistics = recipe.statistics and Statistics(recipe.statistics, *digests)
        job = f"job-{_digest_of_text(repr((digests, statistics and (statistics.text, statistics.folder.resolve()))))}"
        for other in self._folder.glob("job-*"):
            if other.name != job:
                shutil.rmtree(other)
        self._job = self._folder / job
        self._job.mkdir(exist_ok=True)
        statistics = statistics or Statistics(self._job / "statistics", *digests)
        if not statistics.has_stage(0):
            fisher.collect(model, self._chunks(model, statistics, turn=0), statistics, self._job)
        return statistics

    def _chunks(self, model: Any, statistics: Statistics, turn: int) -> Tensor:
        if not (path := statistics.folder / f"chunks-{turn}.safetensors").exists():
            save_tensors(path, {"ids": corpus(model, self._tokenizer, self._recipe.calibration, turn)})
        return load_tensors(path)["ids"]

    def _curvature(self, statistics: Statistics, name: str) -> Curvature | None:
        """None for a tensor that no module multiplies by as the file holds it, or that never ran."""
        shape, found = self._unchanged.sources[name].shape, statistics.get(name)
        return found.to(self._device) if found and len(found.rows) <= shape[:-1].numel() else None

    def convert(self, name: str, source: Source, format: Format | PlainType) -> Tensor:
        if isinstance(format, PlainType):
            return nearest(name, source, format)
        statistics = self._statistics
        if (kept := self._job / f"{name}.{format.name}.{self._recipe.effort != 'quick'}").exists():
            return load_tensors(kept)["blocks"]
        if not (curvature := self._curvature(statistics, name)):
            return nearest(name, source, format)
        if self._recipe.effort == "quick" or not can_recode(format):
            return nearest(name, source, format, curvature.columns.diagonal(0, -2, -1).expand(*source.shape[:-2], -1))
        save_tensors(kept, {"blocks": (blocks := _with_feedback(source, format, curvature))})
        return blocks

    def _tuned(self, plan: Plan) -> Mapping[str, Source]:
        student, teacher, copy = (self._folder / f"{name}.gguf" for name in ("student", "teacher", "copy"))
        plan.write(student, "Rounding", self.convert)
        chunks = self._chunks(open_in_float32(copy, self._device), self._statistics, turn=1)
        self._unchanged.write(teacher, "Copying", nearest)
        state = self._job / f"tuning-{_digest_of_text(repr(plan.formats))}"
        tune(model := open_in_float32(student, self._device), open_in_float32(teacher, self._device), chunks, state)
        architecture = as_saved(model)[0]
        tuned = file_contents(architecture, model, sources_of(architecture, model), None)[1]
        return {name: tuned[name] for name in plan.sources}


def _format_of_copy(name: str, source: Source) -> Format | PlainType:
    is_dense_matrix = isinstance(source.format, PlainType) and is_quantizable(name, source.shape)
    fitting = fitting_format("Q8_0", source.shape[-1]) if is_dense_matrix else None
    return fitting if isinstance(fitting, Format) else source.format


def _with_feedback(source: Source, format: Format, curvature: Curvature) -> Tensor:
    read, (*experts, rows, _) = row_reader(source), source.shape
    if curvature.columns.dim() == 2:
        blocks = encode_with_feedback(read, source.shape[:-1].numel(), format, curvature)
    else:
        own = map(Curvature, curvature.columns, curvature.rows.view(-1, rows))
        readers = (lambda numbers, first=expert * rows: read(first + numbers) for expert in range(*experts))
        blocks = torch.cat(
            [encode_with_feedback(each, rows, format, its) for each, its in zip(readers, own, strict=True)]
        )
    return blocks.view(*experts, rows, -1)


def _digest(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(name.encode())
        digest.update(stored(tensor).flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _digest_of_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
