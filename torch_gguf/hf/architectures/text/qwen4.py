"""Qwen4's experimental model: Qwen3.5 with several residual streams, an indexer and embeddings of hashed n-grams."""

from dataclasses import replace
from typing import Any

import torch

from torch_gguf.file.values import ValueType, remember_type
from torch_gguf.hf.architectures.keys import Draft, Fixed, Key, LayerPattern
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Layout, Table, in_layers, stored_as
from torch_gguf.hf.architectures.text.qwen import QWEN35_MOE
from torch_gguf.hf.architectures.transforms import DEPTHWISE_KERNEL, PLUS_ONE, Config, Cut
from torch_gguf.sources.tables import TABLE

_RATIOS = "attention.compress_ratios"
IMAGE_TOKEN_KEY = "ple.image_token_id"  # which llama.cpp hashes for an image, since it has only its embeddings
_SIZES = (
    Key("ple.ngram_size", "ngram_size"),
    Key("ple.heads_per_ngram", "heads_per_ngram"),
    Key("ple.conv_kernel", "ple_conv_kernel_size"),
)


class _Indexer:
    """The indexer's compression ratio, which a file repeats for each layer."""

    def read(self, file: Contents, config: Config) -> None:
        ratios = file.per_layer(_RATIOS, config.num_hidden_layers)
        config.indexer_compress_ratio = max(ratios)
        if ratios != self._ratios(config) or max(ratios) < 1:
            raise file.error(
                _RATIOS, "must hold one positive number, in the layers with attention; convert the model again"
            )

    def write(self, config: Config, file: Draft) -> None:
        file.keys[_RATIOS] = self._ratios(config)

    def _ratios(self, config: Config) -> list[int]:
        return [config.indexer_compress_ratio * (kind != "linear_attention") for kind in config.layer_types]


class _HashedNgrams:
    """The settings of the hashed n-gram embeddings, with the multipliers that the class would draw from a seed."""

    def read(self, file: Contents, config: Config) -> None:
        config.ple_layer_ids = [layer + 1 for layer in file.list_of("ple.layers", int, [])]
        if not config.ple_layer_ids:
            return
        for key in _SIZES:
            key.read(file, config)
        sizes, rows = file.list_of("ple.head_vocab_sizes", int), file.rows(TABLE, 1)
        config.ple_embed_dim = len(sizes) * file.positive("embedding_length_per_layer_input", int)
        config.ngram_vocab_size_base, config.make_ngram_vocab_size_divisible_by = min(sizes, default=1), rows
        config.ple_layer_multipliers = list(file.list_of("ple.layer_multipliers", int))
        config.eos_token_id = config.ple_eos_token_id = file.get("ple.eos_token_id", int)
        if (image := file.optional(IMAGE_TOKEN_KEY, int)) is not None:
            config.ple_image_token_id = image
        if file.list_of("ple.head_offsets", int) != [sum(sizes[:head]) for head in range(len(sizes))]:
            raise file.error("ple.head_offsets", "does not put the heads' rows one after another")

    def write(self, config: Config, file: Draft) -> None:
        if not config.ple_layer_ids:
            return
        if len(config.ple_layer_ids) > 1:
            raise ValueError("a qwen4exp file has n-gram embeddings in one layer at most")
        from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextNGramEmbedding

        with torch.device("meta"):
            ngrams: Any = Qwen4ExpTextNGramEmbedding(config, config.ple_embed_dim, 0)
        # The multipliers need a real module. With no width, its table of 200 GB takes no memory.
        multipliers = Qwen4ExpTextNGramEmbedding(config, 0, 0).layer_multipliers.tolist()
        for key in _SIZES:
            key.write(config, file)
        lists = {"head_vocab_sizes": ngrams.head_vocab_sizes, "head_offsets": ngrams.head_offsets}
        lists["layer_multipliers"] = getattr(config, "ple_layer_multipliers", multipliers)
        file.keys.update({f"ple.{key}": remember_type(list(values), ValueType.UINT64) for key, values in lists.items()})
        file.keys["ple.layers"] = [config.ple_layer_ids[0] - 1]
        file.keys["ple.eos_token_id"] = getattr(config, "ple_eos_token_id", ngrams.eos_token_id)
        if (image := getattr(config, "ple_image_token_id", None)) is not None:
            file.keys[IMAGE_TOKEN_KEY] = image
        file.keys["embedding_length_per_layer_input"] = file.tensors[TABLE].shape[1]


