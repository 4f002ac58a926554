"""Tiny diffusion models of each family, and their weights under the names of the original code."""

import re
from collections.abc import Callable
from typing import NamedTuple

import diffusers
import torch

from helpers.comfy_files import SMALL_FLUX


class Family(NamedTuple):
    model_class: str
    config: dict
    inputs: Callable[[], dict]
    # Patterns in diffusers' names, replaced in order. Tensors that get one name are joined, by their `#` numbers.
    names: dict
    swapped: str = "^$"  # the originals whose halves lie the other way round
    extras: tuple = ()  # tensors that files hold for no use of this model's


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def flux_inputs(axes=3, **more):
    places = {"img_ids": torch.arange(16.0 * axes).view(16, axes) % 4, "txt_ids": torch.zeros(7, axes)}
    return {"hidden_states": noise(1, 16, 32), "encoder_hidden_states": noise(1, 7, 96), **TIME, **places, **more}


def fused(pattern, parts, new):
    return {pattern.format(part): f"{new}#{index}." for index, part in enumerate(parts)}


TIME = {"timestep": torch.tensor([0.25])}
HEADS = {"attention_head_dim": 32, "num_attention_heads": 2}
QKV, ADDED_QKV = ("to_q", "to_k", "to_v"), ("add_q_proj", "add_k_proj", "add_v_proj")

SINGLE = r"single_transformer_blocks\.(\d+)\."
FLUX_NAMES = {
    **fused(SINGLE + r"(?:attn\.)?{}\.", (*QKV, "proj_mlp"), r"single_blocks.\1.linear1"),
    SINGLE + r"attn\.to_qkv_mlp_proj": r"single_blocks.\1.linear1",
    SINGLE + r"(proj_out|attn\.to_out)": r"single_blocks.\1.linear2",
    SINGLE + r"attn\.": r"single_blocks.\1.",
    "^transformer_blocks": "double_blocks",
    **fused(r"attn\.{}\.", QKV, "img_attn.qkv"),
    **fused(r"attn\.{}\.", ADDED_QKV, "txt_attn.qkv"),
    r"\.attn\.to_out\.0": ".img_attn.proj",
    r"\.attn\.to_add_out": ".txt_attn.proj",
    r"\.attn\.norm_added_": ".txt_attn.norm_",
    r"\.attn\.norm_": ".img_attn.norm_",
    r"norm_q\.weight": "norm.query_norm.scale",
    r"norm_k\.weight": "norm.key_norm.scale",
    r"\.ff\.": ".img_mlp.",
    r"\.ff_context\.": ".txt_mlp.",
    r"net\.0\.proj|linear_in": "0",
    r"net\.2|linear_out": "2",
    "x_embedder": "img_in",
    "context_embedder": "txt_in",
    r"time_guidance_embed\.(time|guidance)\w*": r"\1_in",
    "linear_1": "in_layer",
    "linear_2": "out_layer",
    r"(stream_modulation\w*)\.linear": r"\1.lin",
    r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
    "^proj_out": "final_layer.linear",
}

WAN = {**HEADS, "in_channels": 4, "out_channels": 4, "text_dim": 32, "ffn_dim": 96, "num_layers": 2}
WAN_NAMES = {
    r"condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"condition_embedder\.time_proj": "time_projection.1",
    r"condition_embedder\.image_embedder": "img_emb",
    **{rf"img_emb\.{old}": f"img_emb.{new}" for old, new in [("norm1", "proj.0"), ("norm2", "proj.4")]},
    **{rf"img_emb\.{old}": f"img_emb.{new}" for old, new in [("ff.net.0.proj", "proj.1"), ("ff.net.2", "proj.3")]},
    "pos_embed": "emb_pos",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    r"to_out\.0": "o",
    r"to_([qkv])": r"\1",
    r"add_([kv])_proj": r"\1_img",
    "norm_added_k": "norm_k_img",
    r"ffn\.net\.(\d)(\.proj)?": r"ffn.\1",
    "norm2": "norm3",
    "^scale_shift_table": "head.modulation",
    "scale_shift_table": "modulation",
    "^proj_out": "head.head",
}


def wan_inputs(**more):
    return {"hidden_states": noise(1, 4, 2, 4, 4), "encoder_hidden_states": noise(1, 512, 32), **TIME, **more}


LTX2 = {**HEADS, "in_channels": 32, "out_channels": 32, "cross_attention_dim": 64, "caption_channels": 32}
LTX2 |= {"audio_in_channels": 32, "audio_out_channels": 32, "audio_num_attention_heads": 2, "num_layers": 2}
LTX2 |= {"audio_attention_head_dim": 16, "audio_cross_attention_dim": 32}
LTX2_NAMES = {
    "^(audio_)?proj_in": r"\1patchify_proj",
    "^(audio_)?time_embed": r"\1adaln_single",
    "prompt_adaln": "prompt_adaln_single",
    r"av_cross_attn_(\w+_scale_shift)\.": r"av_ca_\1_adaln_single.",
    r"av_cross_attn_\w+_(.2._gate)": r"av_ca_\1_adaln_single",
    r"(video|audio)_a2v_cross_attn_scale_shift_table": r"scale_shift_table_a2v_ca_\1",
    "norm_([qk])": r"\1_norm",
}


