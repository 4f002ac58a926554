"""Measures each matrix's curvature by backpropagation, one layer at a time and from the last to the first.

A first pass keeps every layer's input on disk. Each layer then runs again, alone, on those and on the gradient that
the layer above it left. So only one layer's sums are ever in memory.
"""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from torch_gguf.hf.calibration.matmul_hooks import Matrix, hooked_matmuls, layers_of, matrices_of
from torch_gguf.hf.calibration.statistics import Statistics
from torch_gguf.hf.calibration.storage import load_tensors, save_tensors
from torch_gguf.quantization.curvature import Curvature

# Feedback between rows pays most in narrow outputs, and its sums grow with the square of the width.
_WIDEST_OUTPUT = 6144
_PANEL = 384  # rows of a symmetric product that are computed at once, each only up to the diagonal


class _Call(NamedTuple):
    """A layer with the arguments that the model gave it for one chunk, apart from the hidden states."""

    layer: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: torch.device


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
                gradients[index] = _through_a_layer(own[stage - 1], x.to(model.dtype), gradients[index])
                progress.update()
            save_tensors(scratch / f"gradients-{stage - 1}", {"all": torch.stack(gradients)})
            statistics.save_stage(stage, sums.take())
            (scratch / f"gradients-{stage}").unlink(missing_ok=True)
        for chunk, gradient in zip(chunks, gradients, strict=True):
            _through_the_embedding(model, calls[0][0].layer, chunk, gradient)
            progress.update()
        statistics.save_stage(0, sums.take())
    for path in [*scratch.glob("inputs-*"), *scratch.glob("gradients-*")]:
        path.unlink()


def _through_the_model(model: Any, layers: list[nn.Module], ids: Tensor, seed: int) -> tuple[list[_Call], list, Tensor]:
    """The calls of the layers, their inputs, and the gradient of the last one's output."""
    calls, inputs, outputs = [], [], list[Tensor]()

    def before(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        torch.set_grad_enabled(False)
        x, rest, named = _hidden_states(args, kwargs)
        calls.append(_Call(layer, rest, named, x.device))
        inputs.append(x.to("cpu", torch.bfloat16, copy=True))

    def after(layer: nn.Module, args: Any, out: Any) -> Any:
        torch.set_grad_enabled(True)
        outputs[:] = [x := _first(out).detach().requires_grad_()]
        return x.clone() if isinstance(out, Tensor) else (x.clone(), *out[1:])

    with torch.no_grad(), contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(after))
        logits = model(ids[None].to(model.device), use_cache=False).logits
    logits.backward(_probe(logits.detach().float(), seed))
    assert outputs[0].grad is not None
    return calls, inputs, outputs[0].grad.cpu()


def _probe(logits: Tensor, seed: int) -> Tensor:
    """A random gradient whose covariance is the Hessian of the KL, `diag(p) - p p^T`.

    A label drawn from `p` has the same, but where the model is sure, it gives a rare large gradient and mostly none.
    """
    p, random = logits.softmax(-1), torch.Generator(logits.device).manual_seed(seed)
    signs = torch.randint(2, p.shape, generator=random, dtype=torch.int8, device=p.device).mul_(2).sub_(1)
    noise = p.sqrt().mul_(signs)
    return noise.addcmul_(p, noise.sum(-1, keepdim=True), value=-1)


@torch.enable_grad()
def _through_a_layer(call: _Call, x: Tensor, gradient: Tensor) -> Tensor:
    x = x.to(call.device).requires_grad_()
    out = _first(call.layer(x.clone(), *call.args, **call.kwargs))
    out.backward(gradient.to(out))
    assert x.grad is not None
    return x.grad.cpu()


