"""Llama 4, whose attention goes by chunks and whose router scales the experts' input."""

from torch_gguf.hf.architectures import common
from torch_gguf.hf.architectures.keys import Draft, Fixed, Key, LayerPattern
from torch_gguf.hf.architectures.rotary import Rope
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture, Layout, stored_as
from torch_gguf.hf.architectures.transforms import TRANSPOSED, Config, Cut

_CHUNK = 8192


class _Layers:
    """Which layers have experts, and which have chunked attention. A window of zero means that none is chunked."""

    _STEP = "interleave_moe_layer_step"

    def read(self, file: Contents, config: Config) -> None:
        config.interleave_moe_layer_step = step = file.get(self._STEP, int)
        config.moe_layers = self._with_experts(config, step)
        is_chunked = file.optional("attention.sliding_window", int) != 0
        rotation = LayerPattern("attention.rope_pattern", 4 * is_chunked, 1, 0, "no_rope_layers")
        rotation.read(file, config)
        kinds = ["full_attention", "chunked_attention" if is_chunked else "full_attention"]
        config.layer_types = [kinds[rotates] for rotates in config.no_rope_layers]
        config.attention_chunk_size = file.positive("attention.chunk_size", int, _CHUNK)
        config.use_qk_norm = file.get("use_qk_norm", bool, config.num_local_experts != 128)  # Maverick has none.

    def write(self, config: Config, file: Draft) -> None:
        file.keys[self._STEP] = step = config.interleave_moe_layer_step if config.moe_layers else 0
        file.keys["attention.rope_pattern"] = rotates = list(map(bool, config.no_rope_layers))
        chunked = [kind == "chunked_attention" for kind in config.layer_types]
        if config.moe_layers != self._with_experts(config, step) or (any(chunked) and chunked != rotates):
            raise ValueError("a llama4 file cannot express these moe_layers or layer_types")
        if not any(chunked):
            file.keys["attention.sliding_window"] = 0
        # These two are Ollama's keys.
        file.keys["attention.chunk_size"] = config.attention_chunk_size or _CHUNK
        file.keys["use_qk_norm"] = config.use_qk_norm

    def _with_experts(self, config: Config, step: int) -> list[int]:
        return list(range(step - 1, config.num_hidden_layers, step)) if step > 0 else []


LLAMA4 = Architecture(
    "llama4",
    "Llama4ForCausalLM",
    (
        *common.DECODER,
        common.RMS_EPSILON,
        common.SILU,
        common.ATTENTION_BIAS,
        Rope(),
        Key("feed_forward_length", "intermediate_size_mlp"),
        Key("expert_feed_forward_length", "intermediate_size"),
        Key("expert_count", "num_local_experts", default=0),
        Key("expert_used_count", "num_experts_per_tok", default=0),
        _Layers(),
        Fixed(attn_temperature_tuning=True, floor_scale=_CHUNK, attn_scale=0.1),
    ),
    common.decoder(
        common.gated_mlp("feed_forward"),
        common.gated_mlp("feed_forward.shared_expert", "_shexp"),
        {
            "feed_forward.router": "ffn_gate_inp",
            "feed_forward.experts.gate_up_proj": Layout(
                ("ffn_gate_exps.weight", "ffn_up_exps.weight"), (TRANSPOSED,), Cut(dim=1)
            ),
            "feed_forward.experts.down_proj": stored_as("ffn_down_exps.weight", TRANSPOSED),
        },
    ),
)

ARCHITECTURES = (LLAMA4,)
