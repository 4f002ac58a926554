"""What we need from accelerate's private API. It attaches its hook to a module publicly, but cannot give it back."""

from typing import Any

from torch import nn

WRAPPED_FORWARD = "_old_forward"  # the attribute of a module that holds the `forward` which the hook calls


def hook_of(module: nn.Module) -> Any:
    """The hook that places a module's inputs and brings its offloaded weights, or None."""
    return getattr(module, "_hf_hook", None)
