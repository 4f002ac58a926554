"""Has each matrix of a quantized model make up for the errors of all that comes before it.

In the order in which they run, the matrices are fed the quantized model's inputs and aim at the original's outputs, as
in GPTAQ and Qronos. Each is moved by a ridge regression of its error on its inputs, and is quantized again.
"""

import contextlib
import functools
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from torch_gguf.hf.calibration.layer_calls import Call, hidden_output, recording, run_up_to
from torch_gguf.hf.calibration.layer_pair import Layer, LayerPair, by_token
from torch_gguf.hf.calibration.matmul_hooks import Matrix, all_matrices_of, layers_of, matrices_of
from torch_gguf.hf.calibration.regression import best_fit
from torch_gguf.hf.calibration.storage import load_tensors, save_tensors
from torch_gguf.quantization.admm import STEPS, encode_with_admm
from torch_gguf.quantization.curvature import Curvature

# Writers: the matrices whose output most models add to the hidden states. They can take errors out of those.
_WRITERS = ("ffn_down", "ffn_down_shexp", "attn_output", "ssm_out")

# Gives a matrix's values before they were quantized, and a copy of its curvature if it has one.
Originals = Callable[[str], tuple[Tensor, Curvature | None]]


class _Judge(NamedTuple):
    last: Matrix  # of the layer's writers
    metric: Tensor  # An error `e` in the layer's output costs `e @ metric @ e`.


@torch.no_grad()
def compensate(
    student: Any, teacher: Any, chunks: Tensor, names: Collection[str], originals: Originals, folder: Path
) -> float:
    """Changes some of the matrices `names` in place, and returns the share of layers whose last writer changed.

    It resumes from what an interrupted run left in `folder`.
    """
    folder.mkdir(exist_ok=True)
    layers, teachers, states = layers_of(student), layers_of(teacher), list[Tensor]()
    matrices = [each for each in matrices_of(student) if each.name in names and each.attribute == "weight"]
    if not any(map(_is_writer, matrices)):
        return 0.0
    calls = []
    for index, ids in enumerate(tqdm(chunks, desc="Recording", unit=" chunks", disable=None)):
        calls.append(_record(teacher, ids, folder / f"states-{index}"))
        run_up_to(student, layers[calls[0][0].number], ids, states.append)

    twins = {each.name: each.module for each in all_matrices_of(teacher)}
    ridges, helped = dict[str, int](), 0  # Each kind of matrix starts from the last layer's ridge.
    for place, own in enumerate(tqdm(list(zip(*calls, strict=True)), "Correcting", unit=" layers", disable=None)):
        before, after = (functools.partial(_recorded, folder, str(each)) for each in (place, place + 1))
        pair = LayerPair(Layer(layers, list(own), states.__getitem__), Layer(teachers, list(own), before), after, twins)
        groups = _groups(pair, matrices, chunks.shape[1])
        helped += _correct_layer(pair, groups, originals, ridges, folder)
        corrected = {matrix.name for group in groups for matrix in group}  # Some models run a layer twice.
        matrices = [matrix for matrix in matrices if matrix.name not in corrected]
        for index in range(len(chunks)):
            states[index] = pair.student.output(index).cpu()
    for path in folder.glob("states-*"):
        path.unlink()
    return helped / len(layers)


def _record(model: Any, ids: Tensor, path: Path) -> list[Call]:
    """Saves a chunk's hidden states before the first layer and after each, and returns the layers' calls."""
    layers, outputs = layers_of(model), list[Tensor]()

    def keep(layer: nn.Module, args: Any, out: Any) -> None:
        outputs.append(hidden_output(out).to("cpu", torch.bfloat16, copy=True))

    with contextlib.ExitStack() as hooks, recording(layers) as (calls, inputs):
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(keep))
        model.base_model(ids[None].to(model.device), use_cache=False)
    save_tensors(path, {str(place): state for place, state in enumerate([inputs[0], *outputs])})
    return calls


def _recorded(folder: Path, key: str, chunk: int) -> Tensor:
    return load_tensors(folder / f"states-{chunk}", key)[key].float()


