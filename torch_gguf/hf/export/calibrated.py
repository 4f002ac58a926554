"""Runs the efforts that use gradients, from a model to its file. An interrupted run keeps its finished steps."""

import contextlib
import functools
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from torch_gguf.backends import heap
from torch_gguf.file.header import align, alignment_of, stored_bytes
from torch_gguf.formats import Format, PlainType
from torch_gguf.hf.architectures.aliases import as_saved
from torch_gguf.hf.calibration import fisher
from torch_gguf.hf.calibration.compensation import compensate
from torch_gguf.hf.calibration.corpus import kept_corpus
from torch_gguf.hf.calibration.perplexity import is_causal
from torch_gguf.hf.calibration.statistics import Statistics, is_finished
from torch_gguf.hf.calibration.storage import load_tensors, save_tensors
from torch_gguf.hf.calibration.subject import digest_of, subject_of
from torch_gguf.hf.calibration.tuning import tune
from torch_gguf.hf.export.cost import is_coarse
from torch_gguf.hf.export.metadata import file_contents
from torch_gguf.hf.export.recipe import Recipe
from torch_gguf.hf.export.tensors import Source, sources_of
from torch_gguf.hf.export.writing import Plan, all_rows, nearest, row_reader
from torch_gguf.hf.loading.pipeline import open_in_float32
from torch_gguf.hf.tokenizer import read_tokenizer
from torch_gguf.quantization.admm import STEPS, encode_with_admm
from torch_gguf.quantization.budget import Option, allocate, candidates, estimate_losses, input_losses
from torch_gguf.quantization.codes import can_recode
from torch_gguf.quantization.curvature import Curvature
from torch_gguf.quantization.presets import fitting_format, is_quantizable

_NOTABLE_KL = 0.002  # A smaller gain is no reason to depart from a preset.


def check_calibration(model: Any, plan: Plan, undecided: list[str], recipe: Recipe) -> None:
    """Raises if the model cannot be measured as the recipe asks, or cannot meet its size."""
    if recipe.calibration is not None and "tokenizer.ggml.tokens" not in plan.metadata:
        raise ValueError("calibrating on a text needs the model's tokenizer")
    if recipe.uses_gradients and (plan.changed() or undecided or recipe.statistics) and not is_causal(model):
        raise ValueError(f"a {type(model).__name__} is no causal model, so it takes only a preset and the quick effort")
    if recipe.size:
        formats = {name: [plan.formats[name], *candidates(plan.sources[name].shape[-1])] for name in undecided}
        smallest = sum(min(_bytes_of(plan, name, each) for each in own) for name, own in formats.items())
        if (least := _fixed_bytes(plan, undecided) + smallest) > recipe.size:
            raise ValueError(
                f"the smallest file of this model takes {least:,} bytes, which is more than {recipe.size:,}"
            )


