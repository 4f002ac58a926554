"""Whether a user's code is attached to a module, so that its call must not be skipped."""

from torch import nn
from transformers.utils import output_capturing


def is_hooked(module: nn.Module) -> bool:
    # transformers leaves its own hooks in place once hidden states have been asked for, but they are idle.
    for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
        if getattr(hook, "__module__", "") != output_capturing.__name__:
            return True
    return bool(module._backward_hooks or module._backward_pre_hooks) or "forward" in module.__dict__


def has_global_hooks() -> bool:
    """Whether a forward hook is registered for every module."""
    registry = nn.modules.module
    return bool(registry._global_forward_hooks or registry._global_forward_pre_hooks)
