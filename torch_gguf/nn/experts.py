"""The experts of a layer, as the file holds them.

transformers joins gate and up into one parameter. In a file they may differ in format, and joining them would copy
most of the model out of the map.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_gguf.internals.of_torch import (
    forward_hooks,
    forward_pre_hooks,
    has_backward_hooks,
    own_children,
    with_parameters,
)
from torch_gguf.internals.of_transformers import gate_of
from torch_gguf.nn.assembled import held_values, hold, scaled_matmul, set_held_values, summarize_weight
from torch_gguf.nn.expert_pieces import mix_in_pieces
from torch_gguf.nn.expert_updates import Update, terms
from torch_gguf.nn.recomputing import is_worth_recomputing
from torch_gguf.ops.expert_sums import mixed
from torch_gguf.pickling import PickledByKey
from torch_gguf.tensor.fallback import DeferredView

# The stem of each stack in a file, and its name in the module.
STACKS = {
    "ffn_gate_exps": "gate_proj",
    "ffn_up_exps": "up_proj",
    "ffn_gate_up_exps": "gate_up_proj",
    "ffn_down_exps": "down_proj",
}


class Stack(NamedTuple):
    weight: Tensor  # [experts, rows, columns]
    scale: Tensor | None
    bias: Tensor | None


class PackedExperts(PickledByKey, nn.Module):
    """Replaces a transformers module of experts with packed weights. Only the chosen experts' bytes are read.

    Where the file has `gate_proj` and `up_proj`, `gate_up_proj` is empty. PEFT finds the experts by that name.
    """

    first = "gate_up_proj"  # the stock class's parameter before `down_proj`

    def __init__(self, stock: Any, stacks: Mapping[str, Stack]) -> None:
        super().__init__()
        self.num_experts, self.is_fused = stock.num_experts, "gate_proj" not in stacks
        if hasattr(stock, "is_transposed"):  # PEFT reads it, and must see what it sees on the stock class.
            self.is_transposed = stock.is_transposed
        self.is_concatenated = getattr(stock, "is_concatenated", True)
        if not hasattr(stock, "gate_up_proj"):
            self.first, self.act_fn = "up_proj", stock.act_fn
        else:
            self.glu = _glu_of(stock)
        # In the stock order, on which the names of an adapter's weights depend.
        if not self.is_fused:
            self.gate_up_proj = nn.Parameter(stacks["gate_proj"].weight[:0].clone(), requires_grad=False)
        for name in (*self._stacks(self.first), "down_proj"):
            weight, scale, bias = stacks[name]
            hold(self, name, weight, scale)
            self.register_parameter(f"{name}_bias", None if bias is None else nn.Parameter(bias))

    def __getattr__(self, name: str) -> Any:
        place = self._place_of_activation() if name == "act_fn" else None
        return getattr(*place) if place else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        place = self._place_of_activation() if name == "act_fn" else None
        setattr(*place, value) if place else super().__setattr__(name, value)

    def _place_of_activation(self) -> tuple[nn.Module, str] | None:
        """Where the stock class's `act_fn` is kept, so that it can be hooked or replaced under that name."""
        glu = own_children(self).get("glu")
        if isinstance(glu, Glu):
            return glu, "activation"
        return (glu.stock, "act_fn") if isinstance(glu, _StockGlu) else None

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, updates: Sequence[Update] = ()
    ) -> Tensor:
        x, ids = hidden_states, top_k_index
        updates = [update.prepared_for(x, ids) for update in updates]
        factors = [factor for update in updates for factor in (update.a, update.b)]
        # `outputs` outlives this call, so it holds no factors.
        makers = [functools.partial(Update, each.parameter, each.scale, matmul=each.matmul) for each in updates]

        def outputs(x: Tensor, ids: Tensor, factors: Sequence[Tensor]) -> Tensor:
            own = [make(a, b) for make, a, b in zip(makers, factors[::2], factors[1::2], strict=True)]
            x = self.inner(x, ids, own)
            return sum(terms(own, "down_proj", x, ids), self._project("down_proj", x, ids))

        if is_worth_recomputing(x, ids.numel(), x.shape[1], [top_k_weights, *factors]) and self._is_frozen_and_stock():
            return mix_in_pieces(outputs, x, ids, top_k_weights, factors)
        return mixed(outputs(x, ids, factors), top_k_weights).to(x.dtype)

    def _is_frozen_and_stock(self) -> bool:
        """Whether the layer may run in pieces: no weight needs a gradient, and no hook or patch would see them."""
        parts = list(self.modules())[1:]
        is_ours = all(type(part).__module__.startswith(("torch.", "torch_gguf.", "transformers.")) for part in parts)
        is_hooked = any(forward_hooks(part) or forward_pre_hooks(part) or has_backward_hooks(part) for part in parts)
        is_ours = is_ours and "_project" not in vars(self)  # as it is while statistics are measured
        return is_ours and not is_hooked and not any(weight.requires_grad for weight in self.parameters())

    def inner(self, hidden_states: Tensor, ids: Tensor, updates: Sequence[Update] = ()) -> Tensor:
        """Computes the input of `down_proj`, for each token and each of its experts."""
        x = hidden_states.unsqueeze(1)
        runs = [self._project(stack, x, ids) for stack in self._stacks(self.first)]
        if self.first == "up_proj":  # Nemotron's have no gate.
            return self.act_fn(sum(terms(updates, "up_proj", x, ids), runs[0]))
        gate, up = runs[0].chunk(2, -1) if self.is_fused else runs
        for term in terms(updates, "gate_up_proj", x, ids):
            to_gate, to_up = self._halves(term, -1)
            gate, up = gate + to_gate, up + to_up
        return self.glu(gate, up)

    def stock(self, parameter: str) -> Tensor:
        """A parameter of the stock class, whose values are dequantized only if they are read."""
        weights = [getattr(self, stack) for stack in self._stacks(parameter)]
        sides = sum(weight.shape[1] for weight in weights), weights[0].shape[2]
        shape = self.num_experts, *(reversed(sides) if holds_inputs_first(self) else sides)
        return DeferredView(functools.partial(self.stock_values, parameter), shape, weights[0])

    def stock_values(self, parameter: str) -> Tensor:
        values = self._joined([held_values(self, stack) for stack in self._stacks(parameter)])
        return values.mT if holds_inputs_first(self) else values

    def stock_bias(self, parameter: str) -> Tensor:
        return self._joined([getattr(self, f"{stack}_bias") for stack in self._stacks(parameter)])

    def set_stock_values(self, parameter: str, values: Tensor) -> None:
        stacks, values = self._stacks(parameter), values.mT if holds_inputs_first(self) else values
        for stack, run in zip(stacks, self._halves(values, 1) if len(stacks) > 1 else [values], strict=True):
            set_held_values(self, stack, run)

    def extra_repr(self) -> str:
        return ", ".join(summarize_weight(self, stack) for stack in (*self._stacks(self.first), "down_proj"))

    def _stacks(self, parameter: str) -> tuple[str, ...]:
        return ("gate_proj", "up_proj") if parameter == "gate_up_proj" and not self.is_fused else (parameter,)

    def _joined(self, runs: list[Tensor]) -> Tensor:
        return torch.cat(runs, 1) if self.is_concatenated else torch.stack(runs, 2).flatten(1, 2)

    def _halves(self, joined: Tensor, dim: int) -> Sequence[Tensor]:
        """Splits the stock class's joined tensor into gate and up."""
        dim %= joined.dim()
        return joined.chunk(2, dim) if self.is_concatenated else joined.unflatten(dim, (-1, 2)).unbind(dim + 1)

    def _project(self, stack: str, x: Tensor, ids: Tensor) -> Tensor:
        out = scaled_matmul(x, getattr(self, stack), getattr(self, f"{stack}_scale"), ids)
        return out if (bias := getattr(self, f"{stack}_bias")) is None else out + bias[ids].to(out.dtype)


