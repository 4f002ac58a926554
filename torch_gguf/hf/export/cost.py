"""Estimates the time, memory and disk that a calibration takes, from the shapes of a model's tensors."""

import functools
import math
import shutil
import sys
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torch_gguf.file.header import stored_bytes
from torch_gguf.hf.architectures.settings import Settings
from torch_gguf.hf.architectures.table import generalize
from torch_gguf.hf.calibration.corpus import CONTEXT, token_count
from torch_gguf.hf.calibration.curvature_sums import has_row_correlations
from torch_gguf.hf.export.writing import Plan
from torch_gguf.quantization.admm import STEPS
from torch_gguf.quantization.presets import matrices_among

_COARSE_BITS = 4  # for each weight. With more, tuning gains nothing over the layers' corrections.
_LONG_SECONDS = 60
# Work is counted in the float32 multiply-adds that would take as long. The figures fit SmolLM2 and distilgpt2 on AVX2.
_MEASURING, _CORRECTING, _TUNING = 5.3, 11, 8.5  # for one weight and one token
_SUMMING = 0.6  # for one entry of a curvature and one token
_FACTORING = 4.0  # times the cube of a curvature's width
_ENCODING, _MOVING = 900, 0.7  # for one weight in one step of ADMM, and for each multiply-add in eight bits
_PROGRAM_BYTES = 0.75e9  # torch, transformers and the allocator's slack
_SAMPLING_BYTES = 0.4e9


class Cost(NamedTuple):
    work: float
    memory: float  # bytes at the peak, beside the mapped files
    disk: float  # bytes at the peak, with the result

    def seconds(self) -> float:
        return self.work / _work_per_second(torch.get_num_threads())

    def __str__(self) -> str:
        minutes, cores = max(1, round(self.seconds() / 60)), torch.get_num_threads()
        duration = f"{minutes} min" if minutes < 100 else f"{minutes / 60:.0f} hours"
        place = f"{cores} CPU core{'s' * (cores > 1)}{' (less on this GPU)' * torch.cuda.is_available()}"
        memory, disk = (f"{max(0.1, each / 1e9):.1f} GB" for each in (self.memory, self.disk))
        return f"about {duration} on {place}, {memory} of memory and {disk} of disk"


def is_coarse(plan: Plan) -> bool:
    """Whether the layers' matrices get so few bits that tuning their scales pays."""
    shapes = {name: plan.sources[name].shape for name in plan.changed() if name.startswith("blk.")}
    bits = 8 * sum(stored_bytes(plan.formats[name], tuple(shape)) for name, shape in shapes.items())
    return bits < _COARSE_BITS * sum(shape.numel() for shape in shapes.values())


