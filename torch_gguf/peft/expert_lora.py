"""PEFT's LoRA on packed experts. Its own wrapper would add the update to the whole stack on every forward pass."""

from typing import Any, cast

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor, nn

from torch_gguf.nn.expert_updates import Update
from torch_gguf.nn.experts import PackedExperts, holds_inputs_first
from torch_gguf.peft.merge import remember_base
from torch_gguf.pickling import PickledByKey


def take_over(wrapper: nn.Module, experts: PackedExperts) -> None:
    if type(wrapper) is not lora.ParamWrapper or wrapper.parameter_name not in (experts.first, "down_proj"):
        raise ValueError(f"packed experts take only LoRA, with {experts.first!r} or 'down_proj' in target_parameters")
    wrapper.__class__ = ParamWrapper


def expert_factors(wrapper: Any, adapter: str) -> tuple[Tensor, Tensor]:
    """`[experts, rank, inputs]` and `[experts, outputs, rank]`, as views of PEFT's two flat matrices."""
    a, b = wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight
    a, b = a.unflatten(0, (wrapper.num_experts, -1)), b.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    experts = wrapper.get_base_layer()
    is_misread = holds_inputs_first(experts) and not hasattr(experts, "is_transposed")  # PEFT took inputs for outputs.
    return (b.mT, a.mT) if is_misread else (a, b)


class ParamWrapper(PickledByKey, lora.ParamWrapper):  # PEFT knows its wrappers by this name
    """LoRA on a stack of packed experts.

    Has the stock wrapper's parameters, so adapters pass between dense and packed models.
    """

    @property
    def experts(self) -> PackedExperts:
        return cast(PackedExperts, self.get_base_layer())

    def get_param(self) -> Tensor:
        return self.experts.stock(self.parameter_name)

    def forward(self, x: Tensor, *args: Any, updates: tuple[Update, ...] = (), **kwargs: Any) -> Tensor:
        if kwargs.pop("adapter_names", None):
            raise ValueError("LoRA on experts does not support mixed adapter batches, here or in PEFT")
        if self.disable_adapters:
            self.unmerge()
        elif not self.merged:
            for adapter in [adapter for adapter in self.active_adapters if adapter in self.lora_A]:
                a, b = expert_factors(self, adapter)
                updates = (*updates, Update(self.parameter_name, self.scaling[adapter], a, b))
        return self.base_layer(x, *args, updates=updates, **kwargs)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        for adapter in check_adapters_to_merge(self, adapter_names):
            if adapter in self.lora_A:
                self._add(adapter, 1, safe_merge)
                self.merged_adapters.append(adapter)

    def unmerge(self) -> None:
        while self.merged_adapters:
            self._add(self.merged_adapters.pop(), -1, False)

    @torch.no_grad()
    def _add(self, adapter: str, sign: int, check: bool) -> None:
        values = self.experts.stock_values(self.parameter_name) + sign * self.get_delta_weight(adapter)
        if check and not values.isfinite().all():
            raise ValueError(f"merging the adapter {adapter!r} would give weights that are not finite")
        remember_base(self.experts)
        self.experts.set_stock_values(self.parameter_name, values)
