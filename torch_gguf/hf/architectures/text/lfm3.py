"""LFM3: LFM2's short convolutions, beside gated attention with and without a window."""

from torch_gguf.hf.architectures import common
from torch_gguf.hf.architectures.heads import FULL, SLIDING
from torch_gguf.hf.architectures.keys import Draft, Revealed
from torch_gguf.hf.architectures.rotary import ProportionalRope
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture, in_layers
from torch_gguf.hf.architectures.text import hybrid
from torch_gguf.hf.architectures.transforms import Config


class _WindowsAmongConvolutions:
    _PATTERN = "attention.sliding_window_pattern"

    def read(self, file: Contents, config: Config) -> None:
        kinds = zip(config.layer_types, file.per_layer(self._PATTERN, config.num_hidden_layers), strict=True)
        config.layer_types = [SLIDING if slides and kind == FULL else kind for kind, slides in kinds]

    def write(self, config: Config, file: Draft) -> None:
        file.keys[self._PATTERN] = [kind == SLIDING for kind in config.layer_types]


LFM3 = Architecture(
    "lfm3",
    "Lfm3ForCausalLM",
    (
        *hybrid.CONVOLUTIONS,
        _WindowsAmongConvolutions(),
        ProportionalRope(),
        common.WINDOW,
        common.FEED_FORWARD,
        common.ATTENTION_BIAS,
        Revealed(use_sandwich_norm="blk.{}.post_ffw_norm.weight", use_attention_gate="blk.{}.attn_gate.weight"),
    ),
    {
        **hybrid.LFM2.modules,
        **in_layers(
            {
                "self_attn.g_proj": "attn_gate",
                "post_operator_norm": "post_attention_norm",
                "post_ffn_norm": "post_ffw_norm",
            }
        ),
        "model.embedding_norm": "output_norm",
    },
    since="5.27",
)

ARCHITECTURES = (LFM3,)
