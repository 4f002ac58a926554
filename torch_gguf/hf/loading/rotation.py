"""Rotated files: which tensors a file stores as `W D H`, by the `prism.hadamard` keys that llama.cpp defines."""

import itertools
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_gguf.errors import GGUFError
from torch_gguf.hf.architectures.regrouping import fused_parts
from torch_gguf.hf.architectures.settings import Settings
from torch_gguf.nn.assembled import dense
from torch_gguf.nn.rotated import Hadamard

PREFIX = "prism.hadamard."
EMBEDDING, HEAD = "token_embd.weight", "output.weight"
# llama.cpp refuses any other architecture or tensor, since its graph might multiply by one without the transform.
ARCHITECTURES = ("llama", "qwen3", "qwen3moe", "qwen3next", "qwen35", "qwen35moe")
ROTATABLE = re.compile(
    r"(output|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)(_exps|_shexp)?|ffn_gate_up_exps|ssm_out))"
    r"\.weight"
)
_CONSTANTS = {"transform": "normalized-sylvester-walsh-hadamard", "axis": "input-last-dimension"}
_VALUES_AT_ONCE = 2**24


class Basis(NamedTuple):
    """How one tensor is rotated. Its true values are those that a file without the keys would hold."""

    block: int
    signs: tuple[int, ...] | None
    heads: tuple[int, int] | None = None  # of keys and of values, if the columns are first grouped by key head

    def hadamard(self) -> Hadamard:
        return Hadamard(self.block, None if self.signs is None else torch.tensor(self.signs, device="cpu"))

    def column_order(self, width: int) -> Tensor:
        """For each column of the rotation's input, its index in the unrotated matrix."""
        keys, values = self.heads or (1, 1)
        return torch.arange(width, device="cpu").view(values // keys, keys, -1).transpose(0, 1).flatten()

    def rotate(self, values: Tensor) -> Tensor:
        return self.hadamard()(values[..., self.column_order(values.shape[-1])] if self.heads else values)

    def restore(self, stored: Tensor) -> Tensor:
        values = self.hadamard()(stored, inverse=True)
        return values[..., self.column_order(values.shape[-1]).argsort()] if self.heads else values


class Rotation(NamedTuple):
    """A file's rotation, as its keys describe it. With no `names`, the file is not rotated."""

    names: tuple[str, ...] = ()  # of the rotated tensors, the embedding among them
    block: int = 1
    signs: Mapping[int, tuple[int, ...]] | None = None  # by width
    heads: tuple[int, int] | None = None  # as in `Basis`, for the outputs of linear attention
    is_tied: bool = False  # whether the rotated embedding is the head too

    def bases(self, tensors: Mapping[str, Any]) -> dict[str, Basis]:
        """The basis of each rotated tensor among `tensors`, including the parts of a fused one and a tied head."""
        names = {each for name in self.names for each in (name, *fused_parts(name))} | (
            {HEAD} if self.is_tied else set()
        )
        return {name: self._basis(name, tensor.shape) for name, tensor in tensors.items() if name in names}

    def keys(self) -> dict[str, Any]:
        """The metadata that `read_rotation` reads as this."""
        if not self.names:
            return {}
        keys: dict[str, Any] = {"version": 2 if self.is_tied else 1, "block_size": self.block, **_CONSTANTS}
        keys |= {"sign_mode": "identity" if self.signs is None else "explicit"}
        keys |= {"weight_names": [name for name in self.names if name != EMBEDDING]}
        if self.signs is not None:
            keys |= {"sign_widths": [*self.signs], "sign_values": [*itertools.chain(*self.signs.values())]}
        keys |= {"inverse_weight_names": [EMBEDDING]} if EMBEDDING in self.names else {}
        keys |= {key: True for key, is_so in [("tied_output", self.is_tied), ("gdn_v_grouped", self.heads)] if is_so}
        return {PREFIX + key: value for key, value in keys.items()}

    def _basis(self, name: str, shape: torch.Size) -> Basis:
        width, heads = shape[-1] if shape else 0, self.heads if ".ssm_out." in name else None
        if len(shape) < 2 or width % self.block or (heads and width % heads[1]):
            raise GGUFError(f"tensor {name!r} of shape {tuple(shape)} cannot be rotated in blocks of {self.block}")
        if self.signs is not None and width not in self.signs:
            raise GGUFError(f"the key '{PREFIX}sign_widths' lacks {width}, the width of {name!r}")
        return Basis(self.block, None if self.signs is None else self.signs[width], heads)


def read_rotation(metadata: Mapping[str, Any], present: Collection[str]) -> Rotation:
    """The rotation of a file that has the tensors `present`. Keys that are at fault, or unknown, are refused."""
    keys = Settings(metadata, PREFIX)
    if not any(keys.unread().values()):
        return Rotation()
    if (version := keys.get("version", int)) not in (1, 2):
        raise keys.error("version", f"is {version}, and only 1 and 2 are known; upgrade torch_gguf")
    if (architecture := metadata.get("general.architecture")) not in ARCHITECTURES:
        raise GGUFError(
            f"the keys '{PREFIX}*' are defined only for {', '.join(ARCHITECTURES)}, and not for {architecture!r:.50}; "
            "get a file that is not rotated"
        )
    for key, value in _CONSTANTS.items():
        keys.require(key, value)
    if (block := keys.positive("block_size", int)) & (block - 1):
        raise keys.error("block_size", f"is {block}, which is no power of two")
    names, signs = _read_names(keys, present), _read_signs(keys)
    is_tied = EMBEDDING in names and HEAD not in present
    if keys.get("tied_output", bool, False) != is_tied or (version == 2) != is_tied:
        raise keys.error("tied_output", "and version 2 must be set exactly if the rotated embedding is the head too")
    heads = read_heads(Settings(metadata, f"{architecture}.")) if keys.get("gdn_v_grouped", bool, False) else None
    if unknown := keys.unread():
        raise keys.error(min(unknown), "is unknown, and may change how the weights are rotated; upgrade torch_gguf")
    return Rotation(names, block, signs, heads, is_tied)


def in_basis(tensor: Tensor, scale: Tensor | None, old: Basis | None, new: Basis | None, dtype: torch.dtype) -> Tensor:
    """The values of a packed or plain tensor in another basis, where None is the true one. A few rows at a time."""
    out = torch.empty(tensor.shape, dtype=dtype, device=tensor.device)
    rows, wide = max(1, _VALUES_AT_ONCE // tensor.shape[-1]), torch.promote_types(dtype, torch.float32)
    matrices = zip(tensor.unbind(), out.unbind(), strict=True) if tensor.dim() > 2 else [(tensor, out)]
    for index, (matrix, result) in enumerate(matrices):
        factor = None if scale is None else scale.flatten()[index % scale.numel()].to(tensor.device)
        for run, place in zip(matrix.split(rows), result.split(rows), strict=True):
            values = dense(run, factor, wide)
            values = old.restore(values) if old else values
            place.copy_(new.rotate(values) if new else values)
    return out


def _read_names(keys: Settings, present: Collection[str]) -> tuple[str, ...]:
    folded, tables = keys.list_of("weight_names", str), keys.list_of("inverse_weight_names", str, [])
    lists = {"weight_names": (folded, ROTATABLE), "inverse_weight_names": (tables, re.compile(re.escape(EMBEDDING)))}
    for key, (names, pattern) in lists.items():
        if odd := [name for name in names if not pattern.fullmatch(name)]:
            raise keys.error(key, f"names {odd[0]!r:.100}, for which that rotation is not defined")
        if lacking := [name for name in names if name not in present]:
            raise keys.error(key, f"names {lacking[0]!r:.100}, which the file lacks")
    if not folded:
        raise keys.error("weight_names", "is empty")
    return *folded, *tables


def _read_signs(keys: Settings) -> dict[int, tuple[int, ...]] | None:
    widths, values = keys.list_of("sign_widths", int, []), keys.list_of("sign_values", int, [])
    if (mode := keys.get("sign_mode", str)) == "identity":
        return None
    if mode != "explicit":
        raise keys.error("sign_mode", f"is {mode!r:.50}, and only 'identity' and 'explicit' are known")
    if min(widths, default=0) < 1 or len(set(widths)) < len(widths):
        raise keys.error("sign_widths", "must hold positive widths, each once")
    if len(values) != sum(widths) or not set(values) <= {1, -1}:
        raise keys.error("sign_values", f"must hold {sum(widths):,} values, each 1 or -1")
    ends = itertools.accumulate(widths)
    return {width: tuple(values[end - width : end]) for width, end in zip(widths, ends, strict=True)}


def read_heads(model: Settings) -> tuple[int, int] | None:
    """The numbers of key and value heads in a model's linear attention, if it has any."""
    if "ssm.group_count" not in model:
        return None
    keys, values = model.positive("ssm.group_count", int), model.positive("ssm.time_step_rank", int)
    if values % keys:
        raise model.error("ssm.time_step_rank", f"is no multiple of the {keys} key heads")
    return keys, values
