"""Measures each matrix's curvature by backpropagation, one layer at a time and from the last to the first.

A first pass keeps every layer's input on disk. Each layer then runs again, alone, on those and on the gradient that
the layer above it left. So only one layer's sums are ever in memory.
"""

import contextlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from torch_gguf.hf.calibration.layer_calls import Call, hidden_output, recording, run_up_to
from torch_gguf.hf.calibration.matmul_hooks import Matrix, hooked_matmuls, layers_of, matrices_of
from torch_gguf.hf.calibration.squares import add_product, add_square
from torch_gguf.hf.calibration.statistics import Statistics
from torch_gguf.hf.calibration.storage import load_tensors, save_tensors
from torch_gguf.quantization.curvature import Curvature

# Feedback between rows pays most in narrow outputs, and its sums grow with the square of the width.
_WIDEST_OUTPUT = 6144
_MASSIVE = 10  # times the median norm
_SLICE = 2**19  # values of a vocabulary's width that are worked on at once, and so stay in the cache


def collect(model: Any, chunks: Tensor, statistics: Statistics, scratch: Path) -> None:
    """Fills `statistics` for a packed model, going on from what an interrupted run left there and in `scratch`.

    Stage 0 is all that comes before the first layer, and the last stage all that comes after the last one.
    """
    sums, layers = _Sums(chunks.numel()), layers_of(model)
    with hooked_matmuls(matrices_of(model), sums.add), tqdm(desc="Measuring", unit=" chunks", disable=None) as progress:
        progress.reset(total=len(chunks) * (len(layers) + 2))
        calls, gradients = [], []
        for index, chunk in enumerate(chunks):
            own, inputs, gradient = _through_the_model(model, layers, chunk, seed=index)
            save_tensors(scratch / f"inputs-{index}", {str(place): x for place, x in enumerate(inputs)})
            calls.append(own), gradients.append(gradient)  # type: ignore[func-returns-value]
            progress.update()
        last = len(calls[0]) + 1
        statistics.save_stage(last, sums.take())

        stage = next(stage for stage in range(last - 1, -1, -1) if not stage or not statistics.has_stage(stage))
        if (saved := scratch / f"gradients-{stage}").exists():
            gradients = list(load_tensors(saved)["all"])
        else:
            stage = last - 1
        progress.update(len(chunks) * (last - 1 - stage))
        for stage in range(stage, 0, -1):  # noqa: B020
            for index, own in enumerate(calls):
                x = load_tensors(scratch / f"inputs-{index}", str(stage - 1))[str(stage - 1)]
                gradients[index] = _through_a_layer(layers, own[stage - 1], x.to(model.dtype), gradients[index])
                progress.update()
            save_tensors(scratch / f"gradients-{stage - 1}", {"all": torch.stack(gradients)})
            statistics.save_stage(stage, sums.take())
            (scratch / f"gradients-{stage}").unlink(missing_ok=True)
        for chunk, gradient in zip(chunks, gradients, strict=True):
            _through_the_embedding(model, layers[calls[0][0].number], chunk, gradient)
            progress.update()
        statistics.save_stage(0, sums.take())
    for path in [*scratch.glob("inputs-*"), *scratch.glob("gradients-*")]:
        path.unlink()


def _through_the_model(model: Any, layers: list[nn.Module], ids: Tensor, seed: int) -> tuple[list[Call], list, Tensor]:
    """The calls of the layers, their inputs, and the gradient of the last one's output."""
    outputs = list[Tensor]()

    def after(layer: nn.Module, args: Any, out: Any) -> Any:
        torch.set_grad_enabled(True)
        outputs[:] = [x := hidden_output(out).detach().requires_grad_()]
        return x.clone() if isinstance(out, Tensor) else (x.clone(), *out[1:])

    def before(layer: nn.Module, args: Any) -> None:
        torch.set_grad_enabled(False)

    with torch.no_grad(), contextlib.ExitStack() as hooks, recording(layers) as (calls, inputs):
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(before))
            hooks.enter_context(layer.register_forward_hook(after))
        logits = model(ids[None].to(model.device), use_cache=False).logits
    logits.backward(_probe(logits.detach().float(), seed))
    assert outputs[0].grad is not None
    return calls, inputs, outputs[0].grad.cpu()


