"""EmbeddingGemma 1 and 2, which are Gemma 3 and Gemma 4 with attention in both directions."""

from dataclasses import replace
from typing import Any

from torch_gguf.hf.architectures import common
from torch_gguf.hf.architectures.common import ATTENTION_BIAS, SANDWICH_NORMS, decoder, sliding_layers
from torch_gguf.hf.architectures.keys import Draft, Fixed, Implied, Key
from torch_gguf.hf.architectures.multiples import Multiple
from torch_gguf.hf.architectures.rotary import RopeByLayerType, head_size
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture
from torch_gguf.hf.architectures.text.gemma import GELU, GEMMA3, PER_LAYER_BLOCK, HeadsByLayerType
from torch_gguf.hf.architectures.transforms import Config


class _WindowOnBothSides:
    """The window of bidirectional attention. A file has its whole width, and a config its reach each way."""

    def read(self, file: Contents, config: Config) -> None:
        common.WINDOW.read(file, config)

    def write(self, config: Config, file: Draft) -> None:
        reach = config.sliding_window
        as_kept = type(config)(sliding_window=2 * reach, use_bidirectional_attention=True).sliding_window
        file.keys[common.WINDOW.name] = 2 * (2 * reach - as_kept)  # Some versions of the class add one.


def _name_itself_model(model: Any) -> None:
    """Makes `model.model` give the hidden states, as it does in every other Gemma."""
    vars(model)["model"] = model


GEMMA_EMBEDDING = replace(
    GEMMA3,
    name="gemma-embedding",
    model_class="Gemma3TextModel",
    settings=(
        *common.DENSE_DECODER,
        GELU,
        RopeByLayerType(local_theta=10000.0),
        _WindowOnBothSides(),
        sliding_layers(6),
        Implied("attention.causal", False),
        Fixed(query_pre_attn_scalar=head_size, attn_logit_softcapping=None, use_bidirectional_attention=True),
    ),
    modules=common.headless(GEMMA3.modules),
    suits=lambda config: config.use_bidirectional_attention,
    adjust=_name_itself_model,
)


def _global_head_size(config: Config) -> int:
    return getattr(config, "global_head_dim", None) or config.per_layer_config[config.num_hidden_layers - 1].head_dim


GEMMA_EMBEDDING2 = Architecture(
    "gemma-embedding2",
    "EmbeddingGemma2TextModel",
    (
        *common.TRUNK,
        common.FEED_FORWARD,
        common.RMS_EPSILON,
        ATTENTION_BIAS,
        GELU,
        Multiple(common.WINDOW.name, "sliding_window", 2),  # The class counts one side of it.
        sliding_layers(6),
        HeadsByLayerType(),
        RopeByLayerType(size=_global_head_size, local_theta=10000.0),
        Key("embedding_length_per_layer_input", "hidden_size_per_layer_input"),
        Key("embedding_length_out", "embedding_dim"),
        Implied("attention.causal", False),
    ),
    common.headless(
        decoder(
            SANDWICH_NORMS,
            {f"ple_block.{name}": stem for name, stem in PER_LAYER_BLOCK.items()},
            {"layer_scalar": "layer_output_scale.weight"},
        )
    )
    | {
        "ple.per_layer_model_projection": "per_layer_model_proj",
        "ple.per_layer_projection_norm": "per_layer_proj_norm",
        "embedding_projection": "output",
    },
    adjust=_name_itself_model,
    unadapted=("per_layer_model_proj",),
    overflows_float16=True,
    since="5.27",
)

ARCHITECTURES = (GEMMA_EMBEDDING, GEMMA_EMBEDDING2)
