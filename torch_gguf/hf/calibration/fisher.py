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

from torch_gguf.hf.calibration.curvature_sums import SLICE, CurvatureSums
from torch_gguf.hf.calibration.layer_calls import Call, hidden_output, recording, run_up_to
from torch_gguf.hf.calibration.matmul_hooks import hooked_matmuls, layers_of, matrices_of
from torch_gguf.hf.calibration.statistics import Statistics
from torch_gguf.hf.calibration.storage import load_tensors, save_tensors


def collect(model: Any, chunks: Tensor, statistics: Statistics, scratch: Path) -> None:
    """Fills `statistics` for a packed model, going on from what an interrupted run left there and in `scratch`.

    Stage 0 is all that comes before the first layer, and the last stage all that comes after the last one.
    """
    sums, layers = CurvatureSums(chunks.numel()), layers_of(model)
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
    slices = (each.split(max(1, SLICE // width)) for each in (*parts, noise.view(tokens, width)))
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
