"""Makes a model's head defer its logits for the length of a call that has labels.

The head cannot see the labels, and the model keeps its stock class and `forward`. So a pair of hooks tells it.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook
from torch import Tensor, nn

from torch_gguf.hf.fused import trl_head
from torch_gguf.hf.fused.hooks import has_hooks, is_hooked
from torch_gguf.hf.fused.logits import Head, Logits, Step, tokens_in_chunk
from torch_gguf.hf.fused.loss import CausalLoss, fuse_loss
from torch_gguf.hf.fused.stock import code_of, package_of
from torch_gguf.internals.of_accelerate import WRAPPED_FORWARD, hook_of
from torch_gguf.internals.of_torch import forward_hooks, forward_pre_hooks, has_global_hooks
from torch_gguf.nn import QuantLinear
from torch_gguf.nn.assembled import AssembledLinear
from torch_gguf.ops.dispatch import is_transformed
from torch_gguf.pickling import PickledByKey
from torch_gguf.tensor import GGUFTensor, sharding
from torch_gguf.tensor.matmul import autocast
from torch_gguf.tensor.visiting import VisitingTensor


class _Calls(threading.local):
    def __init__(self) -> None:
        self.undoing: dict[int, contextlib.ExitStack] = {}  # by the id of the model


_calls = _Calls()


def watch(model: Any) -> None:
    """Hooks a model so that a call with labels computes its loss in chunks, without all its logits at once."""
    fuse_loss(model)
    if _has_our_loss(model):
        model.register_forward_pre_hook(BeforeLabels(), with_kwargs=True)
        model.register_forward_hook(AfterLabels(), always_call=True)


def stop_watching(model: nn.Module) -> None:
    for hooks in (forward_pre_hooks(model), forward_hooks(model)):
        for key in [key for key, hook in hooks.items() if isinstance(hook, BeforeLabels | AfterLabels)]:
            del hooks[key]


def _has_our_loss(model: Any) -> bool:
    # Asking a model without a type of loss, such as GPT-2, for its function makes transformers warn.
    return getattr(model, "loss_type", None) is not None and type(model.loss_function) is CausalLoss


class BeforeLabels(PickledByKey):
    """A forward pre-hook that makes the head defer its logits, if the call has labels."""

    waits_for_labels = True

    def __call__(self, model: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            return
        AfterLabels()(model)  # An interrupt skips that hook.
        if kwargs.get("labels") is None and kwargs.get("shift_labels") is None:
            return
        undoing = _calls.undoing[id(model)] = contextlib.ExitStack()
        if kwargs.get("fused_lm_head"):
            undoing.enter_context(trl_head.on_our_kernels(_frozen_forward(model.get_output_embeddings())))
        elif _has_our_loss(model) and (head := model.get_output_embeddings()) is not None and _is_unobserved(head):
            undoing.enter_context(_deferring(head))


class AfterLabels(PickledByKey):
    """A forward hook that undoes `BeforeLabels`."""

    waits_for_labels = True

    def __call__(self, model: Any, *ignored: Any) -> None:
        if not torch.compiler.is_compiling() and (undoing := _calls.undoing.pop(id(model), None)):
            undoing.close()


def _is_unobserved(head: nn.Module) -> bool:
    """Whether only stock code runs in the head. accelerate's and FSDP's hooks place tensors, and read no logits."""
    is_sharded = type(head).__module__.startswith("torch.distributed.fsdp")
    if has_global_hooks() or (has_hooks(head) and not is_sharded):
        return False
    hook = hook_of(head)
    is_placed = type(hook) is AlignDevicesHook and not hook.offload
    if "forward" in vars(head) and not is_placed:
        return False
    parts = list(head.modules())
    return not any(map(is_hooked, parts[1:])) and all(code_of(type(part), "forward").is_stock for part in parts)


@contextlib.contextmanager
def _deferring(head: nn.Module) -> Iterator[None]:
    name = WRAPPED_FORWARD if hook_of(head) else "forward"
    former, usual, thread = vars(head).get(name), getattr(head, name), threading.get_ident()

    def forward(*args: Any, **kwargs: Any) -> Tensor:
        is_ours = threading.get_ident() == thread and len(args) == 1 and not kwargs
        logits = _deferred(head, args[0]) if is_ours else None
        return usual(*args, **kwargs) if logits is None else logits

    if getattr(usual, "__module__", None) == __name__:  # Another thread's call has the head.
        yield
        return
    vars(head)[name] = forward
    try:
        yield
    finally:
        vars(head).pop(name, None)
        vars(head).update({} if former is None else {name: former})


def _deferred(layer: Any, hidden: Tensor) -> Logits | None:
    """Returns the head's output as deferred `Logits`. None if that is small, or the head is no matrix with LoRA."""
    base = getattr(layer, "base_layer", layer)
    assembled = _frozen_forward(base)
    if not assembled and type(base).forward not in (QuantLinear.forward, nn.Linear.forward):
        return None
    weight, tokens = base.weight, hidden.shape[:-1].numel()
    is_plain = type(hidden) is Tensor and (assembled or isinstance(weight, GGUFTensor) or type(weight) is nn.Parameter)
    if not is_plain or is_transformed() or tokens <= tokens_in_chunk(hidden, len(weight)):
        return None
    if weight.requires_grad and tokens <= weight.shape[1]:  # Its copy would outweigh the logits.
        return None
    rows = hidden.reshape(tokens, -1)
    terms: list[tuple[Tensor, Tensor]] | None = []
    if layer is not base:
        if package_of(layer) != "peft":
            return None
        from torch_gguf.peft.factors import update_terms  # which imports PEFT

        if (terms := update_terms(layer, rows)) is None:
            return None
    rows = autocast(rows).clone()
    bias = None if base.bias is None or assembled else base.bias.to(rows.dtype, copy=True)
    weight = weight if assembled else _as_it_is_now(weight).to(rows.dtype)
    inputs, weights = zip((rows, weight), *terms or (), strict=True)
    return Logits.of(Head(inputs, weights, bias, layer=assembled), hidden.shape[:-1], rows.new_empty(0, len(weight)))


def _frozen_forward(layer: Any) -> Step | None:
    """Returns the `forward` of a frozen layer that is more than one packed tensor, such as a rotated one, or None."""
    if not isinstance(layer, AssembledLinear):
        return None
    is_whole = all(type(each) in (nn.Parameter, GGUFTensor, VisitingTensor) for each in layer.parameters())
    is_frozen = is_whole and not any(each.requires_grad for each in layer.parameters())
    is_gathered = any(isinstance(each, GGUFTensor) and sharding.is_gathered(each.blocks) for each in layer.parameters())
    return functools.partial(type(layer).forward, layer) if is_frozen and not is_gathered else None


def _as_it_is_now(weight: Tensor) -> Tensor:
    """Snapshots a weight, since the logits may be read after an optimizer has changed it, or FSDP has freed it."""
    if isinstance(weight, GGUFTensor):
        return weight.clone() if sharding.is_gathered(weight.blocks) else weight.detach()
    return weight.clone() if weight.requires_grad or _has_ranks() else weight.detach()


def _has_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
