"""Tells transformers that a model's weights are packed, so that it places, sizes and freezes them as such."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torch_gguf.formats import get_format
from torch_gguf.nn import QuantLinear
from torch_gguf.tensor import GGUFTensor
from torch_gguf.tensor.packed import Precision

_METHOD = "torch_gguf"


@register_quantization_config(_METHOD)
@dataclass(kw_only=True)
class PackedConfig(QuantizationConfigMixin):
    formats: dict[str, str]  # of each packed parameter
    precision: Precision
    quant_method: Any = _METHOD

    def to_dict(self) -> dict[str, Any]:
        """A summary, or printing the model's config would list hundreds of parameters."""
        formats = sorted(set(self.formats.values()))
        return {"quant_method": self.quant_method, "precision": self.precision, "formats": formats}


@register_quantizer(_METHOD)
class PackedQuantizer(HfQuantizer):
    requires_calibration = True  # it loads packed weights and never makes them
    quantization_config: PackedConfig

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True

    def is_serializable(self) -> bool:
        return False

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        return param.nbytes / param.numel() if param.numel() else 0

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        formats, precision = self.quantization_config.formats, self.quantization_config.precision
        for name, parameter in list(model.named_parameters(remove_duplicate=False)):
            source = model.all_tied_weights_keys.get(name, name)
            # A base model's names lack the prefix that they have under a head.
            if format := formats.get(source) or formats.get(f"{model.base_model_prefix}.{source}"):
                _install(model, name, _placeholder(parameter, format, precision))

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        for parameter in model.parameters():
            if isinstance(parameter, GGUFTensor):
                parameter.requires_grad_(False)
        model.get_memory_footprint = functools.partial(_memory_footprint, model)  # type: ignore[method-assign]
        return model


def _placeholder(parameter: Tensor, format: str, precision: Precision) -> GGUFTensor:
    *leading, columns = parameter.shape
    blocks = torch.empty(*leading, get_format(format).row_bytes(columns), dtype=torch.uint8, device="meta")
    return GGUFTensor.from_blocks(blocks, format, dtype=parameter.dtype, precision=precision)


def _install(model: nn.Module, name: str, weight: GGUFTensor) -> None:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    if isinstance(module, nn.Linear) and attribute == "weight":
        model.set_submodule(path, QuantLinear.from_weight(weight, module.bias))
    else:
        setattr(module, attribute, nn.Parameter(weight, requires_grad=False))


def _memory_footprint(model: nn.Module, return_buffers: bool = True) -> int:
    """The stock method multiplies by `element_size()`, which is that of the dequantized values."""
    return sum(tensor.nbytes for tensor in (*model.parameters(), *(model.buffers() if return_buffers else ())))
