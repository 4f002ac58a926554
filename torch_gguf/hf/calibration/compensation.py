"""Has each layer of a quantized model make up for the errors of all that comes before it.

From the first layer to the last, each is fed the quantized model's hidden states and aims at the original's. Its last
matrix takes the correction, a ridge regression of the remaining error on that matrix's inputs, and is quantized again.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from torch_gguf import ops
from torch_gguf.hf.calibration.fisher import add_square
from torch_gguf.hf.calibration.layer_calls import Call, hidden_output, recording, run_up_to
from torch_gguf.hf.calibration.matmul_hooks import Matrix, layers_of, matrices_of
from torch_gguf.hf.calibration.storage import load_tensors, save_tensors
from torch_gguf.quantization.curvature import Curvature
from torch_gguf.quantization.feedback import encode_with_feedback

# The matrices whose output most models add to the hidden states. A layer's first of these takes the correction.
_LAST_MATRICES = ("ffn_down", "ffn_down_shexp", "attn_output", "ssm_out")
_HELD_OUT = 12  # One chunk in so many only judges the corrections.
_RIDGE_STEP = 2.5  # Each layer tries the last one's ridge, and that times and over this.
_RIDGES = 0.01, 100.0  # the least and the most, as shares of the inputs' variances

# Gives a matrix's values before they were quantized, and its curvature if it has one.
Originals = Callable[[str], tuple[Tensor, Curvature | None]]


class _Step(NamedTuple):
    """One layer of the quantized model, with what it is given and what it aims at for each chunk."""

    layers: list[nn.Module]
    calls: list[Call]
    states: list[Tensor]
    aim: Callable[[int], Tensor]

    def output(self, chunk: int) -> Tensor:
        return self.calls[chunk].run(self.layers, self.states[chunk])

    def error(self, chunk: int) -> tuple[Tensor, Tensor]:
        """Each token's error relative to its hidden state's norm, and that norm. A few tokens have huge ones."""
        out = self.output(chunk).flatten(0, -2)
        aim = self.aim(chunk).to(out).view_as(out)
        norms = aim.norm(dim=1, keepdim=True).clamp_min(1e-20)
        return (aim - out) / norms, norms


class _Regression(NamedTuple):
    """Sums over tokens, of a matrix's input `x` and its layer's error `e`."""

    inputs: Tensor  # x x^T
    products: Tensor  # e x^T
    loss: float  # what the errors cost


@torch.no_grad()
def compensate(
    student: Any, teacher: Any, chunks: Tensor, names: Collection[str], originals: Originals, folder: Path
) -> float:
    """Changes some of the matrices `names` in place, and returns the share of the layers in which that helped.

    It resumes from what an interrupted run left in `folder`.
    """
    folder.mkdir(exist_ok=True)
    layers, states = layers_of(student), list[Tensor]()
    matrices = _last_matrices(student, layers, names)
    if not matrices:
        return 0.0
    calls = []
    for index, ids in enumerate(tqdm(chunks, desc="Recording", unit=" chunks", disable=None)):
        calls.append(_record(teacher, ids, folder / f"outputs-{index}"))
        run_up_to(student, layers[calls[0][0].number], ids, states.append)

    ridge, helped = 1.0, 0
    for place, own in enumerate(tqdm(list(zip(*calls, strict=True)), "Correcting", unit=" layers", disable=None)):
        step = _Step(layers, list(own), states, functools.partial(_recorded, folder, str(place)))
        if (matrix := matrices.pop(own[0].number, None)) and states[0].shape[:-1].numel() == chunks.shape[1]:
            if not (kept := folder / matrix.name).exists():
                save_tensors(kept, _corrected(step, matrix, *originals(matrix.name), ridge))
            found = load_tensors(kept)
            ridge, helped = float(found["ridge"]), helped + ("blocks" in found)
            if "blocks" in found:
                matrix.weight.blocks.copy_(found["blocks"])
        for index in range(len(chunks)):
            states[index] = step.output(index).cpu()
    for path in folder.glob("outputs-*"):
        path.unlink()
    return helped / len(layers)


def _last_matrices(model: Any, layers: list[nn.Module], names: Collection[str]) -> dict[int, Matrix]:
    """The matrix that takes each layer's correction, by the layer's number."""
    numbers = {module: number for number, layer in enumerate(layers) for module in layer.modules()}
    usable = [
        each for each in matrices_of(model) if each.name in names and each.module in numbers and each.rows is None
    ]
    return {
        numbers[matrix.module]: matrix
        for kind in reversed(_LAST_MATRICES)
        for matrix in usable
        if matrix.name.endswith(f".{kind}.weight")
    }


def _record(model: Any, ids: Tensor, path: Path) -> list[Call]:
    """Saves each layer's output for a chunk, and returns the layers' calls."""
    layers, outputs = layers_of(model), dict[str, Tensor]()

    def keep(layer: nn.Module, args: Any, out: Any) -> None:
        outputs[str(len(outputs))] = hidden_output(out).to("cpu", torch.bfloat16, copy=True)

    with contextlib.ExitStack() as hooks, recording(layers) as (calls, _):
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(keep))
        model.base_model(ids[None].to(model.device), use_cache=False)
    save_tensors(path, outputs)
    return calls


def _recorded(folder: Path, key: str, chunk: int) -> Tensor:
    return load_tensors(folder / f"outputs-{chunk}", key)[key]


def _corrected(
    step: _Step, matrix: Matrix, original: Tensor, curvature: Curvature | None, ridge: float
) -> dict[str, Tensor]:
    """The best "ridge", and the matrix's new "blocks" if they lower the layer's error on the held-out chunks."""
    blocks, format = matrix.weight.blocks, matrix.weight.format
    if curvature is None or len(original) != step.states[0].shape[-1]:
        return {"ridge": torch.tensor(ridge)}
    curvature, original = curvature.to(blocks.device), original.to(blocks.device)
    metric = curvature.rows if curvature.rows.dim() == 2 else curvature.rows.diag()
    held_out = range(math.ceil(len(step.states) / _HELD_OUT))
    # The correction is to the original values, so the matrix's present rounding error is taken out of the sums.
    rounding = ops.dequantize(blocks, format.name, torch.float32) - original
    judged = _sums(step, matrix, held_out, rounding, metric)
    fitted = _sums(step, matrix, range(len(held_out), len(step.states)), rounding, None)
    if not (typical := fitted.inputs.diagonal().median()) > 0:
        return {"ridge": torch.tensor(ridge)}
    shift, ridge = _best_shift(fitted, judged, metric, ridge)

    weight = curvature.columns.diagonal().median() / typical  # These tokens count as much as the measured ones.
    curvature = curvature._replace(columns=fitted.inputs.mul_(weight).add_(curvature.columns))
    before = blocks.clone()
    after = encode_with_feedback((original + shift).__getitem__, len(shift), format, curvature, refits=True)
    blocks.copy_(after)
    helps = sum(_loss(step.error(chunk)[0], metric) for chunk in held_out) < judged.loss
    blocks.copy_(before)
    return {"ridge": torch.tensor(ridge)} | ({"blocks": after} if helps else {})


def _sums(step: _Step, matrix: Matrix, chunks: range, rounding: Tensor, metric: Tensor | None) -> _Regression:
    inputs, products = rounding.new_zeros(2 * rounding.shape[1:]), torch.zeros_like(rounding)
    seen, loss = list[Tensor](), 0.0
    with matrix.module.register_forward_pre_hook(lambda module, args: seen.append(args[0].flatten(0, -2))):
        for chunk in chunks:
            seen.clear()
            error, norms = step.error(chunk)
            if len(seen) == 1 and len(seen[0]) == len(error):
                add_square(inputs, x := seen[0] / norms)
                products.addmm_(error.T, x)
            loss += 0 if metric is None else _loss(error, metric)
    inputs = inputs.tril_().add_(inputs.tril(-1).T)
    return _Regression(inputs, products.addmm_(rounding, inputs), loss)


def _loss(error: Tensor, metric: Tensor) -> float:
    return float((error @ metric).mul_(error).sum())


def _best_shift(fitted: _Regression, judged: _Regression, metric: Tensor, ridge: float) -> tuple[Tensor, float]:
    """The change of the matrix that gains most on the `judged` tokens, which may be none, and its ridge."""
    variances = (fitted.inputs.diagonal() + fitted.inputs.diagonal().median()) / 2
    most, best = 0.0, (torch.zeros_like(fitted.products), ridge)
    for each in (ridge / _RIDGE_STEP, ridge, ridge * _RIDGE_STEP):
        factor, failed = torch.linalg.cholesky_ex(fitted.inputs + (each * variances).diag())
        shift = torch.cholesky_solve(fitted.products.T, factor).T
        gain = float((metric @ shift).mul_(2 * judged.products - shift @ judged.inputs).sum())
        if not failed and _RIDGES[0] <= each <= _RIDGES[1] and gain > most:
            most, best = gain, (shift, each)
    return best
