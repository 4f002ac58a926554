"""Makes a model also return its last hidden states, which some drafters need, without a hook on it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers.utils import ModelOutput

from torch_gguf.hf.decoding.segments import with_replaced
from torch_gguf.internals.of_torch import forward_hooks, without_forward_hooks

MIXER = "hyper_connection_mixer"  # what ends a model whose residual stream has several copies, in place of a norm


@dataclass
class OutputWithHidden(ModelOutput):
    logits: Tensor | None = None
    hidden: Tensor | None = None


class HiddenStateKeeper(nn.Module):
    """Wraps a decoder's last module, and keeps the hidden states: a norm's output, or a mixer's input."""

    def __init__(self, module: nn.Module, keeps_input: bool) -> None:
        super().__init__()
        self.module, self.keeps_input = module, keeps_input

    def forward(self, x: Tensor) -> Tensor:
        y = self.module(x)
        self.hidden = x if self.keeps_input else y
        return y


def last_module_path(model: Any) -> str:
    decoder = model.get_decoder()
    path = next(name for name, module in model.named_modules() if module is decoder)
    return f"{path}.{MIXER if hasattr(decoder, MIXER) else 'norm'}".lstrip(".")


def with_hidden_states(model: Any, path: str) -> tuple[Any, HiddenStateKeeper]:
    """Returns a twin of the model whose module at `path` is wrapped in a `HiddenStateKeeper`, and that keeper."""
    keeper = HiddenStateKeeper(model.get_submodule(path), path.endswith(MIXER))
    return with_replaced(model, {path: keeper}), keeper


class WithHiddenStates(nn.Module):
    """Wraps a model so that one call, and so one recording, returns its logits and its last hidden states."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        # A replay runs no hook of the whole model's, and a survey would refuse one on a part.
        self.model = without_forward_hooks(model) if forward_hooks(model) else model
        self.config, self.path = model.config, last_module_path(model)

    @property
    def device(self) -> Any:
        return self.model.device

    def forward(self, attention_mask: Tensor | None = None, **arguments: Any) -> OutputWithHidden:
        twin, keeper = with_hidden_states(self.model, self.path)
        return OutputWithHidden(twin.forward(attention_mask=attention_mask, **arguments).logits, keeper.hidden)
