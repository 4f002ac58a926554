"""A multi-token-prediction layer, as a model that a `Runner` can step."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from torch_gguf.hf.decoding.hidden_states import OutputWithHidden, last_module_path, with_hidden_states
from torch_gguf.hf.decoding.segments import with_replaced
from torch_gguf.hf.fused.kv_cache import CACHE_NAMES
from torch_gguf.ops.layers import rms_norm


class PredictionLayer(nn.Module):
    """Predicts two tokens ahead, from each token's hidden state and the token after it.

    Args:
        model: of the family's class, with this one layer.
        projection: from an embedding and a hidden state, side by side, to the layer's input.
        embedding_norm, hidden_norm: the weights of their norms. Qwen4's hidden state has several streams.
    """

    def __init__(self, model: Any, projection: nn.Module, embedding_norm: Tensor, hidden_norm: Tensor) -> None:
        super().__init__()
        self.model, self.projection, self.config = model, projection, model.config
        self.embedding_norm: Tensor = nn.Buffer(embedding_norm)
        self.hidden_norm: Tensor = nn.Buffer(hidden_norm.view(-1, len(embedding_norm)))
        self._last_module = last_module_path(model)
        self._cache_name = next(filter(CACHE_NAMES.__contains__, inspect.signature(model.forward).parameters))

    @property
    def device(self) -> torch.device:
        return self.embedding_norm.device

    def forward(
        self,
        input_ids: Tensor,
        hidden: Tensor,
        position_ids: Tensor,
        cache: Any,
        attention_mask: Tensor | None = None,
        use_cache: bool = True,
    ) -> OutputWithHidden:
        epsilon = self.config.rms_norm_eps
        embeddings = rms_norm(self.model.get_input_embeddings()(input_ids), self.embedding_norm, epsilon, 0.0)
        streams = rms_norm(hidden.unflatten(-1, self.hidden_norm.shape), None, epsilon, 0.0) * self.hidden_norm
        x = self.projection(torch.cat([embeddings[:, :, None].expand_as(streams), streams], -1))
        twin, tap = with_hidden_states(self.model, self._last_module)
        if len(self.hidden_norm) > 1:  # The model would start all streams alike.
            twin = with_replaced(twin, {"model.layers.0": _OnInput(self.model.model.layers[0], x.flatten(2))})
        arguments = {"position_ids": position_ids, "attention_mask": attention_mask, self._cache_name: cache}
        output = twin.forward(inputs_embeds=x[:, :, 0], use_cache=use_cache, logits_to_keep=1, **arguments)
        return OutputWithHidden(output.logits, tap.hidden)


class _OnInput(nn.Module):
    """Wraps a layer so that it takes `x` in place of the hidden states that the model passes."""

    def __init__(self, layer: nn.Module, x: Tensor) -> None:
        super().__init__()
        self.layer, self.x = layer, x

    def forward(self, unused: Tensor, **arguments: Any) -> Tensor:
        return self.layer(self.x, **arguments)
