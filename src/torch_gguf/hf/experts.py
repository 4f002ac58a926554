"""The experts of a layer, as the file holds them.

transformers joins gate and up into one parameter. In a file they may differ in format, and joining them would copy
most of the model out of the map.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torch_gguf.assembled import Product

# The stem of each stack in a file, and its name in the module.
STACKS = {
    "ffn_gate_exps": "gate_proj",
    "ffn_up_exps": "up_proj",
    "ffn_gate_up_exps": "gate_up_proj",
    "ffn_down_exps": "down_proj",
}


class PackedExperts(nn.Module):
    """Stands in for a class of experts in transformers. Only the chosen experts' bytes are read."""

    gate_proj: Product
    up_proj: Product
    gate_up_proj: Product
    down_proj: Product

    def __init__(self, stock: Any, stacks: Mapping[str, Product]) -> None:
        super().__init__()
        self.num_experts, self.is_fused = stock.num_experts, "gate_up_proj" in stacks
        self.glu = _Glu(stock.act_fn) if hasattr(stock, "act_fn") else _ClampedSwiGlu(stock.alpha, stock.limit)
        for name, stack in stacks.items():
            self.add_module(name, stack)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, ids = hidden_states.unsqueeze(1), top_k_index
        gate, up = (
            self.gate_up_proj(x, ids).chunk(2, -1) if self.is_fused else (self.gate_proj(x, ids), self.up_proj(x, ids))
        )
        return (self.down_proj(self.glu(gate, up), ids) * top_k_weights.unsqueeze(2)).sum(1).to(hidden_states.dtype)


class _Glu(nn.Module):
    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.activation(gate) * up


class _ClampedSwiGlu(nn.Module):
    """gpt-oss's."""

    def __init__(self, alpha: float, limit: float) -> None:
        super().__init__()
        self.alpha, self.limit = alpha, limit

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        gate = gate.clamp(max=self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (up.clamp(-self.limit, self.limit) + 1)


def is_experts(module: nn.Module) -> bool:
    return isinstance(getattr(module, "gate_up_proj", None), nn.Parameter)
