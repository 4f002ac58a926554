"""Multi-head latent attention, as in DeepSeek and GLM-5, in the absorbed form.

The cache holds one short latent vector for each token, from which transformers projects every head's keys and values
again at each step. For a few new tokens it is far less work to project their queries into the latent space, attend
there, and project the result back.
"""

import contextlib
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_gguf.backends.selection import is_native
from torch_gguf.hf.fused.hooks import is_hooked
from torch_gguf.hf.fused.probing import agrees, sample, stand_in
from torch_gguf.hf.fused.rebinding import twin_of
from torch_gguf.hf.fused.stock import code_of
from torch_gguf.internals.of_torch import has_global_hooks, tree_map_only
from torch_gguf.nn import QuantLinear
from torch_gguf.nn.assembled import AssembledLinear, ScaledMatrix
from torch_gguf.ops import dispatch
from torch_gguf.ops.layers import store
from torch_gguf.tensor import GGUFTensor
from torch_gguf.tensor.matmul import expert_linear
from torch_gguf.tensor.packed import wrap

_MOST_TOKENS = 32  # Each query costs three times as much in the latent space.


def is_latent(stock: Any) -> bool:
    """Whether a class's `expand_kv` projects the latents to each head's key and value, and adds the shared key."""
    if not hasattr(stock, "expand_kv"):
        return False
    latent, shared, weight = sample(2, 1, 5, 8), sample(2, 1, 5, 2, seed=2), sample(3 * (4 + 6), 8, seed=3)
    sizes = {"qk_nope_head_dim": 4, "qk_rope_head_dim": 2, "v_head_dim": 6}
    module = stand_in(stock, kv_b_proj=lambda x: F.linear(x, weight), **sizes)
    keys, values = (latent @ weight.view(3, -1, 8).mT).split([4, 6], -1)
    return agrees(lambda: module.expand_kv(latent, shared), torch.cat([keys, shared.expand(-1, 3, -1, -1)], -1), values)


def absorbing(module: Any, x: Tensor) -> Any:
    """Returns a shallow copy of the module whose `expand_kv` defers the expansion, or None if that would not help."""
    if x.shape[1] > _MOST_TOKENS or not is_native(x) or "expand_kv" in vars(module) or has_global_hooks():
        return None
    if not (matrices := _matrices_by_head(module)):
        return None

    def expand_kv(latent: Tensor, shared: Tensor) -> Any:
        if latent.shape[2] == x.shape[1]:  # a prompt
            return module.expand_kv(latent, shared)
        latents = Latents(module, latent, shared, *matrices)
        return Unexpanded(latents, 0), Unexpanded(latents, 1)

    return twin_of(module, expand_kv=expand_kv)