def _probe(logits: Tensor, seed: int) -> Tensor:
    """A random gradient whose covariance is the Hessian of the KL, `diag(p) - p p^T`.

    A label drawn from `p` has the same, but where the model is sure, it gives a rare large gradient and mostly none.
    """
    noise, random = torch.empty_like(logits), torch.Generator(logits.device).manual_seed(seed)
    tokens, width = logits.shape[:-1].numel(), logits.shape[-1]
    signs = torch.randint(2, (2 * tokens + width,), generator=random, device=logits.device).mul(2).sub(1).to(logits)
    # Each token takes its own window of the signs, times a sign of its own. No two of those products are correlated.
    parts = logits.reshape(tokens, width), signs[tokens:].unfold(0, width, 1)[:tokens], signs[:tokens, None]
    slices = (each.split(max(1, _SLICE // width)) for each in (*parts, noise.view(tokens, width)))
    for own, window, sign, out in zip(*slices, strict=True):
        torch.sqrt(p := own.softmax(-1), out=out).mul_(window).mul_(sign)
        out.addcmul_(p, out.sum(-1, keepdim=True), value=-1)
    return noise


@torch.enable_grad()
def _through_a_layer(layers: list[nn.Module], call: Call, x: Tensor, gradient: Tensor) -> Tensor:
    out = call.run(layers, x.requires_grad_())
    out.backward(gradient.to(out))
    assert x.grad is not None
    return x.grad


@torch.enable_grad()
def _through_the_embedding(model: Any, first: nn.Module, ids: Tensor, gradient: Tensor) -> None:
    run_up_to(model, first, ids, lambda x: x.requires_grad and x.backward(gradient.to(x)))


class _Sums:
    """The curvatures of one stage, while they are summed. Only the lower triangles are right until they are taken.

    In the Fisher information a token counts as `(|x| |g|)^2`, and a few tokens outweigh all others. In the square
    sums it counts as the root of that, which holds far better on other texts. They are then scaled to the true total.
    """

    def __init__(self, tokens: int) -> None:
        self._tokens = tokens
        self._sums: dict[str, Curvature] = {}
        self._totals: dict[str, Tensor] = {}  # of the tokens' true weights, for each expert that has columns
        self._counts: dict[str, Tensor] = {}  # of each expert's tokens

    def add(self, matrix: Matrix, x: Tensor, grad: Tensor, experts: Tensor | None) -> None:
        if matrix.name not in self._sums:
            self._sums[matrix.name] = _zeros(matrix, grad)
        columns, rows = self._sums[matrix.name]
        if matrix.rows is not None:
            grad = grad[:, matrix.rows]
        sizes = torch.linalg.vector_norm(grad, dim=1, keepdim=True)
        lengths = torch.linalg.vector_norm(x, dim=1, keepdim=True) if x.is_floating_point() else torch.ones_like(sizes)
        weights = (roots := sizes * lengths).square().flatten()
        totals = self._totals.setdefault(matrix.name, columns.new_zeros(columns.shape[:-2]))
        of_inputs, of_gradients = ((a / b).where(roots != 0, 0) for a, b in [(sizes, lengths), (lengths, sizes)])
        if not x.is_floating_point():  # An embedding's row is its output, so the gradient takes the input's place.
            add_square(columns, grad * of_gradients.sqrt())
            rows.index_add_(0, x, weights)
            totals += weights.sum()
            return
        if matrix.name.endswith(".attn_v.weight"):
            totals += _add_pairs_of_tokens(columns, x, grad, weights.sum())
        else:
            inputs = x * (of_inputs * _for_sinks(roots, lengths, experts is None)).sqrt()
            if experts is not None and columns.dim() == 3:
                self._counts[matrix.name] = experts.bincount(minlength=len(columns)) + self._counts.get(matrix.name, 0)
                totals += experts.bincount(weights, len(totals))
                for expert in experts.unique().tolist():
                    add_square(columns[expert], inputs[experts == expert])
            else:
                totals += weights.sum()
                add_square(columns, inputs)
        if experts is not None:
            rows.view(-1, grad.shape[1]).index_add_(0, experts, (grad * lengths).square_())
        elif rows.dim() == 2:
            add_square(rows, grad * of_gradients.sqrt())
        else:
            step = max(1, _SLICE // len(rows))
            for own, squares in zip(grad.split(step), lengths.flatten().square().split(step), strict=True):
                rows.addmv_(own.square().T, squares)

    def take(self) -> dict[str, Curvature]:
        sums, self._sums = self._sums, {}
        for name, curvature in sums.items():
            if (counts := self._counts.pop(name, None)) is not None:
                _distrust(curvature.columns, counts)
            totals = self._totals.pop(name)
            for each in curvature:
                if each.dim() > 1:
                    traces = each.diagonal(0, -2, -1).sum(-1)
                    each.mul_((totals / traces).where(traces != 0, 0)[..., None, None])
                if not each.div_(self._tokens).isfinite().all():
                    raise ValueError(f"the input of {name}, or its gradient, holds NaN or infinity")
        return sums


def _add_pairs_of_tokens(columns: Tensor, x: Tensor, grad: Tensor, weight: Tensor) -> Tensor:
    """Adds the square of a chunk's whole gradient, over the root of its tokens' `weight`. Returns its own weight.

    It serves attention's `V`. Attention averages values, so errors that many tokens share make up half of their cost,
    and a sum over single tokens misses those.
    """
    paired = (grad @ grad.T) @ x
    add_product(columns, x, paired * weight.rsqrt().nan_to_num(posinf=0))
    return (x * paired).sum()


def _for_sinks(roots: Tensor, lengths: Tensor, is_in_order: bool) -> Tensor:
    """Factors that give attention sinks their true weight back: a chunk's first token, and those with massive inputs.

    They weigh much in every text, and not by chance.
    """
    is_sink = lengths > _MASSIVE * lengths.median()
    is_sink[:1] |= is_in_order
    others = roots.where(~is_sink, 0)
    factors = (roots * others.sum() / others.square().sum()).nan_to_num(1, 1).clamp_min(1)
    return factors.where(is_sink, 1)


def has_row_feedback(name: str, rows: int) -> bool:
    """Whether the correlations between a matrix's rows are measured. Using a gate's would save under 1% of its loss."""
    is_table = name in ("token_embd.weight", "output.weight")
    return not is_table and not name.endswith(".ffn_gate.weight") and rows <= _WIDEST_OUTPUT


def _zeros(matrix: Matrix, like: Tensor) -> Curvature:
    *experts, rows, columns = (matrix.weight.mT if matrix.weight._encoding.transposed else matrix.weight).shape
    if experts:  # Gate and up read the hidden states, which look much alike to all experts.
        own = experts if matrix.attribute == "down_proj" else []
        return Curvature(like.new_zeros(*own, columns, columns), like.new_zeros(experts[0] * rows))
    is_diagonal = isinstance(matrix.module, nn.Embedding) or not has_row_feedback(matrix.name, rows)
    return Curvature(like.new_zeros(columns, columns), like.new_zeros([rows] if is_diagonal else [rows, rows]))


def _distrust(sums: Tensor, counts: Tensor) -> None:
    """Fades the correlations of an expert that had few tokens for its width, since those are mostly chance."""
    diagonal = sums.diagonal(0, 1, 2).clone()
    sums.mul_((counts / (counts + sums.shape[-1])).view(-1, 1, 1)).diagonal(0, 1, 2).copy_(diagonal)
