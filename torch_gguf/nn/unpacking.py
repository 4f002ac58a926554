"""Replacing a module's packed weights with dense ones, for code that has to write to them."""

from torch import Tensor, nn

from torch_gguf.internals.of_accelerate import hook_of
from torch_gguf.tensor import GGUFTensor


def set_values(module: nn.Module, name: str, values: Tensor) -> None:
    """Replaces a parameter, which unties it. The format of a packed one is noted, for `requantize`."""
    if getattr(hook_of(module), "offload", False):  # its next forward would bring the old one back
        raise RuntimeError("an offloaded packed weight cannot be merged into or trained; load the model on one device")
    if isinstance(old := module.get_parameter(name), GGUFTensor):
        vars(module).setdefault("_packed_as", {})[name] = tuple(old._encoding)  # plain, for pickles
    setattr(module, name, nn.Parameter(values.to(old.dtype).contiguous(), requires_grad=False))


def unpack(module: nn.Module) -> None:
    """Dequantizes every packed weight in `module`."""
    for part in module.modules():
        for name, weight in list(part.named_parameters(recurse=False)):
            if isinstance(weight, GGUFTensor):
                set_values(part, name, weight.dequantize())
