"""MiniMax-M2, and MiniMax-M3, which attends to the blocks of keys that an indexer picks."""

from dataclasses import replace

from torch_gguf.hf.architectures import common, routing
from torch_gguf.hf.architectures.common import decoder
from torch_gguf.hf.architectures.heads import FULL
from torch_gguf.hf.architectures.keys import Fixed, Implied, Key, LayerPattern, Revealed
from torch_gguf.hf.architectures.multiples import Product
from torch_gguf.hf.architectures.rotary import Rope
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture, Layout
from torch_gguf.hf.architectures.transforms import Config

_SETTINGS = (
    *common.DECODER,
    common.RMS_EPSILON,
    common.SILU,
    Rope(partial=True),
    *common.expert_counts("num_local_experts"),
    routing.BY_SIGMOID,
    routing.ALWAYS_NORMALIZED,
)

MINIMAX_M2 = Architecture(
    "minimax-m2",
    "MiniMaxM2ForCausalLM",
    (*_SETTINGS, common.FEED_FORWARD, Implied(routing.EXPERT_WIDTH.name, lambda c: c.intermediate_size)),
    decoder({"mlp.e_score_correction_bias": "exp_probs_b.bias"}),
)


class _IndexedLayers(LayerPattern):
    """Which layers have sparse attention. If the file does not say, those with experts do."""

    def read(self, file: Contents, config: Config) -> None:
        super().read(file, config)
        if self.name not in file:
            config.layer_types = [self.usual if kind == "sparse" else FULL for kind in config.mlp_layer_types]


_INDEXER = {"head_count": "n_heads", "key_length": "head_dim", "top_k": "topk_blocks", "block_size": "block_size"}

MINIMAX_M3 = Architecture(
    "minimax-m3",
    "MiniMaxM3VLForCausalLM",
    (
        *_SETTINGS,
        replace(common.FEED_FORWARD, attribute="dense_intermediate_size"),
        replace(routing.EXPERT_WIDTH, attribute="intermediate_size"),
        routing.MlpKinds(),
        routing.routed_scale(),
        Product("expert_shared_count", "shared_intermediate_size", "intermediate_size"),
        _IndexedLayers("attention.indexer.types", 0, "indexed_attention"),
        *(Key(f"attention.indexer.{key}", f"index_{attribute}") for key, attribute in _INDEXER.items()),
        Key("attention.indexer.local_blocks", "index_local_blocks", default=0),
        Revealed(rotary_dim=lambda file, c: int(c.head_dim * c.rope_parameters["partial_rotary_factor"])),
        Fixed(swiglu_alpha=1.702, swiglu_limit=7.0),
    ),
    common.with_shifted_norms(
        decoder(
            routing.MIXTURE,
            {f"self_attn.indexer.{name}": f"indexer.{name}" for name in ("q_proj", "k_proj", "q_norm", "k_norm")},
            {
                "mlp.gate_up_proj": Layout(("ffn_gate", "ffn_up")),
                "mlp.shared_experts.gate_up_proj": Layout(("ffn_gate_shexp", "ffn_up_shexp")),
            },
        )
    ),
    since="5.27",
)

ARCHITECTURES = (MINIMAX_M2, MINIMAX_M3)
