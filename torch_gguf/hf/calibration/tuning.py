"""Distills the original into a quantized model, through what a file stores as floats: scales, norms and biases.

The codes stay as they are, as in mlx-lm's DWQ, and a row's scales change together. Tens of thousands of tokens cannot
tell a finer gradient from noise: in short trials on SmolLM2-135M's Q2_0, learning each block's scale or the codes lost,
and even an unquantized update of rank 32 gained under 1%.
"""

import functools
import math
import statistics
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from tqdm.auto import tqdm

from torch_gguf import ops
from torch_gguf.formats import Format
from torch_gguf.hf.calibration.divergence import divergences
from torch_gguf.hf.calibration.matmul_hooks import Matrix, hooked_matmuls, layers_of, matrices_of
from torch_gguf.hf.calibration.storage import load_tensors, save_tensors

# Each step changes a value by about this share of itself at 4.5 bits for each weight, and twice that with a bit less.
_RATE = 1e-3
_WARM_UP = 4  # steps, in which Adam does not yet know a gradient's noise
_BETAS = 0.8, 0.99
_HELD_OUT = 16  # One chunk in so many only judges the result.
_STEPS_PER_SAVE = 8


class _Scales:
    """A factor on each row of a packed weight, which the float16 fields of its blocks take in."""

    def __init__(self, matrix: Matrix) -> None:
        self.blocks, self.format = matrix.weight.blocks, matrix.weight.format
        blocks = self.blocks.unflatten(-1, (-1, self.format.block_bytes))
        self.fields = [blocks[..., self.format.fields[name]] for name in _half_fields(self.format)]
        self.start = [field.contiguous().view(torch.float16).clone() for field in self.fields]
        self.change = torch.zeros(self.blocks.shape[:-1], device=blocks.device)  # the factor's logarithm
        self.change.grad = torch.zeros_like(self.change)

    def add_gradient(self, x: Tensor, grad: Tensor, experts: Tensor | None) -> None:
        assert self.change.grad is not None
        for expert in [...] if experts is None else experts.unique().tolist():
            tokens = ... if experts is None else experts == expert
            products = ops.call_linear(x[tokens], self.blocks[expert], None, self.format.name, True)
            self.change.grad[expert] += products.mul_(grad[tokens]).sum(0)

    def write(self) -> None:
        limit = torch.finfo(torch.float16).max
        for field, start in zip(self.fields, self.start, strict=True):
            field.copy_((start * self.change.exp()[..., None, None]).clamp(-limit, limit).half().view(torch.uint8))


class _Vector:
    """A factor on each value of a norm's weight, or of a bias."""

    def __init__(self, parameter: nn.Parameter) -> None:
        self.parameter, self.start = parameter.requires_grad_(), parameter.detach().clone()
        self.change = torch.zeros_like(self.start)
        self.change.grad = torch.zeros_like(self.change)
        parameter.register_post_accumulate_grad_hook(self._take_gradient)

    def _take_gradient(self, parameter: Tensor) -> None:
        self.change.grad += parameter.grad * parameter.detach()  # type: ignore[operator]
        parameter.grad = None

    def write(self) -> None:
        self.parameter.detach().copy_(self.start * self.change.exp())


def tune(student: Any, teacher: Any, chunks: Tensor, state: Path) -> None:
    """Changes `student` in place, unless that does not help on chunks that it never saw. It resumes from `state`."""
    # A short text holds few of the vocabulary's tokens, so the embedding and the head would only fit those.
    tables = ("token_embd.weight", "output.weight")
    matrices = [
        matrix
        for matrix in matrices_of(student)
        if _half_fields(matrix.weight.format)
        and matrix.name not in tables
        and not isinstance(matrix.module, nn.Embedding)
    ]
    if not matrices:
        return
    scales = {matrix.name: _Scales(matrix) for matrix in matrices}
    vectors = [_Vector(each) for name, each in student.named_parameters() if _is_norm_or_bias(name, each)]
    knobs: list[_Scales | _Vector] = [*scales.values(), *vectors]
    coarseness = [2 ** (4.5 - each.format.bits_per_weight) for each in scales.values()]
    rates = [_RATE * each for each in coarseness] + [_RATE * statistics.fmean(coarseness)] * len(vectors)
    optimizer = torch.optim.Adam([{"params": [knob.change]} for knob in knobs], betas=_BETAS, eps=1e-12)
    for layer in layers_of(student):  # so that one layer's activations are in memory at a time
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)  # type: ignore[method-assign]

    held_out, chunks = chunks.tensor_split([math.ceil(len(chunks) / _HELD_OUT)])
    before = _mean_divergence(student, teacher, held_out)
    done = _restore(optimizer, state)
    with hooked_matmuls(matrices, lambda matrix, *product: scales[matrix.name].add_gradient(*product)):
        for step in tqdm(range(done, len(chunks)), "Tuning", len(chunks), unit=" chunks", initial=done, disable=None):
            for knob, rate, group in zip(knobs, rates, optimizer.param_groups, strict=True):
                knob.write()
                group["lr"] = rate * min(1, (step + 1) / _WARM_UP) * (1 - step / len(chunks))
            _backpropagate(student, teacher, chunks[step])
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            if (step + 1) % _STEPS_PER_SAVE == 0:
                _save(optimizer, step + 1, state)
    for knob in knobs:
        knob.write()
    if not _mean_divergence(student, teacher, held_out) < before:
        for knob in knobs:
            knob.change.zero_()
            knob.write()


def _half_fields(format: Format) -> list[str]:
    """The float16 fields in which a block's values are linear. IQ1_M and the 4-bit floats have none."""
    return [name for name, at in format.fields.items() if name in ("d", "dmin", "m") and at.stop - at.start == 2]


def _is_norm_or_bias(name: str, parameter: Tensor) -> bool:
    return parameter.dim() == 1 and parameter.dtype == torch.float32 and name.endswith((".weight", ".bias"))


def _logits(model: Any, ids: Tensor) -> Tensor:
    return model(ids[None].to(model.device), use_cache=False).logits[0]


@torch.enable_grad()
def _backpropagate(student: Any, teacher: Any, ids: Tensor) -> None:
    with torch.no_grad():
        aim = _logits(teacher, ids).softmax(-1)
    logits = _logits(student, ids)
    logits.backward(logits.detach().softmax(-1).sub_(aim.to(logits.device)).div_(len(ids)))  # the gradient of the KL


@torch.no_grad()
def _mean_divergence(student: Any, teacher: Any, chunks: Tensor) -> float:
    return sum(float(divergences(_logits(teacher, ids), _logits(student, ids)).mean()) for ids in chunks) / len(chunks)


def _save(optimizer: torch.optim.Adam, done: int, path: Path) -> None:
    tensors = {"done": torch.tensor(done)}
    for index, group in enumerate(optimizer.param_groups):
        (change,) = group["params"]
        tensors |= {f"{index}/{name}": each for name, each in {"change": change, **optimizer.state[change]}.items()}
    save_tensors(path, tensors)


def _restore(optimizer: torch.optim.Adam, path: Path) -> int:
    """Loads an interrupted run's state into the optimizer, and returns the number of steps that are done."""
    tensors = load_tensors(path) if path.exists() else {}
    done = int(tensors.pop("done", 0))
    for key, saved in tensors.items():
        index, name = key.split("/")
        (change,) = optimizer.param_groups[int(index)]["params"]
        if name == "change":
            change.copy_(saved)
        else:
            optimizer.state[change][name] = saved.clone() if name == "step" else saved.to(change.device, copy=True)
    return done
