"""Attention over the keys that an indexer picks: GLM-5, GLM-5-Next, and DeepSeek V3.2 and V4."""

from dataclasses import replace
from typing import Any

from torch_gguf.hf.architectures import common, routing
from torch_gguf.hf.architectures.keys import Choice, Draft, Fixed, Idle, Implied, Key, LayerPattern, Number, Revealed
from torch_gguf.hf.architectures.rotary import Rope
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture, Table, in_layers, stored_as
from torch_gguf.hf.architectures.text import deepseek, kimi
from torch_gguf.hf.architectures.transforms import UNPACKED, Config, Indices

_INDEXER = (
    Key("attention.indexer.head_count", "index_n_heads"),
    Key("attention.indexer.key_length", "index_head_dim"),
    Key("attention.indexer.top_k", "index_topk"),
)
_INDEXER_NAMES = {
    "self_attn.indexer.wq_b": "indexer.attn_q_b",
    "self_attn.indexer.wk": "indexer.attn_k",
    "self_attn.indexer.k_norm": "indexer.k_norm",
    "self_attn.indexer.weights_proj": "indexer.proj",
}
_OF_LAYERS_THAT_SHARE = (*(f"blk.{{}}.{stem}.weight" for stem in _INDEXER_NAMES.values()), "blk.{}.indexer.k_norm.bias")


class _SharedIndexers(LayerPattern):
    """Which layers have their own indexer for sparse attention, and which reuse the previous layer's choice."""

    def read(self, file: Contents, config: Config) -> None:
        super().read(file, config)
        if self.name not in file and config.max_position_embeddings >= 2**20:  # GLM-5.2's first files
            layers = range(config.num_hidden_layers)
            config.indexer_types = [self.unusual if max(layer - 2, 0) % 4 else self.usual for layer in layers]


_GLM = (
    *_INDEXER,
    _SharedIndexers("attention.indexer.types", 0, "full", "shared", "indexer_types"),
    routing.MlpKinds(),
)

GLM_DSA = replace(
    deepseek.DEEPSEEK_V3,
    name="glm-dsa",
    model_class="GlmMoeDsaForCausalLM",
    settings=(*deepseek.DEEPSEEK_V3.settings, *_GLM),
    modules={**deepseek.DEEPSEEK_V3.modules, **in_layers(_INDEXER_NAMES)},
    applies=lambda file: True,
    spare=(*deepseek.DEEPSEEK_V3.spare, *_OF_LAYERS_THAT_SHARE),
    unadapted=(*deepseek.DEEPSEEK_V3.unadapted, *_INDEXER_NAMES.values()),
    since="5.27",
)

DEEPSEEK_V32 = replace(
    GLM_DSA,
    name="deepseek32",
    model_class="DeepseekV32ForCausalLM",
    settings=(*deepseek.DEEPSEEK_V3.settings, *_INDEXER, routing.MlpKinds()),
    spare=deepseek.DEEPSEEK_V3.spare,
)

# Several residual streams, which each sublayer mixes.
_STREAMS = (
    Key("hyper_connection.count", "hc_mult"),
    Key("hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters"),
    Key("hyper_connection.epsilon", "hc_eps", float),
    Key("swiglu_clamp_exp", "swiglu_limit", float),
    Implied("swiglu_clamp_shexp", lambda c: float(c.swiglu_limit)),
)
_MIXING = ("fn", "base", "scale")
_STREAM_NAMES: Table = {
    f"{where}_hc.{part}": stored_as(f"hc_{where}_{part}.weight", UNPACKED)
    for where in ("attn", "ffn")
    for part in _MIXING
}


_GLM5_NEXT_LAYER: Table = {
    **kimi.DELTA_ATTENTION,
    "self_attn.indexer.index_kpool_compress_ape": stored_as("indexer_compressor_ape.weight", UNPACKED),
    "self_attn.indexer.index_kpool_compress_gate": stored_as("indexer_compressor_gate.weight", UNPACKED),
    **_STREAM_NAMES,
}

GLM5_NEXT = Architecture(
    "glm5-next",
    "Glm5NextForConditionalGeneration",  # There is no class with a head for text alone.
    (
        *common.TRUNK,
        *common.SWIGLU,
        Key("attention.q_lora_rank", "q_lora_rank"),
        Key("attention.kv_lora_rank", "kv_lora_rank"),
        kimi.DeltaOrLatent("indexed_attention"),
        *deepseek.SIGMOID_ROUTING,
        *_GLM,
        *_STREAMS,
        Key("attention.indexer.kpool", "index_kpool"),
        Key("attention.indexer.kpool_select_tail", "index_kpool_always_select_tail", bool, True),
        *kimi.DELTA_SIZES,
        Number("kda.gate_lower_bound", "linear_lower_bound"),
        Idle("attention.layer_norm_epsilon", 1e-6),  # of the indexer's norm
        Fixed(attention_bias=False),
    ),
    common.beside_towers({**GLM_DSA.modules, **in_layers(_GLM5_NEXT_LAYER)}),
    other_configs={"vision_config": {"depth": 0, "hidden_size": 32, "num_heads": 1, "out_hidden_size": 32}},
    adjust=common.text_alone("visual"),
    spare=GLM_DSA.spare,
    unadapted=(*GLM_DSA.unadapted, *kimi.KIMI_LINEAR.unadapted),
    since="5.27",
)


_BY_RATIO = {0: "sliding_attention", 4: "compressed_sparse_attention", 128: "heavily_compressed_attention"}


