"""A decoding step in three stages around the model's own modules: before the layers, one layer, and after them."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

ATTENTION = "torch_gguf_decode"

# The classes whose forward is no more than these stages.
_MODEL_TYPES = {"llama", "mistral", "mixtral", "smollm3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "phi3"}
_MODEL_TYPES |= {"gemma", "glm4", "glm4_moe", "minimax_m2", "olmo2", "olmoe"}


def fits_stages(config: Any) -> bool:
    """Every layer must also see the whole text, at frequencies that do not depend on its length."""
    return (
        config.model_type in _MODEL_TYPES
        and not getattr(config, "sliding_window", None)
        and config.rope_parameters["rope_type"] not in ("dynamic", "longrope")
    )


class Embed(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.embedding, self.rotary = model.get_input_embeddings(), model.base_model.rotary_emb

    def forward(self, ids: Tensor, positions: Tensor, slot: Tensor, unpadded: Tensor) -> tuple[Tensor, ...]:
        """Returns the hidden state, the rotation, and a bias that hides padding and the slots not yet written."""
        hidden = self.embedding(ids)
        slot += 1
        visible = unpadded.T & (torch.arange(unpadded.shape[0], device=slot.device) <= slot)
        return hidden, *self.rotary(hidden, positions), torch.where(visible, 0.0, -torch.inf).contiguous()


class Layer(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, bias: Tensor, slot: Tensor, keys: Tensor, values: Tensor
    ) -> tuple[Tensor]:
        return (self.layer(hidden, attention_mask=bias, position_embeddings=(cos, sin), past=(slot, keys, values)),)


class Head(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.norm, self.head = model.base_model.norm, model.get_output_embeddings()

    def forward(self, hidden: Tensor) -> tuple[Tensor]:
        return (self.head(self.norm(hidden)),)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    *,
    scaling: float,
    past: tuple[Tensor, Tensor, Tensor],
    **unused: Any,
) -> tuple[Tensor, None]:
    """One token's attention, as sums that Inductor fuses with the rotation and the cache's update around them."""
    slot, keys, values = past
    batch, length = bias.shape
    keys = keys.index_copy_(2, slot, key.to(keys.dtype))[:, :, None, :length].float()
    values = values.index_copy_(2, slot, value.to(values.dtype))[:, :, None, :length].float()
    grouped = query.reshape(batch, keys.shape[1], -1, 1, keys.shape[-1]).float()  # heads that share their keys
    scores = (grouped * keys).sum(-1) * scaling + bias[:, None, None]
    output = (scores.softmax(-1)[..., None] * values).sum(-2)
    return output.to(query.dtype).view(batch, 1, query.shape[1], -1), None


AttentionInterface.register(ATTENTION, _attend)