class Calibration:
    """Measures a model once it is first asked about a tensor. A context manager, which deletes its work at the end.

    What it runs is a Q8_0 copy. That lies in a memory map, has the file's layout whatever class the model had, and is
    several times as fast as float32 on a CPU.

    Each model and text has a job folder under `.NAME.work`, beside the output. It is kept after an interrupt, so that
    the run can resume, and no run touches another's.
    """

    def __init__(self, unchanged: Plan, recipe: Recipe, output: Path, scratch: Path) -> None:
        self._unchanged, self._recipe, self._scratch = unchanged, recipe, scratch
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._jobs = output.with_name(f".{output.name}.work")
        self._job: Path | None = None
        self._is_resumed = self._is_kept = False

    def __enter__(self) -> "Calibration":
        heap.keep_activations()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        has_results = self._is_resumed or "_statistics" in vars(self)
        is_worthless = isinstance(error, ValueError) and not has_results  # The model itself cannot be measured.
        if self._job and (is_worthless or (error is None and not self._is_kept)):
            shutil.rmtree(self._job, ignore_errors=True)
        with contextlib.suppress(OSError):  # if it holds a job
            self._jobs.rmdir()

    def keep(self) -> Path | None:
        """Leaves the measurements for a later run, and returns their folder if any were taken."""
        self._is_kept = self._recipe.statistics is None or self._is_resumed
        return self._job and (self._recipe.statistics or self._jobs)

    def choose(self, plan: Plan, free: list[str]) -> dict[str, Format | PlainType]:
        """Chooses the formats of the `free` tensors that give the least KL within the recipe's size."""
        assert self._recipe.size
        options = {}
        for name in tqdm(free, desc="Choosing", unit=" tensors", disable=None):
            source, formats = plan.sources[name], candidates(plan.sources[name].shape[-1])
            # What was not measured is among the first to get the bits of Q8_0, and the last to get more.
            guesses = [4.0**-each.bits_per_weight for each in formats]
            losses = self._losses(plan, name, formats) or guesses
            choices = zip([0.0, *losses], [source.format, *formats], strict=True)
            options[name] = [Option(_bytes_of(plan, name, format), loss, format) for loss, format in choices]
        return allocate(options, self._recipe.size - _fixed_bytes(plan, free))

    def with_best_head(self, plan: Plan) -> Plan:
        """Gives the head a format with blocks of 32, and no more bytes, if the preset's would coarsen its input."""
        name, formats = plan.head(), dict(plan.formats)
        if name not in plan.changed() or not isinstance(own := formats[name], Format) or own.block_size != 256:
            return plan
        fitting = (each for each in candidates(32) if _bytes_of(plan, name, each) <= _bytes_of(plan, name, own))
        if (others := list(fitting)) and can_recode(own) and (losses := self._losses(plan, name, [own, *others])):
            least, best = min(zip(losses[1:], others, strict=True), key=lambda pair: pair[0])
            formats[name] = best if least < min(losses[0] / 2, losses[0] - _NOTABLE_KL) else own
        return plan._replace(formats=formats)

    def _losses(self, plan: Plan, name: str, formats: list[Format]) -> list[float] | None:
        """Estimates the KL that a tensor would add in each format. None if it was not measured."""
        if not (curvature := self.curvature(name)):
            return None
        read = row_reader(plan.sources[name])
        losses = estimate_losses(read, formats, curvature, self._recipe.effort != "quick")
        if name != plan.head():
            return losses
        return [sum(pair) for pair in zip(losses, input_losses(read, formats, curvature), strict=True)]

    def prepare(self, plan: Plan) -> Plan:
        """Does all that comes before the writing. At the highest effort, the new plan's tensors are finished."""
        if plan.changed() or self._recipe.statistics:
            _ = self._statistics
        return plan._replace(sources=self._refined(plan)) if plan.changed() and self._recipe.effort == "max" else plan

    @functools.cached_property
    def _statistics(self) -> Statistics:
        recipe, sources, copy = self._recipe, self._unchanged.sources, self._scratch / "copy.gguf"
        formats = {name: _format_of_copy(name, source) for name, source in sources.items()}
        self._unchanged._replace(formats=formats).write(copy, "Copying", nearest)
        subject = subject_of(copy, recipe.calibration)
        statistics = recipe.statistics and Statistics(recipe.statistics, *subject)
        job = f"job-{digest_of(repr((subject, statistics and (statistics.text, statistics.folder.resolve()))))}"
        self._job = self._jobs / job
        self._is_resumed = self._job.exists()
        self._job.mkdir(parents=True, exist_ok=True)
        statistics = statistics or Statistics(self._job / "statistics", *subject)
        if not is_finished(statistics.folder):
            model = open_in_float32(copy, self._device)
            fisher.collect(model, self._chunks(model, statistics, turn=0), statistics, self._job)
        return statistics

    def _in_job(self, name: str) -> Path:
        assert self._job is not None
        return self._job / name

    def _chunks(self, model: Any, statistics: Statistics, turn: int) -> Tensor:
        keys = self._unchanged.metadata
        tokenizer = read_tokenizer(keys) if "tokenizer.ggml.tokens" in keys else None
        return kept_corpus(statistics, model, tokenizer, self._recipe.calibration, turn)

    def curvature(self, name: str) -> Curvature | None:
        """A tensor's measured curvature. None if no module multiplies by it as the file holds it, or it never ran."""
        shape, found = self._unchanged.sources[name].shape, self._statistics.get(name)
        return found.to(self._device) if found and len(found.rows) <= shape[:-1].numel() else None

    def convert(self, name: str, source: Source, format: Format | PlainType) -> Tensor:
        if isinstance(format, PlainType):
            return nearest(name, source, format)
        if not (curvature := self.curvature(name)):
            return nearest(name, source, format)
        if self._recipe.effort == "quick" or not can_recode(format):
            return nearest(name, source, format, curvature.columns.diagonal(0, -2, -1).expand(*source.shape[:-2], -1))
        # The job knows the model only by its Q8_0 copy, in which two small updates look alike.
        if (kept := self._in_job(f"{name}.{format.name}.{_digest_of_rows(source)}")).exists():
            return load_tensors(kept)["blocks"]
        save_tensors(kept, {"blocks": (blocks := _with_admm(source, format, curvature))})
        return blocks

    def _refined(self, plan: Plan) -> Mapping[str, Source]:
        """Runs the highest effort: rounds the tensors, corrects them layer by layer, and tunes them if that pays."""
        paths = [self._scratch / f"{name}.gguf" for name in ("student", "teacher")]
        plan.write(paths[0], "Rounding", self.convert)
        copy = open_in_float32(self._scratch / "copy.gguf", self._device)
        measured, fresh = (self._chunks(copy, self._statistics, turn) for turn in (0, 1))
        del copy
        self._unchanged.write(paths[1], "Copying", nearest)
        model, teacher = (open_in_float32(path, self._device) for path in paths)

        def original(name: str) -> tuple[Tensor, Curvature | None]:
            return all_rows(plan.sources[name]), self.curvature(name)

        names = {name for name in plan.changed() if can_recode(plan.formats[name])}
        key = digest_of(repr(plan.formats))
        helped = compensate(
            model, teacher, torch.cat([fresh, measured]), names, original, self._in_job(f"layers-{key}")
        )
        if is_coarse(plan) or helped < 0.5:
            tune(model, teacher, fresh, self._in_job(f"scales-{key}"))
        architecture = as_saved(model)[0]
        tuned = file_contents(architecture, model, sources_of(architecture, model), None)[1]
        return {name: tuned[name] for name in plan.sources}


