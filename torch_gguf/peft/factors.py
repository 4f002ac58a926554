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
    """Yields each of PEFT's layers, with the name that the parameter under it has in the plain model."""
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


def plain_adapters(layer: Any) -> list[str] | None:
    """The adapters that a LoRA layer applies now. None for any other kind of layer or adapter."""
    if type(layer) is not lora.Linear or (layer.disable_adapters and layer.merged):
        return None
    is_off = layer.disable_adapters or layer.merged
    names = [] if is_off else [name for name in layer.active_adapters if name in layer.lora_A]
    return None if any(name in layer.lora_variant or layer.lora_B[name].bias is not None for name in names) else names


def update_terms(layer: Any, x: Tensor) -> list[tuple[Tensor, Tensor]] | None:
    """Returns what a LoRA layer adds to its base layer's output: `inner, weight` for each `inner @ weight.T`."""
    if (names := plain_adapters(layer)) is None:
        return None
    terms = []
    for name in names:
        a, b = layer.lora_A[name], layer.lora_B[name].weight
        terms.append((a(layer.lora_dropout[name](x.to(a.weight.dtype))).to(b.dtype), b * layer.scaling[name]))
    return terms
