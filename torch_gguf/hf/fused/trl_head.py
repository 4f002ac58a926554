"""TRL's per-token log-probabilities under a packed head, on our chunked loss.

Its SFT, DPO and GRPO trainers go around the model's head and loss. Their own tiles are sized for a GPU: without Triton
each takes 512 MB, several times over, and is computed twice. TRL has no way to choose another function, so ours takes
its name for the length of one call, and passes on every weight that is not packed.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_gguf.backends.modes import without_autocast
from torch_gguf.hf.fused.logits import Head, Step, tokens_in_chunk
from torch_gguf.hf.fused.loss import ChunkedLoss
from torch_gguf.hf.fused.probing import agrees, sample
from torch_gguf.tensor import GGUFTensor
from torch_gguf.tensor.matmul import autocast

MODULE, NAME = "trl.trainer.utils", "_ChunkedLogProbFunction"
_ARGUMENTS = "hidden", "weight", "bias", "targets", "temperature", "chunk_size", "final_logit_softcapping"
_ARGUMENTS += "logit_scale", "outputs", "support_ids", "score_ids", "vocab_size"  # type: ignore[assignment]
_PER_TOKEN = "hidden", "targets", "support_ids", "score_ids"
_CACHED_LOGITS = 1 << 19  # On the CPU, statistics are taken of so many at a time.


def _entropy(logits: Tensor, targets: Tensor) -> Tensor:
    logs = logits.log_softmax(1)
    return -torch.linalg.vecdot(logs.exp(), logs)


def _is_top(logits: Tensor, targets: Tensor) -> Tensor:
    """Whether each target is its row's likeliest token. `argmax` is slow on the CPU, so it runs only if one may be."""
    is_largest = logits.gather(1, targets[:, None])[:, 0] >= logits.amax(1)
    return is_largest if logits.is_cpu and not is_largest.any() else logits.argmax(1) == targets


# In the order of TRL's results.
_STATISTICS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "entropy": _entropy,
    "log_sum_sq_probs": lambda logits, targets: logits.softmax(1).square().sum(1).log(),
    "mean_logits": lambda logits, targets: logits.mean(1),
    "is_top1": _is_top,
}


def has_own_forward(model: Any) -> bool:
    """Whether a model's `forward` has been replaced. TRL's does not count: it takes only the calls of its trainers."""
    if "forward" not in vars(model):
        return False
    function = getattr(model.forward, "__func__", None)
    is_trls = MODULE in sys.modules and getattr(function, "__globals__", None) is vars(sys.modules[MODULE])
    wrapped = inspect.getclosurevars(model.forward).nonlocals.get("original_forward") if is_trls else None
    return wrapped != type(model).forward.__get__(model)


@contextlib.contextmanager
def on_our_kernels(layer: Step | None) -> Iterator[None]:
    """A context in which TRL's chunked loss is ours.

    `layer` is the head's `forward`, if its weight is not one packed tensor.
    """
    module = sys.modules.get(MODULE)
    stock = getattr(module, NAME, None)
    if not (isinstance(stock, type) and _is_known(stock)):  # Another thread's call may have the name.
        yield
        return
    setattr(module, NAME, _StandIn(stock, layer))
    try:
        yield
    finally:
        setattr(module, NAME, stock)


@functools.cache
def _is_known(stock: Any) -> bool:
    """Whether this is TRL's own function, and computes what ours does."""
    if (
        not stock.forward.__module__.startswith("trl.")
        or tuple(inspect.signature(stock.forward).parameters)[1:] != _ARGUMENTS
    ):
        return False
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        tensors = sample(6, 4) / 20, sample(9, 4, seed=2) / 20, sample(9, seed=3) / 20, torch.arange(6)
        arguments = *tensors, 0.7, 4, 2.0, 1.5, tuple(_STATISTICS), None, None, 7
        ours = _log_probs(dict(zip(_ARGUMENTS, arguments, strict=True)))
        return agrees(lambda: tuple(each.float() for each in stock.apply(*arguments)[:5]), *map(Tensor.float, ours[:5]))