class ScaledInputExperts(PackedExperts):
    """Llama 4's experts. They get each token once for every expert, scaled by the router, so mostly as zeros."""

    def __init__(self, stock: Any, stacks: Mapping[str, Stack], chosen: int) -> None:
        super().__init__(stock, stacks)
        self.chosen = chosen

    def forward(self, hidden_states: Tensor, updates: Sequence[Update] = ()) -> Tensor:  # type: ignore[override]
        places, inputs, ids = routed_rows(hidden_states, self.num_experts, self.chosen)
        out = super().forward(inputs, ids, inputs.new_ones(ids.shape), updates)
        return torch.zeros_like(hidden_states).index_copy(0, places, out)


def holds_inputs_first(experts: nn.Module) -> bool:
    """Whether the stock parameters are `[experts, inputs, outputs]`. Llama 4's are, and its class does not say so."""
    return getattr(experts, "is_transposed", hasattr(experts, "gate_up_proj"))


def routed_rows(x: Tensor, experts: int, chosen: int) -> tuple[Tensor, Tensor, Tensor]:
    """Finds the nonzero rows among each expert's copy of the tokens: their places, values and experts."""
    ids = x.abs().amax(1).view(experts, -1).topk(chosen, 0).indices
    places = (ids * ids.shape[1] + torch.arange(ids.shape[1], device=x.device)).flatten()
    return places, x.index_select(0, places), ids.reshape(-1, 1)


class Glu(PickledByKey, nn.Module):
    """The usual gated activation."""

    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.activation(gate) * up


class _ClampedSwiGlu(PickledByKey, nn.Module):
    """The gated activation of gpt-oss, which clamps its inputs."""

    def __init__(self, alpha: float, limit: float) -> None:
        super().__init__()
        self.alpha, self.limit = alpha, limit

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        gate = gate.clamp(max=self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (up.clamp(-self.limit, self.limit) + 1)


class _StockGlu(PickledByKey, nn.Module):
    """The gated activation of a class that has its own. This holds the stock module without its weights."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.stock = with_parameters(stock, {})

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return gate_of(self.stock)(torch.cat([gate, up], -1))


def _glu_of(stock: Any) -> nn.Module:
    if hasattr(stock, "alpha"):
        return _ClampedSwiGlu(stock.alpha, stock.limit)
    is_own = (gate := gate_of(stock)) and gate.__module__ == type(stock).__module__
    return _StockGlu(stock) if is_own else Glu(stock.act_fn)


def is_experts(module: nn.Module) -> bool:
    return isinstance(getattr(module, "down_proj", None), nn.Parameter)