def _bytes_of(plan: Plan, name: str, format: Format | PlainType) -> int:
    return align(stored_bytes(format, tuple(plan.sources[name].shape)), alignment_of(plan.metadata))


def _fixed_bytes(plan: Plan, free: list[str]) -> int:
    """The size of the file without the `free` tensors."""
    typed = plan._replace(metadata=plan.metadata | {"general.file_type": 0, "general.quantization_version": 0})
    return typed.size() - sum(_bytes_of(plan, name, plan.formats[name]) for name in free)


def _digest_of_rows(source: Source) -> str:
    count = source.shape[:-1].numel()
    return digest_of(row_reader(source)(torch.arange(0, count, max(1, count // 64))).numpy().tobytes().hex())


def _format_of_copy(name: str, source: Source) -> Format | PlainType:
    is_dense_matrix = isinstance(source.format, PlainType) and is_quantizable(name, source.shape)
    fitting = fitting_format("Q8_0", source.shape[-1]) if is_dense_matrix else None
    return fitting if isinstance(fitting, Format) else source.format


def _with_admm(source: Source, format: Format, curvature: Curvature) -> Tensor:
    read, (*experts, rows, _) = row_reader(source), source.shape
    encode = functools.partial(encode_with_admm, format=format, steps=STEPS["high"])
    if curvature.columns.dim() == 2:
        blocks = encode(read, source.shape[:-1].numel(), curvature=curvature)
    else:
        own = map(Curvature, curvature.columns, curvature.rows.view(-1, rows))
        readers = (lambda numbers, first=expert * rows: read(first + numbers) for expert in range(*experts))
        blocks = torch.cat([encode(each, rows, curvature=its) for each, its in zip(readers, own, strict=True)])
    return blocks.view(*experts, rows, -1)