@torch.enable_grad()
def _through_the_embedding(model: Any, first: nn.Module, ids: Tensor, gradient: Tensor) -> None:
    class Reached(Exception):
        pass

    def stop(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (x := _hidden_states(args, kwargs)[0]).requires_grad:
            x.backward(gradient.to(x))
        raise Reached

    with first.register_forward_pre_hook(stop, with_kwargs=True), contextlib.suppress(Reached):
        model(ids[None].to(model.device), use_cache=False)


def _hidden_states(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, tuple[Any, ...], dict[str, Any]]:
    named = dict(kwargs)
    return args[0] if args else named.pop("hidden_states"), args[1:], named


def _first(out: Any) -> Tensor:
    return out if isinstance(out, Tensor) else out[0]


class _Sums:
    """The curvatures of one stage, while they are summed. Only the lower triangles are right until they are taken."""

    def __init__(self, tokens: int) -> None:
        self._tokens = tokens
        self._sums: dict[str, Curvature] = {}
        self._counts: dict[str, Tensor] = {}  # of each expert's tokens

    def add(self, matrix: Matrix, x: Tensor, grad: Tensor, experts: Tensor | None) -> None:
        if matrix.name not in self._sums:
            self._sums[matrix.name] = _zeros(matrix, grad)
        columns, rows = self._sums[matrix.name]
        if matrix.rows is not None:
            grad = grad[:, matrix.rows]
        sizes = torch.linalg.vector_norm(grad, dim=1, keepdim=True)
        if not x.is_floating_point():  # An embedding's row is its output, so the gradient takes the input's place.
            _add_square(columns, grad)
            rows.index_add_(0, x, sizes.flatten().square())
            return
        inputs, grad = x * sizes, grad * torch.linalg.vector_norm(x, dim=1, keepdim=True)
        if experts is not None and columns.dim() == 3:
            self._counts[matrix.name] = experts.bincount(minlength=len(columns)) + self._counts.get(matrix.name, 0)
            for expert in experts.unique().tolist():
                _add_square(columns[expert], inputs[experts == expert])
        else:
            _add_square(columns, inputs)
        if experts is not None:
            rows.view(-1, grad.shape[1]).index_add_(0, experts, grad.square_())
        elif rows.dim() == 2:
            _add_square(rows, grad)
        else:
            rows += grad.square_().sum(0)

    def take(self) -> dict[str, Curvature]:
        sums, self._sums = self._sums, {}
        for name, curvature in sums.items():
            if (counts := self._counts.pop(name, None)) is not None:
                _distrust(curvature.columns, counts)
            for each in curvature:
                if not each.div_(self._tokens).isfinite().all():
                    raise ValueError(f"the input of {name}, or its gradient, holds NaN or infinity")
        return sums


def _zeros(matrix: Matrix, like: Tensor) -> Curvature:
    *experts, rows, columns = (matrix.weight.mT if matrix.weight._encoding.transposed else matrix.weight).shape
    is_table = isinstance(matrix.module, nn.Embedding) or matrix.name in ("token_embd.weight", "output.weight")
    if experts:  # Gate and up read the hidden states, which look much alike to all experts.
        own = experts if matrix.attribute == "down_proj" else []
        return Curvature(like.new_zeros(*own, columns, columns), like.new_zeros(experts[0] * rows))
    is_diagonal = is_table or rows > _WIDEST_OUTPUT
    return Curvature(like.new_zeros(columns, columns), like.new_zeros([rows] if is_diagonal else [rows, rows]))


def _distrust(sums: Tensor, counts: Tensor) -> None:
    """Fades the correlations of an expert that had few tokens for its width, since those are mostly chance."""
    diagonal = sums.diagonal(0, 1, 2).clone()
    sums.mul_((counts / (counts + sums.shape[-1])).view(-1, 1, 1)).diagonal(0, 1, 2).copy_(diagonal)


def _add_square(sums: Tensor, x: Tensor) -> None:
    for start in range(0, len(sums), _PANEL):
        end = start + _PANEL
        sums[start:end, :end].addmm_(x[:, start:end].T, x[:, :end])
