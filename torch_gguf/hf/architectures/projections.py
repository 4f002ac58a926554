"""The linear layers that an embedding model applies after pooling, which transformers' classes lack."""

from collections.abc import Mapping
from typing import Any, cast

from torch import Tensor, nn

from torch_gguf.errors import GGUFError
from torch_gguf.nn import QuantLinear
from torch_gguf.nn.assembled import dense
from torch_gguf.tensor import GGUFTensor

NAMES = ("dense_2", "dense_3")  # of the modules, and of their tensors
TENSORS = tuple(f"{name}.{part}" for name in NAMES for part in ("weight", "bias"))


def attach(model: Any, tensors: Mapping[str, Tensor], dequantize: bool = False) -> None:
    """Adds the projections to the model as attributes. Its `forward` does not call them."""
    width = model.config.get_text_config().hidden_size
    for name in NAMES:
        if (weight := tensors.get(f"{name}.weight")) is None:
            continue
        bias = tensors.get(f"{name}.bias")
        if weight.shape[1:] != (width,) or (bias is not None and bias.shape != weight.shape[:1]):
            raise GGUFError(f"the layer {name!r} does not take embeddings of {width} values")
        bias, width = bias if bias is None else dense(bias, None, model.dtype), len(weight)
        layer: nn.Module
        if isinstance(weight, GGUFTensor) and not dequantize:
            layer = QuantLinear.from_weight(cast(GGUFTensor, weight.to(model.dtype)), bias)
        else:
            layer = nn.Linear(weight.shape[1], width, bias is not None, device="meta")
            state = {"weight": dense(weight, None, model.dtype)} | ({} if bias is None else {"bias": bias})
            layer.load_state_dict(state, assign=True)
        model.add_module(name, layer if model.device.type == "meta" else layer.to(model.device))


def keys_of(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Returns the keys that tell llama.cpp the projections' shapes, without the architecture's prefix."""
    shapes = {name: tensors[f"{name}.weight"].shape for name in NAMES if f"{name}.weight" in tensors}
    return {f"{name}_feat_{side}": shape[i] for name, shape in shapes.items() for i, side in enumerate(("out", "in"))}