def estimate(plan: Plan, config: Any, effort: str | None, size: int | None = None, is_measured: bool = False) -> Cost:
    """Estimates the cost of writing `plan`, or a file of `size` bytes. With `is_measured`, statistics exist."""
    shapes = {name: plan.sources[name].shape for name in matrices_among(plan.shapes())}
    weights, result = sum(shape.numel() for shape in shapes.values()), size or plan.size()
    widths = {name: _curvature_widths(name, shape) for name, shape in shapes.items()}
    entries, unrounded = Counter[int | None](), Counter[int | None]()  # of each layer's curvatures, and its weights
    for name, own in widths.items():
        entries[layer := generalize(name)[1]] += sum(width**2 for width in own)
        unrounded[layer] += shapes[name].numel() * (layer is not None and len(shapes[name]) == 2)
    tokens, fresh = token_count(config, 0), token_count(config, 1)
    active, widest = _active_weights(plan, shapes), max((max(own) for own in widths.values()), default=0)
    states, logits = tokens * config.hidden_size, CONTEXT * config.vocab_size
    recorded = 2 * states * config.num_hidden_layers  # bytes, of all layers' hidden states

    factoring = _FACTORING * sum(width**3 for own in widths.values() for width in own)
    coupled = {name: own[: 1 if len(shapes[name]) > 2 else 2] for name, own in widths.items()}
    depths = {name: own[0] if len(own) == 1 else sum(own) + min(own) for name, own in coupled.items()}
    step = sum(shape.numel() * (_ENCODING + _MOVING * depths[name]) for name, shape in shapes.items())
    feedback = sum(shape.numel() * (4 * _ENCODING + shape[-1]) for shape in shapes.values())
    work = factoring + feedback + STEPS["high"] * step
    whole = max((math.prod(own) for own in coupled.values() if len(own) > 1), default=0)  # weights rounded at once
    memory = max(16.0 * widest**2, 9 * widest**2 + 36 * whole)
    disk = 1.07 * weights  # It holds a Q8_0 copy throughout,
    passing = 2.0 * result  # and this much at one time or another.
    if not is_measured:
        work += tokens * (_MEASURING * active + _SUMMING * sum(width**2 for own in coupled.values() for width in own))
        memory = max(memory, _SAMPLING_BYTES, 8 * max(entries.values(), default=0) + 8 * states + 12 * logits)
        disk, passing = disk + 2 * entries.total(), max(passing, recorded)
    if effort == "max":
        growth = 1 + fresh / tokens
        is_tuned = 8 * size < _COARSE_BITS * weights if size else is_coarse(plan)
        work += factoring + feedback + STEPS["max"] * step + 4 * _FACTORING * config.num_hidden_layers * widest**3
        tuning = (weights / 8 + 20 * logits) * is_tuned  # bytes
        work += (_CORRECTING * (tokens + fresh) + _TUNING * is_tuned * fresh) * active
        correcting = 28 * widest**2 + 6 * max(unrounded.values(), default=0)
        memory = max(memory, 4 * growth * states + max(_SAMPLING_BYTES, correcting, tuning))
        memory += result if is_tuned else result / 4
        passing = sum(stored_bytes(each.format, tuple(each.shape)) for each in plan.sources.values())
        passing += 2.3 * result + max(result, growth * recorded)
    return Cost(work, _PROGRAM_BYTES + memory, disk + passing)


def announce(cost: Cost, output: Path) -> None:
    """Prints the cost of a long run on standard error, and warns if the disk seems too small for it."""
    if cost.work < 2e11 or cost.seconds() < _LONG_SECONDS:  # The first is too little work to time the processor for.
        return
    print(f"Calibrating takes {cost}. If it is stopped, the same command resumes.", file=sys.stderr, flush=True)
    if (free := shutil.disk_usage(output.parent).free) < cost.disk:
        warnings.warn(f"only {free / 1e9:.1f} GB are free beside {output}, which may be too little", stacklevel=2)


def _curvature_widths(name: str, shape: torch.Size) -> list[int]:
    """The width of each square matrix that is measured for a tensor."""
    if len(shape) > 2:
        return [shape[-1]] * (shape[0] if "down" in name else 1)
    return [shape[1], *[shape[0]] * has_row_correlations(name, shape[0])]


def _active_weights(plan: Plan, shapes: dict[str, torch.Size]) -> float:
    """The weights that one token is multiplied by."""
    keys = Settings(plan.metadata, f"{plan.metadata['general.architecture']}.")
    routed = [shape.numel() / shape[0] for name, shape in shapes.items() if "_exps." in name]
    tables = [
        name for name in shapes if "token_embd" in name and (name != "token_embd.weight" or "output.weight" in shapes)
    ]
    dense = [shape.numel() for name, shape in shapes.items() if "_exps." not in name and name not in tables]
    return sum(dense) + (
        sum(routed) * max(keys.per_layer("expert_used_count", keys.get("block_count", int), 1)) if routed else 0
    )


@functools.cache
def _work_per_second(threads: int) -> float:
    """Times a matmul, with as many threads as torch has now."""
    x, least = torch.ones(512 * min(threads, 8), 1024, dtype=torch.float32, device="cpu"), math.inf
    for _ in range(5):
        start = time.perf_counter()
        torch.mm(x, x[:512].T)
        least = min(least, time.perf_counter() - start)
    return x.numel() * 512 / least
