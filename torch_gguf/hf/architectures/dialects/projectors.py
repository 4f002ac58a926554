"""Projectors inside Ollama's blobs, and those of llama.cpp's early converters."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_gguf.checkpoint.tensors import format_of
from torch_gguf.errors import GGUFError
from torch_gguf.hf.architectures.dialects.translation import Translation
from torch_gguf.hf.architectures.projectors.table import ARCHITECTURE, PREFIXES
from torch_gguf.nn.assembled import dense

# Ollama's other keys repeat what the tensors show, or what the family fixes.
_KEPT_KEYS = re.compile(
    r"clip\.(vision|audio)\.(block_count|embedding_length|attention\.(head_count|layer_norm_epsilon)|n_wa_pattern"
    r"|(image|patch|window|spatial_merge)_size|image_(mean|std|m.._pixels)|rope\.freq_base|projector\.scale_factor)"
)


def is_projector(metadata: Mapping[str, Any]) -> bool:
    return metadata.get("general.architecture") == ARCHITECTURE


def holds_towers(tensors: Mapping[str, Any]) -> bool:
    """Whether a text model's file has a projector inside, as Ollama's have."""
    return any(name.startswith("v.") for name in tensors)


def translate_projector(
    metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Translates a projector, or the one inside an Ollama blob, to what llama.cpp's converter writes today."""
    file = Translation(metadata, tensors)
    if not is_projector(metadata):
        _take_from_blob(file)
    _unswap_mlps(file)
    return file.metadata, file.tensors


def _unswap_mlps(file: Translation) -> None:
    """Swaps `ffn_up` and `ffn_down` in the early files that have them the wrong way round, as the shapes show."""
    down, width = file.tensors.get("v.blk.0.ffn_down.weight"), file.get(".vision.embedding_length")
    if down is not None and down.shape[1:] == (width,) and len(down) != width:
        _rename(file, {r"^(v\..*)ffn_up": r"\1ffn_was_up", r"^(v\..*)ffn_down": r"\1ffn_up", "ffn_was_up": "ffn_down"})


def _take_from_blob(file: Translation) -> None:
    name = file.architecture
    if not holds_towers(file.tensors):
        raise GGUFError("this is no projector, and holds none")
    if name not in _BLOBS:
        raise GGUFError(f"the towers in a {name!r:.50} file are not supported, only those of {', '.join(_BLOBS)}")
    kind, repair = _BLOBS[name]
    file.rename_architecture(ARCHITECTURE)
    _rename(file, {r"^model\.vision_tower\.": "v."})
    file.tensors = {name: tensor for name, tensor in file.tensors.items() if name.startswith(PREFIXES)}
    repair(file)
    width, hears = file.get(".embedding_length"), "a.conv1d.0.weight" in file.tensors
    file.metadata = {key: value for key, value in file.metadata.items() if _KEPT_KEYS.fullmatch(key)}
    file.assume({"general.architecture": ARCHITECTURE, "general.type": "mmproj", ".has_vision_encoder": True})
    file.assume({".vision.projector_type": kind, ".vision.projection_dim": width})
    if hears:
        file.assume({".has_audio_encoder": True, ".audio.projector_type": "gemma4a", ".audio.projection_dim": width})


def _rename(file: Translation, patterns: Mapping[str, str]) -> None:
    for pattern, new in patterns.items():
        file.tensors = {re.sub(pattern, new, name): tensor for name, tensor in file.tensors.items()}


