"""Fuses gated MLPs: gate and up in one call, and the activation with its product in another."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from torch_gguf.backends.selection import kernels_for
from torch_gguf.hf.fused import layer
from torch_gguf.hf.fused.hooks import is_hooked
from torch_gguf.hf.fused.probing import agrees, sample, stand_in
from torch_gguf.hf.fused.stock import Code, code_of
from torch_gguf.internals.of_torch import has_global_hooks, own_children
from torch_gguf.nn import QuantLinear
from torch_gguf.nn.experts import Glu
from torch_gguf.nn.recomputing import Piece, is_large, is_worth_recomputing, recomputed, rows_in_piece
from torch_gguf.nn.shared_input import SharedInput, operands
from torch_gguf.ops import call_gated_linear
from torch_gguf.ops.layers import fits_kernels, runner

_ACTIVATIONS = {type(ACT2FN["silu"]): "silu", nn.SiLU: "silu", type(ACT2FN["gelu_pytorch_tanh"]): "gelu_tanh"}


def fused_forward(stock: Any, code: Code) -> Any:
    if not stock.__name__.endswith("MLP"):
        return None
    x = sample(2, 3, 8)
    gate, up, down = (lambda x: 2 * x), (lambda x: x.flip(-1)), (lambda x: x.roll(1, -1))
    expected = down(torch.atan(gate(x)) * up(x))
    apart = stand_in(stock, gate_proj=gate, up_proj=up, down_proj=down, act_fn=torch.atan)
    if agrees(lambda: apart.forward(x), expected):
        return _forward(stock, code, "act_fn", _project_apart)
    joined = stand_in(
        stock, gate_up_proj=lambda x: torch.cat([gate(x), up(x)], -1), down_proj=down, activation_fn=torch.atan
    )
    if agrees(lambda: joined.forward(x), expected):
        return _forward(stock, code, "activation_fn", lambda self, x: self.gate_up_proj(x).chunk(2, -1))
    return None


def _project_apart(self: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = self.gate_proj, self.up_proj
    if torch.compiler.is_compiling():
        return gate(x), up(x)
    with SharedInput((gate, up)):
        return gate(x), up(x)


def _in_one_call(self: Any, x: Tensor, activation: str) -> Tensor | None:
    """Computes `activation(gate(x)) * up(x)` in one kernel. None if a hook or an adapter needs either layer's call."""
    if torch.compiler.is_compiling() or not code_of(QuantLinear, "forward", "__call__").is_stock:
        return None
    layers = own_children(self).get("gate_proj"), own_children(self).get("up_proj")
    gate, up = (type(each) is QuantLinear and not is_hooked(each) and operands(each) for each in layers)
    return call_gated_linear(x, gate, up, activation) if gate and up else None


def _in_pieces(self: Any, x: Tensor) -> Tensor | None:
    """Runs a checkpointed layer's MLP over many tokens so that it saves only its input. None where that is no use."""
    if torch.compiler.is_compiling() or not layer.current.is_checkpointed:
        return None
    tokens, width = x.shape[:-1].numel(), getattr(self.down_proj, "in_features", 1)
    if not is_large(x, tokens, width) or is_hooked(self) or not layer.is_unseen_inside(self):
        return None
    rows, count = x.reshape(tokens, -1), -(-tokens // rows_in_piece(x, width))
    trained = {name: weight for name, weight in self.named_parameters() if weight.requires_grad}
    if not is_worth_recomputing(x, tokens, width, list(trained.values())):
        # A pass without gradients must drop the same values as the pieces will.
        is_random = any(isinstance(part, nn.Dropout) and part.training and part.p for part in self.modules())
        return torch.cat(list(map(self, rows.tensor_split(count)))).view(*x.shape[:-1], -1) if is_random else None

    def block(rows: Tensor, *weights: Tensor) -> Tensor:
        return torch.func.functional_call(self, dict(zip(trained, weights, strict=True)), rows)

    pieces = [Piece(run, block) for run in torch.arange(tokens, device=x.device).tensor_split(count)]
    return recomputed(lambda rows, *weights: self(rows), pieces, rows, *trained.values()).view(*x.shape[:-1], -1)


def _known_activations(*kinds: type) -> dict[type, tuple[str, Code]]:
    codes = {kind: code_of(kind, "forward") for kind in kinds if kind in _ACTIVATIONS}
    return {kind: (_ACTIVATIONS[kind], code) for kind, code in codes.items() if code.is_stock}


def _kernel_for(activation: nn.Module, known: dict[type, tuple[str, Code]]) -> str | None:
    """The name of the kernel for an activation module. None if it is unknown, patched or hooked."""
    name, own = known.get(type(activation), (None, None))
    is_seen = own is None or not own.is_unchanged() or is_hooked(activation) or has_global_hooks()
    return None if is_seen else name


def _gated(activation: nn.Module, name: str | None, gate: Tensor, up: Tensor) -> Tensor:
    if name and fits_kernels(gate) and gate.dtype == up.dtype:
        return runner(gate, up).gated(gate, up, name)
    return activation(gate) * up


def _forward(stock: Any, code: Code, attribute: str, project: Any) -> Any:
    known = _known_activations(*_ACTIVATIONS)

    def forward(self: Any, *args: Tensor, **kwargs: Any) -> Tensor:
        if kwargs or len(args) != 1 or not code.is_unchanged():
            return stock.forward(self, *args, **kwargs)
        if self.training and (out := _in_pieces(self, args[0])) is not None:
            return out
        self = layer.with_adapters(self, args[0])
        name = _kernel_for(activation := getattr(self, attribute), known)
        if name and project is _project_apart and (inner := _in_one_call(self, args[0], name)) is not None:
            return self.down_proj(inner)
        return self.down_proj(_gated(activation, name, *project(self, args[0])))

    return forward


class FusedGlu(Glu):
    """The gated activation of packed experts, in one pass."""

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        is_eager = not torch.compiler.is_compiling() and kernels_for(gate) in ("native", "triton")
        name = _kernel_for(self.activation, _known_activations(type(self.activation))) if is_eager else None
        return _gated(self.activation, name, gate, up)