def ltx2_inputs():
    states = {f"{kind}hidden_states": noise(1, 8, 32) for kind in ("", "audio_", "encoder_", "audio_encoder_")}
    return {
        **states,
        **TIME,
        "sigma": TIME["timestep"],
        "num_frames": 2,
        "height": 2,
        "width": 2,
        "audio_num_frames": 8,
    }


SD3_NAMES = {
    r"pos_embed\.pos_embed": "pos_embed",
    r"pos_embed\.proj": "x_embedder.proj",
    r"time_text_embed\.timestep_embedder": "t_embedder",
    r"time_text_embed\.text_embedder": "y_embedder",
    "linear_1": "mlp.0",
    "linear_2": "mlp.2",
    "transformer_blocks": "joint_blocks",
    **fused(r"(attn2?)\.{}\.", QKV, r"x_block.\1.qkv"),
    **fused(r"attn\.{}\.", ADDED_QKV, "context_block.attn.qkv"),
    r"(attn2?)\.to_out\.0": r"x_block.\1.proj",
    r"attn\.to_add_out": "context_block.attn.proj",
    r"(attn2?)\.norm_([qk])": r"x_block.\1.ln_\2",
    r"attn\.norm_added_([qk])": r"context_block.attn.ln_\1",
    r"norm1\.linear": "x_block.adaLN_modulation.1",
    r"norm1_context\.linear": "context_block.adaLN_modulation.1",
    r"\.ff\.": ".x_block.mlp.",
    r"\.ff_context\.": ".context_block.mlp.",
    r"net\.0\.proj": "fc1",
    r"net\.2": "fc2",
    r"norm_out\.linear": "final_layer.adaLN_modulation.1",
    "^proj_out": "final_layer.linear",
}

SDXL = {"block_out_channels": (32, 64), "layers_per_block": 1, "cross_attention_dim": 32, "attention_head_dim": 2}
SDXL |= {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"), "use_linear_projection": True}
SDXL |= {"up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"), "addition_embed_type": "text_time"}
SDXL |= {"addition_time_embed_dim": 8, "projection_class_embeddings_input_dim": 64}
IN_RESNETS = {"norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3"}
IN_RESNETS |= {"time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection"}
SDXL_NAMES = {
    **{rf"(resnets\.\d)\.{old}": rf"\1.{new}" for old, new in IN_RESNETS.items()},
    r"time_embedding\.linear_(\d)": lambda found: f"time_embed.{2 * int(found[1]) - 2}",
    r"add_embedding\.linear_(\d)": lambda found: f"label_emb.0.{2 * int(found[1]) - 2}",
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    r"resnets\.(\d)": r"\1.0",
    r"attentions\.(\d)": r"\1.1",
    r"down_blocks\.0\.downsamplers\.0\.conv": "input_blocks.2.0.op",
    r"up_blocks\.0\.upsamplers\.0": "output_blocks.1.2",
    r"down_blocks\.(\d)\.0": lambda found: f"input_blocks.{2 * int(found[1]) + 1}",
    r"up_blocks\.(\d)\.(\d)": lambda found: f"output_blocks.{2 * int(found[1]) + int(found[2])}",
    r"mid_block\.(\d)\.(\d)": lambda found: f"middle_block.{2 * int(found[1]) + int(found[2])}",
}

QWEN_IMAGE = {**HEADS, "in_channels": 32, "num_layers": 2, "joint_attention_dim": 96, "axes_dims_rope": (8, 12, 12)}
Z_IMAGE = {"in_channels": 8, "dim": 96, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 3, "n_kv_heads": 3}
Z_IMAGE |= {"cap_feat_dim": 64, "axes_dims": [8, 12, 12], "axes_lens": [128, 32, 32]}
FLUX_SHAPE = {
    key: value for key, value in SMALL_FLUX.items() if key not in ("pooled_projection_dim", "guidance_embeds")
}


def qwen_image_inputs(shapes):
    states = {"hidden_states": noise(1, 16, 32), "encoder_hidden_states": noise(1, 7, 96)}
    return {**states, **TIME, "img_shapes": [shapes]}


