"""The two factors of each LoRA update in a PEFT model."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from peft.tuners import lora
from torch import Tensor, nn

from torch_gguf.peft.expert_lora import expert_factors


class Factors(NamedTuple):
    """The update `b @ a`. For experts, both have one more dimension in front."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]

    @property
    def rank(self) -> int:
        return self.b.shape[-1]


def lora_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each of PEFT's layers, with the name that the parameter under it has in the plain model."""
    for path, layer in model.named_modules():
        if isinstance(layer, lora.LoraLayer):
            yield f"{path.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}", layer


def factors_of(layer: Any, adapter: str) -> Factors:
    """Views of the layer's parameters, without its scaling."""
    if adapter in layer.lora_embedding_A:
        return Factors(layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter])
    if isinstance(layer, lora.ParamWrapper) and layer.get_param().dim() == 3:
        return Factors(*expert_factors(layer, adapter))
    return Factors(layer.lora_A[adapter].weight, layer.lora_B[adapter].weight)
