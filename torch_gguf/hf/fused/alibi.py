"""Runs BLOOM's attention, which has its arithmetic in its `forward`, on the fused operator. ALiBi joins the mask."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_gguf.backends import reference_layers
from torch_gguf.backends.modes import is_autocast
from torch_gguf.backends.selection import is_native
from torch_gguf.hf.fused.hooks import is_hooked
from torch_gguf.hf.fused.kv_cache import Caller, buffered
from torch_gguf.hf.fused.probing import agrees, sample, stand_in
from torch_gguf.hf.fused.stock import Code
from torch_gguf.internals.of_torch import has_global_hooks
from torch_gguf.ops.layers import fits_kernels, runner

_PARAMETERS = ["self", "hidden_states", "residual", "alibi", "attention_mask", "layer_past"]


def fused_forward(stock: Any, code: Code) -> Any:
    if list(inspect.signature(stock.forward).parameters)[:6] != _PARAMETERS or not _computes_the_same(stock):
        return None

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(_PARAMETERS[1:], args, strict=False)) | kwargs
        x, cache = given.get("hidden_states"), given.get("layer_past")
        if x is None or len(args) >= len(_PARAMETERS) or not (is_native(x) and fits_kernels(x)):
            return stock.forward(self, *args, **kwargs)
        if torch.compiler.is_compiling() or is_autocast(x) or not code.is_unchanged():
            return stock.forward(self, *args, **kwargs)
        if given.get("output_attentions") or not _is_plain(self):
            return stock.forward(self, *args, **kwargs)
        if not torch.is_grad_enabled() and (layer := buffered(cache, self.layer_idx)):
            layer.next_caller = Caller.FUSED_ON_HALVES if x.dtype == torch.float32 else Caller.FUSED
        inputs = x, given["residual"], given["alibi"], given["attention_mask"]
        return _attend(self, *inputs, cache, lambda *each: runner(*each[:4]).attention(*each)), None

    return forward


def _is_plain(module: Any) -> bool:
    """Whether nothing is dropped, and nobody reads the attention's weights."""
    dropout = module.attention_dropout
    is_read = is_hooked(module) or is_hooked(dropout) or has_global_hooks() or type(dropout) is not torch.nn.Dropout
    is_sliced = module.pretraining_tp > 1 and module.slow_but_exact
    return not (is_read or is_sliced or (dropout.training and dropout.p) or (module.training and module.hidden_dropout))


def _attend(
    module: Any, x: Tensor, residual: Tensor, alibi: Tensor, mask: Any, cache: Any, attention: Callable[..., Tensor]
) -> Tensor:
    query, key, value = module.query_key_value(x).unflatten(2, (module.num_heads, 3, -1)).transpose(1, 2).unbind(3)
    if cache is not None:
        key, value = cache.update(key, value, module.layer_idx)
    bias = alibi.view(len(x), module.num_heads, 1, -1)
    bias = bias if module.beta == 1 else bias * module.beta
    out = attention(query, key, value, bias if mask is None else bias + mask, None, module.inv_norm_factor, 0.0, False)
    return residual + module.dense(out.flatten(2))


def _computes_the_same(stock: Any) -> bool:
    parts = {"query_key_value": lambda x: torch.cat([x, x.flip(-1), x.roll(1, 1)], -1), "dense": torch.atan}
    settings = {"num_heads": 2, "head_dim": 4, "beta": 0.7, "inv_norm_factor": 0.3, "hidden_dropout": 0.0}
    module = stand_in(stock, **parts, **settings, attention_dropout=torch.nn.Identity(), pretraining_tp=1)
    x = (sample(2, 3, 8) / 30).half().float()  # as the cache would round it
    inputs = x, sample(2, 3, 8, seed=2) / 300, sample(4, 1, 3, seed=3) / 30, sample(2, 1, 3, 3, seed=4) / 30
    return agrees(lambda: module.forward(*inputs)[0], _attend(module, *inputs, None, reference_layers.attention))
