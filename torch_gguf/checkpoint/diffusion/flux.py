"""Flux's original tensors, which ComfyUI's files hold, as the parameters of diffusers' `FluxTransformer2DModel`.

diffusers has a converter of its own, but that is private, takes only a width of 3072, and copies the fused matrices.
"""

import re
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from torch_gguf.checkpoint.matching import Matched, match

# Each original layer, and the layers of diffusers whose rows it holds, in order.
_ONCE = {
    "img_in": ["x_embedder"],
    "txt_in": ["context_embedder"],
    "time_in.in_layer": ["time_text_embed.timestep_embedder.linear_1"],
    "time_in.out_layer": ["time_text_embed.timestep_embedder.linear_2"],
    "vector_in.in_layer": ["time_text_embed.text_embedder.linear_1"],
    "vector_in.out_layer": ["time_text_embed.text_embedder.linear_2"],
    "guidance_in.in_layer": ["time_text_embed.guidance_embedder.linear_1"],
    "guidance_in.out_layer": ["time_text_embed.guidance_embedder.linear_2"],
    "final_layer.adaLN_modulation.1": ["norm_out.linear"],
    "final_layer.linear": ["proj_out"],
}
_DOUBLE_BLOCK = {
    "img_mod.lin": ["norm1.linear"],
    "img_attn.qkv": ["attn.to_q", "attn.to_k", "attn.to_v"],
    "img_attn.norm.query_norm": ["attn.norm_q"],
    "img_attn.norm.key_norm": ["attn.norm_k"],
    "img_attn.proj": ["attn.to_out.0"],
    "img_mlp.0": ["ff.net.0.proj"],
    "img_mlp.2": ["ff.net.2"],
    "txt_mod.lin": ["norm1_context.linear"],
    "txt_attn.qkv": ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"],
    "txt_attn.norm.query_norm": ["attn.norm_added_q"],
    "txt_attn.norm.key_norm": ["attn.norm_added_k"],
    "txt_attn.proj": ["attn.to_add_out"],
    "txt_mlp.0": ["ff_context.net.0.proj"],
    "txt_mlp.2": ["ff_context.net.2"],
}
_SINGLE_BLOCK = {
    "modulation.lin": ["norm.linear"],
    "linear1": ["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"],
    "norm.query_norm": ["attn.norm_q"],
    "norm.key_norm": ["attn.norm_k"],
    "linear2": ["proj_out"],
}
_BLOCKS = {
    "transformer_blocks": ("double_blocks", _DOUBLE_BLOCK),
    "single_transformer_blocks": ("single_blocks", _SINGLE_BLOCK),
}

_SHIFT_THEN_SCALE = "final_layer.adaLN_modulation.1."  # diffusers has the scale first
_NORM = re.compile(r"(.*\.(?:query|key)_norm)\.(scale|weight)")


def needs_translating(stored: Collection[str], wanted: Collection[str]) -> bool:
    """Whether the file has Flux's original names and the module has diffusers'.

    Goes by names alone, so it needs no diffusers, and holds for a subclass or a copy of the model.
    """
    return "img_in.weight" in stored and "img_in.weight" not in wanted and "x_embedder.weight" in wanted


def original_tensors(wanted: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What a file holds of diffusers' parameters, on the meta device."""
    originals = {}
    for original, names in _parts(wanted).items():
        like = wanted[names[0]]
        shape = (sum(len(wanted[name]) for name in names), *like.shape[1:]) if len(names) > 1 else like.shape
        originals[original] = torch.empty(shape, dtype=like.dtype, device="meta")
    return originals


def translate(tensors: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> Matched:
    """`match`, for original tensors. Packed rows stay packed, and those that keep their order stay in the map."""
    originals, parts = original_tensors(wanted), _parts(wanted)
    tensors, scales = match(with_norms_as(originals, tensors), originals)  # so errors use the file's names
    parameters: dict[str, Tensor] = {}
    for original, names in parts.items():
        tensor = tensors[original]
        if original.startswith(_SHIFT_THEN_SCALE):
            tensor = torch.cat(tensor.chunk(2)[::-1])
        runs = tensor.split([len(wanted[name]) for name in names]) if len(names) > 1 else [tensor]
        parameters.update(zip(names, runs, strict=True))
    return parameters, {name: scale for original, scale in scales.items() for name in parts[original]}


def with_norms_as(wanted: Collection[str], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Renames norms to the spelling that is `wanted`.

    Query and key norms have a `scale` in the original code and a `weight` in ComfyUI's. Files have either.
    """
    spelled = {norm[1]: name for name in wanted if (norm := _NORM.fullmatch(name)) and name not in tensors}
    return {
        spelled.get(norm[1], name) if name not in wanted and (norm := _NORM.fullmatch(name)) else name: tensor
        for name, tensor in tensors.items()
    }


def _parts(wanted: Collection[str]) -> dict[str, list[str]]:
    return dict(_locate(name, wanted) for name in wanted)


def _locate(name: str, wanted: Collection[str]) -> tuple[str, list[str]]:
    """The original tensor that holds a parameter, and all that it holds. An unknown name stands for itself."""
    theirs, ours, table, attribute = "", "", _ONCE, name.rpartition(".")[2]
    if (block := re.match(r"(\w+)\.(\d+)\.", name)) and block[1] in _BLOCKS:
        stack, table = _BLOCKS[block[1]]
        theirs, ours = f"{stack}.{block[2]}.", block[0]
    for original, parts in table.items():
        names = [f"{ours}{part}.{attribute}" for part in parts]
        if name in names and all(each in wanted for each in names):
            return f"{theirs}{original}.{'scale' if original.endswith('_norm') else attribute}", names
    return name, [name]
