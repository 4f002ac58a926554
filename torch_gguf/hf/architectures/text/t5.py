"""T5, with and without its decoder."""

from dataclasses import replace

import torch

from torch_gguf.hf.architectures import common
from torch_gguf.hf.architectures.keys import Draft, Fixed, Idle, Key, LayerCount, Revealed
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture, Layout, Table, in_layers, marked, stored_as
from torch_gguf.hf.architectures.transforms import Config, Recoded
from torch_gguf.nn.assembled import dense


def _attention(sublayer: int, module: str, stem: str) -> Table:
    names = {f"{module}.{part}": f"{stem}_{part}" for part in "qkvo"}
    names |= {f"{module}.relative_attention_bias": f"{stem}_rel_b", "layer_norm": f"{stem}_norm"}
    return {f"layer.{sublayer}.{name}": tensor for name, tensor in names.items()}


def _stack(path: str, prefix: str, cross_attention: Table) -> dict[str, str | Layout]:
    mlp = {"wi": "ffn_up", "wi_0": "ffn_gate", "wi_1": "ffn_up", "wo": "ffn_down"}
    last = f"layer.{2 if cross_attention else 1}"
    layer = {**_attention(0, "SelfAttention", "attn"), **cross_attention, f"{last}.layer_norm": "ffn_norm"}
    layer |= {f"{last}.DenseReluDense.{name}": stem for name, stem in mlp.items()}
    return {f"{path}.final_layer_norm": f"{prefix}.output_norm", **in_layers(layer, f"{path}.block", f"{prefix}.blk")}


def _is_scaled(config: Config) -> bool:
    return bool(getattr(config, "scale_decoder_outputs", config.tie_word_embeddings))


class _ScaledOutput:
    """Whether T5 scales the decoder's output.

    The first T5 scales its output to reuse the embedding. Some files hold a copy of that, in another format.
    """

    def read(self, file: Contents, config: Config) -> None:
        embedding, head = file.tensors["token_embd.weight"], file.tensors.get("output.weight")
        if head is not None and head.shape == embedding.shape:
            ours, theirs = (dense(matrix[:64], None, torch.float32).flatten() for matrix in (embedding, head))
            config.tie_word_embeddings = bool(torch.cosine_similarity(ours, theirs, dim=0) > 0.95)

    def write(self, config: Config, file: Draft) -> None:
        if "output.weight" not in file.tensors and not getattr(config, "scale_decoder_outputs", True):
            raise ValueError("a t5 file cannot express a tied head whose input is not scaled")


T5_ENCODER = Architecture(
    "t5encoder",
    "T5EncoderModel",
    (
        LayerCount(prefix="enc.blk"),
        common.WIDTH,
        common.HEADS,
        common.NO_KV_HEADS,
        *common.FREE_HEAD_SIZE,
        Key("feed_forward_length", "d_ff"),
        replace(common.RMS_EPSILON, attribute="layer_norm_epsilon"),
        Key("attention.relative_buckets_count", "relative_attention_num_buckets"),
        Idle("attention.layer_norm_epsilon"),
        Idle("context_length", 512),  # relative positions have no limit
        Fixed(relative_attention_max_distance=128),
        Revealed(feed_forward_proj=lambda file, c: "gated-gelu" if file.has("enc.blk.{}.ffn_gate.weight") else "relu"),
    ),
    {"shared": "token_embd", **_stack("encoder", "enc", {})},
    spare=("output.weight",),
    bypassed=lambda config: ("token_embd",),  # Each stack has a module of its own for it.
    overflows_float16=True,
)

T5 = Architecture(
    "t5",
    "T5ForConditionalGeneration",
    (
        *T5_ENCODER.settings,
        LayerCount(
            "decoder_block_count", "num_decoder_layers", default=lambda c: c.num_hidden_layers, prefix="dec.blk"
        ),
        Key("decoder_start_token_id", "decoder_start_token_id", default=0),
        _ScaledOutput(),
    ),
    {
        **T5_ENCODER.modules,
        **_stack("decoder", "dec", _attention(1, "EncDecAttention", "cross_attn")),
        "lm_head": "output",
    },
    spare=("dec.blk.{}.cross_attn_rel_b.weight",),
    bypassed=T5_ENCODER.bypassed,
    suits=lambda config: not _is_scaled(config),
    overflows_float16=True,
)


def _every_layer_has_positions(file: Contents) -> bool:
    return file.has("enc.blk.1.attn_rel_b.weight") or file.has("dec.blk.1.attn_rel_b.weight")


UMT5_ENCODER = replace(T5_ENCODER, model_class="UMT5EncoderModel", applies=_every_layer_has_positions)
# Older versions of the class scale the output even for a head of its own.
UMT5 = replace(T5, model_class="UMT5ForConditionalGeneration", applies=_every_layer_has_positions, since="5.24")

# llama.cpp never scales the decoder's output, so the last norm takes the factor in.
_WITH_SCALE = Recoded(lambda stored: stored * len(stored) ** 0.5, lambda weight, c: weight * len(weight) ** -0.5)
_SCALED = tuple(
    marked(
        each,
        f"scaled {each.model_class}",
        settings=(*each.settings, Revealed(tie_word_embeddings=lambda file, c: True)),
        modules={**each.modules, "decoder.final_layer_norm": stored_as("dec.output_norm", _WITH_SCALE)},
        suits=_is_scaled,
    )
    for each in (UMT5, T5)
)

ARCHITECTURES = (UMT5_ENCODER, T5_ENCODER, *_SCALED, UMT5, T5)