def _gemma3(file: Translation) -> None:
    names = {"_embedding": "_embd", "post_layernorm": "post_ln", "layer_norm": "ln", "attn_output": "attn_out"}
    _rename(file, names | {r"mlp\.fc1": "ffn_up", r"mlp\.fc2": "ffn_down", r"^mm\.mm_": "mm."})
    side = file.settings.positive("vision.image_size", int) // file.settings.positive("vision.patch_size", int)
    tokens = file.settings.get("mm.tokens_per_image", int, 0)
    file.assume({".vision.projector.scale_factor": side // math.isqrt(tokens) if tokens > 0 else None})


def _gemma4(file: Translation) -> None:
    in_layers = {"ln1": "attn_pre_norm", "ln2": "attn_post_norm", "layer_pre_norm": "ln2", "linear_pos": "attn_k_rel"}
    if "mm.a.fc.weight" in file.tensors:
        _rename(file, {r"^a\.pre_encode\.out": "a.input_projection", r"^mm\.a\.fc": "a.pre_encode.out"})
        _rename(file, {rf"^(a\.blk\.\d+)\.{old}": rf"\1.{new}" for old, new in in_layers.items()})
    file.drop_tensors(r"v\.clamp_data")  # a copy of the bounds, for Ollama's engine


def _mistral3(file: Translation) -> None:
    names = {"patch_conv": "patch_embd", "encoder_norm": "pre_ln", "attn_output": "attn_out", "attn_norm": "ln1"}
    names |= {"ffn_norm": "ln2", r"^mm\.linear_": "mm.", r"\.merging_layer": "", r"^mm\.norm": "mm.input_norm"}
    _rename(file, names)
    file.rename_keys({".spatial_merge_size": ".vision.spatial_merge_size"})
    heads = file.settings.positive("vision.attention.head_count", int)
    for name, tensor in file.tensors.items():  # Ollama leaves these rows in transformers' order.
        if re.search(r"attn_[qk]\.weight", name) and not len(tensor) % (2 * heads):
            file.tensors[name] = tensor.index_select(0, torch.arange(len(tensor)).view(heads, 2, -1).mT.flatten())


def _qwen25(file: Translation) -> None:
    names = {r"^v\.merger\.ln_q": "v.post_ln", r"^v\.merger\.mlp": "mm", "patch_embd_0": "patch_embd"}
    _rename(file, names | {r"patch_embd_1\.weight": "patch_embd.weight.1"})
    file.assume({".vision.n_wa_pattern": [*file.settings.list_of("vision.fullatt_block_indexes", int, []), 7][0] + 1})


def _qwen3(file: Translation) -> None:
    names = {"pos_embed": "position_embd", "patch_embed": "patch_embd", r"^v\.merger\.norm": "v.post_ln"}
    names |= {r"^v\.merger\.linear_fc1": "mm.0", r"^v\.merger\.linear_fc2": "mm.2", r"\.norm(?=\d)": ".ln"}
    names |= {r"mlp\.linear_fc1": "ffn_up", r"mlp\.linear_fc2": "ffn_down", "linear_fc": "fc"}
    for index, layer in enumerate(file.settings.list_of("vision.deepstack_visual_indexes", int, [])):
        names[rf"deepstack_merger\.{index}\."] = f"deepstack.{layer}."
    _rename(file, names)
    file.rename_keys({".vision.shortest_edge": ".vision.image_min_pixels"})
    file.rename_keys({".vision.longest_edge": ".vision.image_max_pixels"})

    # It folds the 3-D convolution's outputs and colors into one dimension, and keeps Q, K and V apart.
    tensors = file.tensors
    if (kernel := tensors.get("v.patch_embd.weight")) is not None and kernel.dim() == 4 and kernel.shape[1] == 2:
        frames = dense(kernel, None, torch.float32).unflatten(0, (-1, 3)).unbind(2)
        tensors["v.patch_embd.weight"], tensors["v.patch_embd.weight.1"] = frames
    for query in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(each) for part in "qkv" if (each := query.replace("_q.", f"_{part}.")) in tensors]
        if len({format_of(part).name for part in parts}) > 1:
            parts = [dense(part, None, torch.float32) for part in parts]
        tensors[query.replace("_q.", "_qkv.")] = torch.cat(parts)


_BLOBS: dict[str, tuple[str, Callable[[Translation], None]]] = {
    "gemma3": ("gemma3", _gemma3),
    "gemma4": ("gemma4v", _gemma4),
    "mistral3": ("pixtral", _mistral3),
    "qwen25vl": ("qwen2.5vl_merger", _qwen25),
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"), ("qwen3vl_merger", _qwen3)),
}
