"""Whether a user's code is attached to a module, so that its call must not be skipped."""

from typing import Any

from torch import nn

from torch_gguf.hf.fused.stock import package_of

# transformers and PEFT leave these in place for good. They are idle unless hidden states or gradients are asked for.
_IDLE_HOOKS = ("output_capturing_hook", "make_inputs_require_grad")


def is_hooked(module: nn.Module) -> bool:
    own = module.__dict__
    return has_hooks(module) or "forward" in own or own.get("_compiled_call_impl") is not None


def has_hooks(module: nn.Module, besides: type | tuple[()] = ()) -> bool:
    hooks = module._forward_hooks
    if hooks and not all(isinstance(hook, besides) or _is_idle(hook) for hook in hooks.values()):
        return True
    if module._forward_pre_hooks and not all(map(_is_idle, module._forward_pre_hooks.values())):
        return True
    return bool(module._backward_hooks or module._backward_pre_hooks)


def _is_idle(hook: Any) -> bool:
    if getattr(hook, "waits_for_labels", False) and package_of(hook) == "torch_gguf":  # the chunked loss's
        return True
    return getattr(hook, "__name__", "").startswith(_IDLE_HOOKS) and package_of(hook) in ("transformers", "peft")


def has_global_hooks() -> bool:
    """Whether a forward hook is registered for every module."""
    registry = nn.modules.module
    return bool(registry._global_forward_hooks or registry._global_forward_pre_hooks)