DIFFUSION = {
    "wan": Family("WanTransformer3DModel", WAN, wan_inputs, WAN_NAMES),
    "wan_from_images": Family(
        "WanTransformer3DModel",
        WAN | {"image_dim": 32, "added_kv_proj_dim": 64, "pos_embed_seq_len": 6},
        lambda: wan_inputs(encoder_hidden_states_image=noise(2, 3, 32)),
        WAN_NAMES,
    ),
    "wan_2_2": Family("WanTransformer3DModel", WAN, lambda: wan_inputs(timestep=noise(1, 8)), WAN_NAMES),
    "flux2": Family(
        "Flux2Transformer2DModel",
        FLUX_SHAPE | {"axes_dims_rope": (8, 8, 8, 8)},
        lambda: flux_inputs(4, guidance=torch.tensor([0.5])),
        FLUX_NAMES,
        "^final_layer.adaLN",
    ),
    "chroma": Family(
        "ChromaTransformer2DModel",
        FLUX_SHAPE | {"approximator_hidden_dim": 64, "approximator_layers": 2},
        flux_inputs,
        FLUX_NAMES | {r"(norms\.\d)\.weight": r"\1.scale"},
    ),
    "qwen_image": Family("QwenImageTransformer2DModel", QWEN_IMAGE, lambda: qwen_image_inputs([(1, 4, 4)]), {}),
    "qwen_image_edit": Family(
        "QwenImageTransformer2DModel",
        QWEN_IMAGE | {"zero_cond_t": True},
        lambda: qwen_image_inputs([(1, 2, 4), (1, 4, 2)]),
        {},
        extras=("__index_timestep_zero__",),
    ),
    "z_image": Family(
        "ZImageTransformer2DModel",
        Z_IMAGE,
        lambda: {"x": [noise(8, 1, 8, 8)], "t": TIME["timestep"], "cap_feats": [noise(7, 64)]},
        {r"all_(\w+)\.2-1": r"\1", **fused(r"{}\.", QKV, "qkv"), r"to_out\.0": "out", "norm_([qk])": r"\1_norm"},
        extras=("norm_final.weight",),
    ),
    "ltx2": Family(
        "LTX2VideoTransformer3DModel", LTX2, ltx2_inputs, LTX2_NAMES, extras=("video_embeddings_connector.registers",)
    ),
    "ltx2_3": Family(
        "LTX2VideoTransformer3DModel",
        LTX2 | dict.fromkeys(("gated_attn", "cross_attn_mod", "audio_gated_attn", "audio_cross_attn_mod"), True),
        ltx2_inputs,
        LTX2_NAMES,
    ),
    "sd3": Family(
        "SD3Transformer2DModel",
        {**HEADS, "num_layers": 2, "joint_attention_dim": 96, "caption_projection_dim": 64, "pooled_projection_dim": 32}
        | {"pos_embed_max_size": 8, "dual_attention_layers": (0,), "qk_norm": "rms_norm"},
        lambda: (
            {"hidden_states": noise(1, 16, 8, 8), "encoder_hidden_states": noise(1, 7, 96), **TIME}
            | {"pooled_projections": noise(1, 32)}
        ),
        SD3_NAMES,
        r"^(final_layer|joint_blocks\.1\.context_block)\.adaLN",
    ),
    "sdxl": Family(
        "UNet2DConditionModel",
        SDXL,
        lambda: (
            {"sample": noise(1, 4, 8, 8), "encoder_hidden_states": noise(1, 7, 32), **TIME}
            | {"added_cond_kwargs": {"text_embeds": noise(1, 16), "time_ids": noise(1, 6)}}
        ),
        SDXL_NAMES,
    ),
}


def build(name, **changes):
    return getattr(diffusers, DIFFUSION[name].model_class)(**DIFFUSION[name].config | changes).eval()


def dense_model(name):
    """A random model whose matrices Q8_0 holds exactly."""
    torch.manual_seed(0)
    model = build(name).requires_grad_(False)
    for weight in model.state_dict().values():
        if weight.dim() > 1:
            weight.copy_(torch.randint(-1, 2, weight.shape) * 127 / 1024)
        else:
            weight.normal_(0.5, 0.25)
    return model


def original_weights(name, model):
    family, parts = DIFFUSION[name], {}
    for key, weight in model.state_dict().items():
        for pattern, new in family.names.items():
            key = re.sub(pattern, new, key)
        parts.setdefault(re.sub(r"#\d", "", key), {})[key] = weight
    weights = {key: torch.cat([each[part] for part in sorted(each)]) for key, each in parts.items()}
    weights |= {key: torch.cat(each.chunk(2)[::-1]) for key, each in weights.items() if re.search(family.swapped, key)}
    return weights | {key: torch.ones(0 if key.startswith("__") else 8) for key in family.extras}


@torch.no_grad()
def denoise(name, model):
    outputs = model(**DIFFUSION[name].inputs(), return_dict=False)
    return torch.cat([each.flatten() for output in outputs for each in output])