def _set_hash(model: Any) -> None:
    """Fills the n-gram hash's buffers from the config, since a file holds them as keys and not as tensors."""
    config, text = model.config.get_text_config(), getattr(model.base_model, "language_model", model.base_model)
    for layer in config.ple_layer_ids:
        ngrams = text.layers[layer - 1].ple.ple_embedding
        ngrams.eos_token_id = getattr(config, "ple_eos_token_id", ngrams.eos_token_id)
        constants = {"ngram_heads_vocab_sizes": ngrams.head_vocab_sizes, "ngram_heads_offsets": ngrams.head_offsets}
        for name, values in (constants | {"layer_multipliers": getattr(config, "ple_layer_multipliers", [])}).items():
            ngrams.register_buffer(name, torch.tensor(values, device=getattr(ngrams, name).device), persistent=False)


def _streams(path: str, stem: str) -> Table:
    names = {"input_mix_weight_down": "down", "input_mix_weight_up": "up", "block_inject_weight": "inject"}
    norm = {f"{path}.hc_norm": stored_as(f"{stem}_norm", PLUS_ONE)}
    return {**norm, **{f"{path}.{name}": f"{stem}_{part}" for name, part in names.items()}}


_LAYER: Table = {
    **_streams("attn_hyper_connection", "hc_attn"),
    **_streams("mlp_hyper_connection", "hc_ffn"),
    **{f"ple.norm_{part}": stored_as(f"ple_norm_{part}", PLUS_ONE) for part in ("key", "query", "conv")},
    **{f"self_attn.indexer.{part}_layernorm": stored_as(f"indexer.{part}_norm", PLUS_ONE) for part in "qk"},
    "self_attn.indexer.index_qk_proj": Layout(
        ("indexer.q_proj", "indexer.k_proj"),
        cut=Cut(lambda c: [n * c.indexer_head_dim for n in (c.indexer_n_heads, 1)]),
    ),
    "ple.key_proj": "ple_key",
    "ple.value_proj": "ple_value",
    "ple.conv1d": stored_as("ple_conv1d", DEPTHWISE_KERNEL),
}

QWEN4_EXP = replace(
    QWEN35_MOE,
    name="qwen4exp",
    model_class="Qwen4ExpForCausalLM",
    settings=(
        *(
            replace(each, unusual="indexed_attention") if isinstance(each, LayerPattern) else each
            for each in QWEN35_MOE.settings
        ),
        Key("hyper_connection.count", "hc_count"),
        Key("hyper_connection.low_rank", "hc_lowrank"),
        Key("attention.indexer.head_count", "indexer_n_heads"),
        Key("attention.indexer.key_length", "indexer_head_dim"),
        Key("attention.indexer.top_k", "indexer_budget"),
        _Indexer(),
        _HashedNgrams(),
        Fixed(indexer_kv_heads=1, output_gate_type="sigmoid", norm_topk_prob=True),
    ),
    modules={
        **QWEN35_MOE.modules,
        **in_layers(_LAYER),
        **_streams("model.hyper_connection_mixer", "output_hc"),
        "model.layers.{}.ple.ple_embedding.ngram_embedding": TABLE.removesuffix(".weight"),
    },
    adjust=_set_hash,
    adjusts_any_class=True,
    since="5.27",
)

ARCHITECTURES = (QWEN4_EXP,)