class _StandIn:
    def __init__(self, stock: Any, layer: Step | None) -> None:
        self._stock, self._layer, self._thread = stock, layer, threading.get_ident()

    def apply(self, *arguments: Any) -> tuple[Any, ...]:
        given = dict(zip(_ARGUMENTS, arguments, strict=False))
        is_own = threading.get_ident() == self._thread and given.get("vocab_size") is None
        layer = self._layer if is_own else None
        is_packed = layer or isinstance(given.get("weight"), GGUFTensor)
        if len(arguments) != len(_ARGUMENTS) or not is_packed or not len(given["hidden"]):
            return self._stock.apply(*arguments)
        if given["support_ids"] is None and given["score_ids"] is None:
            return _log_probs(given, layer)
        # We have no kernel for sets of tokens. TRL's own function serves those, a few tokens at a time.
        size, parts = tokens_in_chunk(given["hidden"], 4 * given["chunk_size"]), []
        for start in range(0, len(given["hidden"]), size):
            cut = {name: given[name][start : start + size] for name in _PER_TOKEN if given[name] is not None}
            parts.append(self._stock.apply(*(given | cut).values()))
        return tuple(None if each[0] is None else torch.cat(each) for each in zip(*parts, strict=True))


def _log_probs(given: dict[str, Any], layer: Step | None = None) -> tuple[Any, ...]:
    hidden = given["hidden"] if given["hidden"].is_cpu else autocast(given["hidden"])  # A CPU gains nothing by it.
    weight, bias, size = given["weight"], None if layer else given["bias"], given["vocab_size"]
    if size is not None:
        weight, bias = weight[:size], bias if bias is None else bias[:size]
    head = Head([hidden], [weight], bias if bias is None else bias.to(hidden.dtype), (_transform(given),), layer)
    wanted = [name for name in _STATISTICS if name in given["outputs"]]
    with without_autocast(hidden):
        log_probs, *found = _Scoring.apply(head, given["targets"], wanted, torch.is_grad_enabled(), *head.tensors())
    return log_probs, *map(dict(zip(wanted, found, strict=True)).get, _STATISTICS), None


def _transform(given: dict[str, Any]) -> Step:
    scale, cap, temperature = given["logit_scale"], given["final_logit_softcapping"], given["temperature"]

    def step(logits: Tensor) -> Tensor:
        if cap is not None:
            return torch.tanh(logits.float() * (scale / cap)) * (cap / temperature)
        return logits if scale == temperature else logits.float() * (scale / temperature)

    return step


class _Scoring(torch.autograd.Function):
    """Each target's log-probability, and the `wanted` statistics. Of those, only the entropy has a gradient."""

    @staticmethod
    def forward(ctx: Any, head: Head, targets: Tensor, wanted: list[str], is_trained: bool, *tensors: Any) -> Any:
        found = {name: targets.new_empty(len(targets), dtype=_dtype_of(name)) for name in wanted}

        @torch.no_grad()
        def observe(tokens: Tensor, logits: Tensor) -> None:
            size = max(1, _CACHED_LOGITS // logits.shape[1]) if logits.is_cpu else len(tokens)
            for run, values in zip(tokens.split(size), logits.split(size), strict=True):
                for name, statistic in found.items():
                    statistic[run] = _STATISTICS[name](values.float(), targets[run])

        head.save(ctx)
        ctx.targets, ctx.has_entropy = targets, "entropy" in wanted
        ctx.loss = ChunkedLoss(head, targets, -100, is_trained, observe)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(statistic for name, statistic in found.items() if name != "entropy"))
        return -ctx.loss.losses, *found.values()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        head = Head.saved(ctx)
        parts = [] if grads[0] is None else [ctx.loss.gradients(head, -grads[0])]
        if ctx.has_entropy and (grad := grads[1]) is not None:
            parts.append(head.pull_back(lambda run, logits: (_entropy(logits.float(), ctx.targets), grad[run])))
        totals = [None if each[0] is None else sum(each[1:], each[0]) for each in zip(*parts, strict=True)]
        return None, None, None, None, *(totals or [None] * len(head.tensors()))


def _dtype_of(statistic: str) -> torch.dtype:
    return torch.bool if statistic == "is_top1" else torch.float32