def _groups(pair: LayerPair, matrices: list[Matrix], tokens: int) -> list[list[Matrix]]:
    """The matrices that the layer applies once to each token, in that order. Those with one input form a group."""
    uses = list[tuple[Matrix, Tensor]]()
    with contextlib.ExitStack() as hooks:
        for matrix in matrices:
            hooks.enter_context(matrix.module.register_forward_pre_hook(lambda _, x, m=matrix: uses.append((m, x[0]))))
        out = by_token(pair.student.output(0))
    names, groups = [matrix.name for matrix, _ in uses], dict[Any, list[Matrix]]()
    for matrix, x in uses:
        is_plain = x.is_floating_point() and names.count(matrix.name) == 1 and len(out) == len(by_token(x)) == tokens
        fits = not _is_writer(matrix) or (matrix.rows is None and len(matrix.weight.blocks) == out.shape[1])
        if is_plain and fits:
            groups.setdefault(matrix.name if _is_writer(matrix) else id(x), []).append(matrix)
    return [group for group in groups.values() if any(matrix.name in pair.twins for matrix in group)]


def _correct_layer(
    pair: LayerPair, groups: list[list[Matrix]], originals: Originals, ridges: dict[str, int], folder: Path
) -> bool:
    """Corrects each group in turn, and returns whether the last writer changed. `ridges` follows the search."""
    last = next((group[0] for group in reversed(groups) if _is_writer(group[0])), None)
    if last is None or (curvature := originals(last.name)[1]) is None:
        return False
    judge, changed = _Judge(last, _metric(curvature).to(last.weight.blocks.device)), set[str]()
    del curvature
    for group in groups:
        if not (kept := folder / group[0].name).exists():
            save_tensors(kept, _corrected(pair, group, judge, originals, ridges.get(_kind(group[0]), 0)))
        found = load_tensors(kept)
        ridges[_kind(group[0])] = int(found["ridge"])
        _set_blocks(group, found)
        changed.update(found)
    return last.name in changed


def _corrected(
    pair: LayerPair, group: list[Matrix], judge: _Judge, originals: Originals, ridge: int
) -> dict[str, Tensor]:
    """The best "ridge", and each matrix's new blocks if they lower the layer's error on the held-out chunks."""
    device, is_writer = judge.metric.device, _is_writer(group[0])
    found = [originals(matrix.name) for matrix in group]
    measured = [(values.to(device), curvature.to(device)) for values, curvature in found if curvature is not None]
    if len(measured) < len(group):
        return {"ridge": torch.tensor(ridge)}

    (first, its_curvature), is_last = measured[0], group[0] is judge.last
    sums = pair.sums_for_output if is_last else pair.sums_for_states if is_writer else pair.sums_for_input
    fitted, judged = (sums(group, first, chunks) for chunks in pair.split())
    fit, ridge = best_fit(fitted, judged, _metric(its_curvature) if is_writer else _input_metric(measured), ridge)
    if fit is None or not (typical := fitted.inputs.diagonal().median()) > 0:
        return {"ridge": torch.tensor(ridge)}

    blocks = {}
    for matrix, (values, curvature) in zip(group, measured, strict=True):
        weight = 2 * curvature.columns.diagonal().median() / typical  # These tokens are more than the measured ones.
        curvature.columns.add_(fitted.inputs, alpha=float(weight))
        aim = values + (fit if is_writer else values @ fit)
        encoded = encode_with_admm(aim.__getitem__, len(aim), matrix.weight.format, curvature, STEPS["max"])
        blocks[matrix.name] = encoded if matrix.rows is None else encoded[matrix.rows.argsort()]
    return {"ridge": torch.tensor(ridge)} | (blocks if _helps(pair, group, blocks, judge.metric) else {})


def _helps(pair: LayerPair, group: list[Matrix], blocks: dict[str, Tensor], metric: Tensor) -> bool:
    old, before = {matrix.name: matrix.weight.blocks.clone() for matrix in group}, pair.held_out_loss(metric)
    _set_blocks(group, blocks)
    after = pair.held_out_loss(metric)
    _set_blocks(group, old)
    return after < before


def _set_blocks(group: list[Matrix], blocks: dict[str, Tensor]) -> None:
    for matrix in group:
        if matrix.name in blocks:
            matrix.weight.blocks.copy_(blocks[matrix.name])


def _metric(curvature: Curvature) -> Tensor:
    return curvature.rows if curvature.rows.dim() == 2 else curvature.rows.diag()


def _input_metric(group: list[tuple[Tensor, Curvature]]) -> Tensor:
    """What an error in the input of these matrices costs."""
    return torch.stack([values.T * curvature.row_weights() @ values for values, curvature in group]).sum(0)


def _kind(matrix: Matrix) -> str:
    return matrix.name.split(".")[-2]


def _is_writer(matrix: Matrix) -> bool:
    return _kind(matrix) in _WRITERS