class _CompressedLayers:
    """Each layer's KV compression ratio, and how many layers choose experts by a hash of the token's id."""

    _RATIOS, _HASHED = "attention.compress_ratios", "hash_layer_count"

    def read(self, file: Contents, config: Config) -> None:
        ratios, layers = file.list_of(self._RATIOS, int), config.num_hidden_layers
        # The checkpoints add a zero for each prediction layer, which the converter keeps even without that layer.
        ratios = file.of_layers(self._RATIOS, ratios if any(ratios[layers:]) else ratios[:layers], layers)
        hashed = file.get(self._HASHED, int, 0)
        if set(ratios) - _BY_RATIO.keys():
            raise file.error(self._RATIOS, f"may hold only {list(_BY_RATIO)}")
        config.layer_types = [_BY_RATIO[ratio] for ratio in ratios]
        config.mlp_layer_types = ["hash_moe" if layer < hashed else "moe" for layer in range(len(ratios))]

    def write(self, config: Config, file: Draft) -> None:
        file.keys[self._RATIOS] = ratios = [config.compress_rates.get(kind, 0) for kind in config.layer_types]
        file.keys[self._HASHED] = hashed = config.mlp_layer_types.count("hash_moe")
        if list(map(_BY_RATIO.get, ratios)) != config.layer_types or "hash_moe" in config.mlp_layer_types[hashed:]:
            raise ValueError("a deepseek4 file cannot express these compress_rates or mlp_layer_types")


class _TwoRopes(Rope):
    """DeepSeek V4's two RoPEs. Layers that compress have their own base, and YaRN with no attention factor."""

    _BASE = "attention.compress_rope_freq_base"

    def read(self, file: Contents, config: Config) -> None:
        super().read(file, config)
        config.partial_rotary_factor = config.rope_parameters["main"]["partial_rotary_factor"]
        config.rope_theta, config.compress_rope_theta = (each["rope_theta"] for each in config.rope_parameters.values())

    def read_own(self, file: Contents, parameters: dict[str, Any]) -> dict[str, Any]:
        main = {key: parameters[key] for key in ("rope_theta", "partial_rotary_factor")} | {"rope_type": "default"}
        return {"main": main, "compress": parameters | {"rope_theta": file.positive(self._BASE, float)}}

    def write_own(self, parameters: dict[str, Any], file: Draft) -> dict[str, Any]:
        scaled = dict(parameters["compress"])
        if scaled.pop("attention_factor", 1) != 1 or parameters["main"]["rope_type"] != "default":
            raise ValueError(f"a deepseek4 file cannot express the RoPE parameters {parameters}")
        file.keys[self._BASE] = float(scaled["rope_theta"])
        return scaled | {"rope_theta": parameters["main"]["rope_theta"]}


def _compressor(path: str, stem: str) -> Table:
    names = {"kv_proj": f"{stem}_kv", "gate_proj": f"{stem}_gate", "kv_norm": f"{stem}_norm"}
    table: Table = {**names, "position_bias": stored_as(f"{stem}_ape.weight", UNPACKED)}
    return {f"self_attn.{path}.{name}": entry for name, entry in table.items()}


DEEPSEEK_V4 = Architecture(
    "deepseek4",
    "DeepseekV4ForCausalLM",
    (
        *common.DECODER,
        common.RMS_EPSILON,
        common.SILU,
        common.WINDOW,
        *common.expert_counts("n_routed_experts"),
        *_INDEXER,
        *_STREAMS,
        _CompressedLayers(),
        _TwoRopes(partial=True, yarn={"attention_factor": 1.0}),
        Key("attention.q_lora_rank", "q_lora_rank"),
        Key("attention.output_group_count", "o_groups"),
        Key("attention.output_lora_rank", "o_lora_rank"),
        routing.EXPERT_WIDTH,
        Key("expert_weights_scale", "routed_scaling_factor", float),
        # The class computes with these three, whatever its config says.
        Idle("attention.head_count_kv", 1),
        routing.ONE_SHARED_EXPERT,
        routing.ALWAYS_NORMALIZED,
        Choice("expert_gating_func", "scoring_func", {"sqrtsoftplus": 4, "sigmoid": 2, "softmax": 1}),
        Idle("embedding_length_out", lambda c: c.hidden_size * c.hc_mult),
        Revealed(num_nextn_predict_layers=lambda file, c: 0),
    ),
    common.decoder(
        routing.MIXTURE,
        _STREAM_NAMES,
        _compressor("compressor", "attn_compressor"),
        _compressor("compressor.indexer", "indexer_compressor"),
        {
            "self_attn.sinks": "attn_sinks.weight",
            "self_attn.q_a_proj": "attn_q_a",
            "self_attn.q_a_norm": "attn_q_a_norm",
            "self_attn.q_b_proj": "attn_q_b",
            "self_attn.kv_proj": "attn_kv",
            "self_attn.kv_norm": "attn_kv_a_norm",
            "self_attn.o_a_proj": "attn_output_a",
            "self_attn.o_b_proj": "attn_output_b",
            "self_attn.compressor.indexer.q_b_proj": "indexer.attn_q_b",
            "self_attn.compressor.indexer.scorer.weights_proj": "indexer.proj",
            "mlp.gate.tid2eid": stored_as("ffn_gate_tid2eid.weight", Indices()),
        },
    )
    | {f"model.hc_head.hc_{part}": stored_as(f"output_hc_{part}.weight", UNPACKED) for part in _MIXING},
    spare=("blk.{}.exp_probs_b_vl.bias",),  # for images
    unadapted=("attn_output_a", "output"),
    since="5.27",
)

ARCHITECTURES = (GLM_DSA, DEEPSEEK_V32, GLM5_NEXT, DEEPSEEK_V4)
