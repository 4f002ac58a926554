"""Whether a user's code is attached to a module, so that its call must not be skipped."""

from typing import Any

from torch import nn

from torch_gguf.hf.fused.stock import package_of
from torch_gguf.internals.of_torch import forward_hooks, forward_pre_hooks, has_backward_hooks, is_compiled_in_place

# transformers and PEFT leave these in place for good. They are idle unless hidden states or gradients are asked for.
_IDLE_HOOKS = ("output_capturing_hook", "make_inputs_require_grad")


def is_hooked(module: nn.Module, besides: type | tuple[()] = ()) -> bool:
    return has_hooks(module, besides) or "forward" in module.__dict__ or is_compiled_in_place(module)


def has_hooks(module: nn.Module, besides: type | tuple[()] = ()) -> bool:
    hooks, pre_hooks = forward_hooks(module), forward_pre_hooks(module)
    if hooks and not all(isinstance(hook, besides) or _is_idle(hook) for hook in hooks.values()):
        return True
    if pre_hooks and not all(map(_is_idle, pre_hooks.values())):
        return True
    return has_backward_hooks(module)


def _is_idle(hook: Any) -> bool:
    if getattr(hook, "waits_for_labels", False) and package_of(hook) == "torch_gguf":  # the chunked loss's
        return True
    return getattr(hook, "__name__", "").startswith(_IDLE_HOOKS) and package_of(hook) in ("transformers", "peft")
