"""Converts updates for Gemma 4's per-expert scale, which multiplies an update in PEFT but not in llama.cpp."""

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn


def expert_scales(model: nn.Module, parameter: str) -> Tensor:
    """The factor from PEFT's `b` for a parameter to an adapter file's. It is 1 for any other parameter."""
    layer, is_experts, _ = parameter.rpartition(".experts.down_proj")
    router = getattr(model.get_submodule(layer), "router", None) if is_experts else None
    if router is None or not hasattr(router, "per_expert_scale"):
        return torch.ones((), dtype=torch.float64)
    with align_module_device(router):  # It may be offloaded.
        scales = router.per_expert_scale.detach().to("cpu", torch.float64).view(-1, 1, 1)
    return scales.where(scales != 0, 1e-20)  # Loading divides by them.
