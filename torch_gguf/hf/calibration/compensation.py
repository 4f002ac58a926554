"""Has each matrix of a quantized model make up for the errors of all that comes before it.

Each layer is fed the quantized model's hidden states and aims at the original's, as in GPTAQ and Qronos. Its matrices
start from their original values. In the order in which they run, they are trained and then rounded. The last one's
output is added to the hidden states, so a ridge regression finds its best values.
"""

import contextlib
import functools
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from torch_gguf.hf.calibration.descent import descend
from torch_gguf.hf.calibration.layer_calls import Call, hidden_output, recording, run_up_to
from torch_gguf.hf.calibration.layer_pair import LayerPair, by_token
from torch_gguf.hf.calibration.matmul_hooks import Matrix, layers_of, matrices_of
from torch_gguf.hf.calibration.regression import best_fit, sums_of
from torch_gguf.hf.calibration.storage import load_tensors, save_tensors
from torch_gguf.hf.calibration.unrounded import Unrounded
from torch_gguf.quantization.curvature import Curvature

# Writers: the matrices whose output most models add to the hidden states. They can take errors out of those.
_WRITERS = ("ffn_down", "ffn_down_shexp", "attn_output", "ssm_out")

# Gives a matrix's values before they were quantized, and a copy of its curvature if it has one.
Originals = Callable[[str], tuple[Tensor, Curvature | None]]


@torch.no_grad()
def compensate(
    student: Any, teacher: Any, chunks: Tensor, names: Collection[str], originals: Originals, folder: Path
) -> float:
    """Changes some of the matrices `names` in place, and returns the share of layers that changed.

    It resumes from what an interrupted run left in `folder`.
    """
    folder.mkdir(exist_ok=True)
    layers, states = layers_of(student), list[Tensor]()
    matrices = [each for each in matrices_of(student) if each.name in names and each.attribute == "weight"]
    if not any(map(_is_writer, matrices)):
        return 0.0
    calls = []
    for index, ids in enumerate(tqdm(chunks, desc="Recording", unit=" chunks", disable=None)):
        calls.append(_record(teacher, ids, folder / f"aims-{index}"))
        run_up_to(student, layers[calls[0][0].number], ids, states.append)

    helped = 0
    for place, own in enumerate(tqdm(list(zip(*calls, strict=True)), "Correcting", unit=" layers", disable=None)):
        pair = LayerPair(layers, list(own), states, functools.partial(_recorded, folder, str(place)))
        groups = _groups(pair, matrices, chunks.shape[1])
        if not (kept := folder / f"layer-{place}").exists():
            save_tensors(kept, _corrected(pair, groups, originals))
        found, used = load_tensors(kept), {matrix.name for group in groups for matrix in group}
        for matrix in matrices:
            if matrix.name in found:
                matrix.weight.blocks.copy_(found[matrix.name])
        helped += bool(found)
        matrices = [matrix for matrix in matrices if matrix.name not in used]  # Some models run a layer twice.
        for index in range(len(chunks)):
            states[index] = pair.output(index).cpu()
    for path in folder.glob("aims-*"):
        path.unlink()
    return helped / len(layers)


def _record(model: Any, ids: Tensor, path: Path) -> list[Call]:
    """Saves a chunk's hidden states after each layer, and returns the layers' calls."""
    layers, outputs = layers_of(model), list[Tensor]()

    def keep(layer: nn.Module, args: Any, out: Any) -> None:
        outputs.append(hidden_output(out).to("cpu", torch.bfloat16, copy=True))

    with contextlib.ExitStack() as hooks, recording(layers) as (calls, _):
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(keep))
        model.base_model(ids[None].to(model.device), use_cache=False)
    save_tensors(path, {str(place): state for place, state in enumerate(outputs)})
    return calls


def _recorded(folder: Path, key: str, chunk: int) -> Tensor:
    return load_tensors(folder / f"aims-{chunk}", key)[key].float()


def _groups(pair: LayerPair, matrices: list[Matrix], tokens: int) -> list[list[Matrix]]:
    """The matrices that the layer applies once to each token, in that order. Those with one input form a group."""
    uses = list[tuple[Matrix, Tensor]]()
    with contextlib.ExitStack() as hooks:
        for matrix in matrices:
            hooks.enter_context(matrix.module.register_forward_pre_hook(lambda _, x, m=matrix: uses.append((m, x[0]))))
        out = by_token(pair.output(0))
    names, groups = [matrix.name for matrix, _ in uses], dict[Any, list[Matrix]]()
    for matrix, x in uses:
        is_plain = x.is_floating_point() and names.count(matrix.name) == 1 and len(out) == len(by_token(x)) == tokens
        fits = not _is_writer(matrix) or (matrix.rows is None and len(matrix.weight.blocks) == out.shape[1])
        if is_plain and fits:
            groups.setdefault(matrix.name if _is_writer(matrix) else id(x), []).append(matrix)
    return list(groups.values())


def _corrected(pair: LayerPair, groups: list[list[Matrix]], originals: Originals) -> dict[str, Tensor]:
    """New blocks for the layer's matrices up to its last writer, or none if they are worse on the held-out chunks."""
    measured = [found for group in groups if (found := _measured(group, originals, pair.calls[0].device))]
    while measured and not _is_writer(measured[-1][0].matrix):
        measured.pop()
    if not measured:
        return {}
    *earlier, (last,) = measured
    rows, every = last.curvature.rows, [each for group in measured for each in group]
    metric = rows if rows.dim() == 2 else rows.diag()  # An error `e` in the layer's output costs `e @ metric @ e`.
    before, blocks = pair.held_out_loss(metric), dict[str, Tensor]()
    with contextlib.ExitStack() as stack:
        for each in every:
            stack.enter_context(each)
        for group in earlier:
            inputs = descend(pair, group, metric, sum(each.values.numel() for each in every))
            blocks |= {each.matrix.name: each.round(inputs) for each in group}
        blocks[last.matrix.name] = last.round(_regress(pair, last, metric))
        return blocks if pair.held_out_loss(metric) < before else {}


def _measured(group: list[Matrix], originals: Originals, device: torch.device) -> list[Unrounded]:
    """The original values of those matrices that have a curvature, on the device where their layer runs."""
    found = ((matrix, *originals(matrix.name)) for matrix in group)
    return [Unrounded(matrix, values.to(device), its.to(device)) for matrix, values, its in found if its is not None]


def _regress(pair: LayerPair, writer: Unrounded, metric: Tensor) -> Tensor:
    """Moves a writer to cancel the layer's error, and returns the sum of `x x^T` over its inputs."""
    seen = list[Tensor]()

    def sample(chunk: int) -> tuple[Tensor, Tensor]:
        error, norms = pair.error(chunk)
        return by_token(seen.pop()) / norms, error

    with writer.matrix.module.register_forward_pre_hook(lambda module, args: seen.append(args[0])):
        fitted, judged = (sums_of(map(sample, chunks)) for chunks in pair.split())
    if (fit := best_fit(fitted, judged, metric)) is not None:
        values, before = writer.values, pair.held_out_loss(metric)
        writer.set(values + fit)
        if not pair.held_out_loss(metric) < before:  # as where a norm follows the writer
            writer.set(values)
    return fitted.inputs


def _is_writer(matrix: Matrix) -> bool:
    return matrix.name.split(".")[-2] in _WRITERS