class Latents:
    """The cached latents of one call, with the matrices that would expand them to keys and values.

    Args:
        latent: `[batch, 1, tokens, rank]`.
        shared: the rotated part of the keys, which all heads share.
        to_keys: `[heads, key size, rank]`, without that part.
        to_values: `[heads, value size, rank]`.
    """

    def __init__(self, module: Any, latent: Tensor, shared: Tensor, to_keys: Tensor, to_values: Tensor) -> None:
        self._module, self._latent, self._shared = module, latent, shared
        self._to_keys, self._to_values = to_keys, to_values
        (batch, _, tokens, _), (heads, size, _) = latent.shape, to_keys.shape
        sizes = size + shared.shape[-1], to_values.shape[1]
        self.shapes = [torch.Size((batch, heads, tokens, each)) for each in sizes]

    @functools.cached_property
    def expanded(self) -> tuple[Tensor, Tensor]:
        return self._module.expand_kv(self._latent, self._shared)

    def absorb(self, query: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Projects the queries into the latent space, and returns them with the keys and values to attend to there."""
        by_token, size = query.transpose(1, 2), self._to_keys.shape[1]
        absorbed = torch.cat([_by_head(by_token[..., :size], self._to_keys.mT), by_token[..., size:]], -1)
        keys = _side_by_side(self._latent, self._shared)
        return absorbed.transpose(1, 2), keys, keys[..., : self._latent.shape[-1]]

    def project(self, attended: Tensor) -> Tensor:
        """Turns attention's result in the latent space into each head's values."""
        return _by_head(attended, self._to_values)


class Unexpanded:
    """Stands for keys or values that are still latents. Any use but by our attention, or of `shape`, expands them."""

    def __init__(self, latents: Latents, index: int) -> None:
        self.latents, self._index, self.shape = latents, index, latents.shapes[index]

    def expanded(self) -> Tensor:
        return self.latents.expanded[self._index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.expanded(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.expanded()[index]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.expanded, (args, kwargs or {}))
        return func(*args, **kwargs)


def _side_by_side(latent: Tensor, shared: Tensor) -> Tensor:
    """Concatenates the latents and the shared keys. float32 is rounded to float16 on the way, as attention would."""
    if latent.dtype == torch.float32 and shared.numel() and not dispatch.is_needed(latent, shared):
        widths = [latent.shape[-1], shared.shape[-1]]
        halves = latent.new_empty((*latent.shape[:-1], sum(widths)), dtype=torch.float16)
        with contextlib.suppress(OverflowError):
            store(halves.split(widths, -1), (latent, shared), None)
            return halves
    return torch.cat([latent, shared], -1)


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiplies each head by its own matrix: `out[b, t, h] = matrices[h] @ x[b, t, h]`."""
    rows = x.flatten(0, 1)
    if isinstance(matrices, GGUFTensor) and not matrices._encoding.transposed:
        heads = torch.arange(len(matrices), device=x.device).expand(len(rows), -1)
        return expert_linear(rows, matrices, heads).unflatten(0, x.shape[:2])
    dense = matrices.mT.dequantize() if isinstance(matrices, GGUFTensor) else matrices.mT
    return torch.bmm(rows.transpose(0, 1), dense).transpose(0, 1).unflatten(0, x.shape[:2])


def _matrices_by_head(module: Any) -> tuple[Tensor, Tensor] | None:
    """Splits `kv_b_proj` into each head's key and value matrices. None if a hook or an adapter needs its call."""
    layer, sizes = module.kv_b_proj, [module.qk_nope_head_dim, module.v_head_dim]
    if not all(map(_is_unwatched, layer.modules())) or layer.bias is not None:
        return None
    heads = layer.out_features // sum(sizes)
    if type(layer) is AssembledLinear:
        return _from_two_tensors(layer, heads, sizes[0])
    weight = layer.weight
    if type(weight) in (Tensor, nn.Parameter):
        return weight.unflatten(0, (heads, -1)).split(sizes, 1)
    if not _is_packed(weight, transposed=False):
        return None
    keys, values = weight.blocks.unflatten(0, (heads, -1)).split(sizes, 1)
    return wrap(keys, weight._encoding), wrap(values, weight._encoding)


def _from_two_tensors(layer: AssembledLinear, heads: int, key_size: int) -> tuple[Tensor, Tensor] | None:
    """Finds each head's matrices in a file's `attn_k_b`, which is transposed, and `attn_v_b`."""
    if len(layer.parts) != 2 or layer.columns is not None or any(part.weight_scale is not None for part in layer.parts):
        return None
    keys, values = (part.weight for part in layer.parts)
    if not (_is_packed(keys, transposed=True) and _is_packed(values, transposed=False)):
        return None
    if key_size % keys.format.block_size:
        return None
    by_head = keys.blocks.unflatten(1, (heads, -1)).transpose(0, 1)
    return wrap(by_head, keys._encoding), wrap(values.blocks.unflatten(0, (heads, -1)), values._encoding)


def _is_unwatched(module: nn.Module) -> bool:
    is_ours = type(module) in (nn.Linear, QuantLinear, AssembledLinear, nn.ModuleList, ScaledMatrix)
    return is_ours and not is_hooked(module) and code_of(type(module), "forward", "__call__").is_stock


def _is_packed(weight: Any, transposed: bool) -> bool:
    is_frozen = type(weight) is GGUFTensor and not weight.requires_grad  # A visitor's blocks lie elsewhere.
    return is_frozen and weight._encoding.transposed == transposed and not weight._encoding.folded
