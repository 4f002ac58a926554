"""Tells transformers that a model's weights are packed, so that it places, sizes and freezes them as such."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torch_gguf.hf.loading import hosting, methods
from torch_gguf.hf.loading.dequantizing import make_stock
from torch_gguf.hf.loading.devices import (
    PackedNames,
    offload_to_map,
    run_in_place,
    separate_ties,
)
from torch_gguf.internals.of_torch import IGNORED_BY_DDP
from torch_gguf.internals.of_transformers import untie
from torch_gguf.nn.first_use import announce_packed_module
from torch_gguf.pickling import PickledByKey
from torch_gguf.tensor import GGUFTensor
from torch_gguf.tensor.packed import Precision

_METHOD = "torch_gguf"

announce_packed_module()  # a model that is loaded or unpickled brings this module in


@register_quantization_config(_METHOD)
@dataclass(kw_only=True)
class PackedConfig(PickledByKey, QuantizationConfigMixin):
    formats: list[str]
    precision: Precision
    quant_method: Any = _METHOD

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method, "precision": self.precision, "formats": self.formats}


@register_quantizer(_METHOD)
class PackedQuantizer(PickledByKey, HfQuantizer):
    requires_calibration = True  # it loads packed weights and never makes them
    quantization_config: PackedConfig
    _offloading: dict[str, Any] | None = None  # a device map that is applied only once the model is loaded
    _hosting: dict[str, Any] | None = None  # the same, for one with GPUs that do not hold all the weights
    _left_out: Sequence[str] = ()  # experts that an automatic map keeps off the GPUs
    _skeleton: nn.Module | None = None

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True

    def is_serializable(self) -> bool:
        return False

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        takes_room = param.numel() and param_name.rpartition(".")[0] not in self._left_out
        return param.nbytes / param.numel() if takes_room else 0

    def adjust_max_memory(self, max_memory: dict[Any, Any]) -> dict[Any, Any]:
        assert self._skeleton is not None
        max_memory, self._left_out = hosting.make_room(self._skeleton, max_memory)
        return max_memory

    def update_weight_conversions(self, weight_conversions: Any, *args: Any, **kwargs: Any) -> list:
        """Turns off transformers' weight conversions.

        They are for the names in checkpoints, and would take the stacks of experts for single ones.
        """
        return []

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """Edits the device map, so that transformers loads on the CPU whatever we place ourselves afterwards.

        transformers would write offloaded weights out with safetensors. Ours are on disk already, in the map.
        """
        if not isinstance(device_map, dict):
            return
        if hosting.needs_hosting(device_map, self._left_out):
            self._hosting = dict(device_map)
            device_map.update(dict.fromkeys(device_map, "cpu"))
        run_in_place(device_map)
        if "disk" in device_map.values():
            self._offloading = dict(device_map)
            device_map.update(dict.fromkeys(device_map, "cpu"))

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        self._skeleton = model

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        for parameter in model.parameters():
            with torch.no_grad():  # in which a DTensor gives its very shard
                local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
            if isinstance(local, GGUFTensor):
                parameter.requires_grad_(False)
                if local is not parameter:  # a shard of the columns, which every product would otherwise copy
                    local.data = local.contiguous()
        vars(model)[IGNORED_BY_DDP] = PackedNames(model)
        self._skeleton = None
        if self._hosting:
            hosting.host(model, self._hosting, self._left_out)
        if self._offloading:
            offload_to_map(model, self._offloading)
        untie(model, list(separate_ties(model)))
        methods.override(model)
        return model

    def _dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        make_stock(model)
        methods.restore(model)
        del vars(model)[IGNORED_BY_DDP]
        return model if dtype in (None, model.dtype) else nn.Module.to(model, dtype)  # type: ignore[return-value]
