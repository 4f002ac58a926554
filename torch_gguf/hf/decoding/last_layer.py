"""Speeds up a prompt by running the last layer's MLP on the last tokens alone, when only the last logits are needed."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from torch_gguf.backends.selection import is_native
from torch_gguf.formats import HALVES
from torch_gguf.hf.decoding.segments import with_replaced
from torch_gguf.hf.fused.layer_pieces import is_known_layer
from torch_gguf.nn.shared_input import operands

_KEPT_TOKENS = 36  # So many still take the CPU's kernel for prompts, and so get the bits that they would among all.


class _OnLastTokens(nn.Module):
    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.mlp = mlp

    def forward(self, x: Tensor) -> Tensor:
        out = x.new_zeros(x.shape)
        out[:, -_KEPT_TOKENS:] = self.mlp(x[:, -_KEPT_TOKENS:].contiguous())
        return out


def can_shorten(model: Any, arguments: Mapping[str, Any]) -> bool:
    """Whether a call has a long prompt and returns only the last logits, and the last MLP runs on the CPU's kernels."""
    ids, kept = arguments.get("input_ids"), arguments.get("logits_to_keep")
    if ids is None or ids.shape[1] < 2 * _KEPT_TOKENS or not (isinstance(kept, int) and kept == 1):
        return False
    is_seen = arguments.get("output_hidden_states") or model.config.output_hidden_states
    if is_seen or model.training or not (layers := getattr(model.base_model, "layers", None)):
        return False
    if not is_known_layer(getattr(layers[-1], "_stock_class", nn.Module)):
        return False
    found = [operands(getattr(getattr(layers[-1], "mlp", None), name, None)) for name in ("up_proj", "down_proj")]
    return all(each and each[2] not in HALVES for each in found) and is_native(ids.new_empty(0, dtype=model.dtype))


def shortened(model: Any) -> Any:
    """Returns a twin whose last MLP skips the early tokens. It must hold no user's code, which would see the gap."""
    layers = model.base_model.layers
    path = f"{model.base_model_prefix}.layers.{len(layers) - 1}.mlp"
    return with_replaced(model, {path: _OnLastTokens(layers[-1].mlp)})
