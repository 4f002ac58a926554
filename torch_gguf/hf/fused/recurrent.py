"""Runs a recurrent module's own `forward` on the fused convolution, delta rule and selective scan."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_flash_linear_attention_available

from torch_gguf.backends import native_layers, reference_layers
from torch_gguf.hf.fused import mamba, past
from torch_gguf.hf.fused.kv_cache import find_cache
from torch_gguf.hf.fused.layer import with_adapters
from torch_gguf.hf.fused.probing import agrees, sample
from torch_gguf.hf.fused.rebinding import globals_used, plain, rebind
from torch_gguf.hf.fused.stock import Code
from torch_gguf.internals.of_torch import own_children
from torch_gguf.nn.shared_input import SharedInput
from torch_gguf.ops import dispatch
from torch_gguf.ops.layers import fits_kernels, kernels, runner
from torch_gguf.tensor import GGUFTensor
from torch_gguf.tensor.matmul import autocast

_SHARING = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "in_proj_qkvz", "in_proj_ba")
_ACTIVATIONS = (None, "silu", "swish")
_OF_PAST = {"causal_conv1d_fn": "convolution", "torch_chunk_gated_delta_rule": "delta_rule"}  # its method for each


def fused_forward(stock: Any, code: Code) -> Any:
    used = globals_used(stock.forward)
    replacements = {
        name: partial(ours, used[name])
        for name, (ours, probe) in _HELPERS.items()
        if name in used and probe(plain(used[name]))
    }
    if not replacements:
        return None
    keeping = overwriting = rebind(stock.forward, replacements)
    if step := replacements.get("torch_recurrent_gated_delta_rule"):
        in_place = {"torch_recurrent_gated_delta_rule": partial(step, in_place=True)}
        overwriting = rebind(stock.forward, replacements | in_place)
    wrapped = {name: partial(_in_a_piece, name, replacements[name]) for name in replacements.keys() & _OF_PAST}
    in_pieces = rebind(stock.forward, replacements | wrapped)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get("hidden_states")
        if x is None or not fits_kernels(x) or autocast(x).dtype != x.dtype or not code.is_unchanged():
            return stock.forward(self, *args, **kwargs)
        if torch.compiler.is_compiling():
            return keeping(self, *args, **kwargs)
        # The cache's state is about to be replaced anyway, unless speculative decoding keeps its history.
        cache = find_cache(kwargs)
        may_overwrite = cache is not None and not getattr(cache.layers[self.layer_idx], "record_past", True)
        chosen = in_pieces if past.current.past else overwriting if may_overwrite else keeping
        twin = with_adapters(self, x)
        with SharedInput(map(own_children(twin).get, _SHARING)):
            return chosen(twin, *args, **kwargs)

    return forward


def _fits_convolution(x: Tensor, weight: Tensor, activation: str | None) -> bool:
    is_plain = not isinstance(weight, GGUFTensor) and weight.device == x.device
    return fits_kernels(x) and is_plain and weight.shape[-1] <= native_layers.MOST_TAPS and activation in _ACTIVATIONS


def _convolve(
    stock: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **options: Any
) -> Tensor:
    if (
        options.get("dilation", 1) != 1
        or options.get("seq_idx") is not None
        or not _fits_convolution(x, weight, activation)
    ):
        # On the CPU, the wrapper would advise a package for GPUs.
        return (plain(stock) if x.is_cpu else stock)(x, weight, bias, activation=activation, **options)
    return runner(x, weight, bias).causal_conv(x, weight, bias, activation is not None)


def _convolve_step(
    stock: Any, x: Tensor, history: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    if not _fits_convolution(x, weight, activation) or history.shape[-1] != weight.shape[-1]:
        return stock(x, history, weight, bias, activation)
    if dispatch.is_needed(x, history, weight, bias):
        joined = torch.cat([history, x], -1)
        history.copy_(joined[..., -history.shape[-1] :])
        return _convolve(stock, joined, weight, bias, activation)[..., -x.shape[-1] :]
    return kernels(x).causal_conv(x, weight, bias, activation is not None, history)


def _delta_rule(
    stock: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    g: Tensor,
    beta: Tensor,
    in_place: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    is_usual = options.get("use_qk_l2norm_in_kernel") and options.get("cu_seqlens") is None
    # flash-linear-attention solves many tokens at once on tensor cores, where our kernel takes them in turn.
    is_stock_faster = query.is_cuda and query.shape[1] > 1 and is_flash_linear_attention_available()
    if not (fits_kernels(query) and is_usual) or is_stock_faster:
        return stock(query, key, value, g=g, beta=beta, **options)
    inputs = query, key, value, g, beta, options.get("initial_state")
    if dispatch.is_needed(*inputs):
        out, state = torch.ops.torch_gguf.delta_rule(*inputs)
    else:
        out, state = kernels(query).delta_rule(*inputs, in_place)
    return out, state if options.get("output_final_state") else None


def _in_a_piece(name: str, helper: Any, *args: Any, **options: Any) -> Any:
    return getattr(past.current.past, _OF_PAST[name])(helper, *args, **options)


def _convolution_sample() -> tuple[Tensor, Tensor, Tensor]:
    """A probe's input, weight and bias. They are float64, since float32 would start oneDNN, which takes 7 MB."""
    return sample(2, 3, 5).double(), sample(3, 4, seed=2).double(), sample(3, seed=3).double()


def _probe_convolution(stock: Any) -> bool:
    x, weight, bias = _convolution_sample()
    return agrees(
        lambda: stock(x, weight, bias, activation="silu"), reference_layers.causal_conv(x, weight, bias, True)
    )


def _probe_convolution_step(stock: Any) -> bool:
    x, weight, bias = _convolution_sample()
    history, expected = x[..., :4].clone(), reference_layers.causal_conv(x, weight, bias, True)[..., 4:]
    return agrees(lambda: (stock(x[..., 4:], history, weight, bias, "silu"), history), expected, x[..., 1:])


def _probe_delta_rule(stock: Any) -> bool:
    query, key, value = sample(3, 2, 5, 3, 4)
    (g, beta), state = sample(2, 2, 5, 3, seed=2).abs() / 30, sample(2, 3, 4, 4, seed=3)
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    expected = reference_layers.delta_rule(query, key, value, -g, beta, state)
    return agrees(lambda: stock(query, key, value, g=-g, beta=beta, **options), *expected)


_HELPERS: dict[str, tuple[Any, Any]] = {
    "causal_conv1d_fn": (_convolve, _probe_convolution),
    "causal_conv1d_update": (_convolve_step, _probe_convolution_step),
    "torch_chunk_gated_delta_rule": (_delta_rule, _probe_delta_rule),
    "torch_recurrent_gated_delta_rule": (_delta_rule, _probe_delta_rule),
    **mamba.HELPERS,
}
