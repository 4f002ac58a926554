"""Granite with windows and attention sinks, with and without experts."""

from dataclasses import replace

from torch_gguf.hf.architectures import common, routing
from torch_gguf.hf.architectures.keys import Draft
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import in_layers
from torch_gguf.hf.architectures.text import llama
from torch_gguf.hf.architectures.transforms import Config


class _RotatedLayers:
    """Which layers have RoPE. A file has a flag for each, and a config a base for each, or zero."""

    _PATTERN = "attention.rope_pattern"

    def read(self, file: Contents, config: Config) -> None:
        flags = file.per_layer(self._PATTERN, config.num_hidden_layers, 1)
        config.layer_rope_theta = [config.rope_parameters["rope_theta"] if flag else 0 for flag in flags]

    def write(self, config: Config, file: Draft) -> None:
        if set(config.layer_rope_theta) - {0, None, config.rope_parameters["rope_theta"]}:
            raise ValueError("a granite_swa file cannot express a layer_rope_theta other than rope_theta or zero")
        file.keys[self._PATTERN] = list(map(bool, config.layer_rope_theta))


_WINDOWS = (*common.windows(4, shift=0), _RotatedLayers())
_SINKS = {"self_attn.sinks": "attn_sinks.weight"}

GRANITE_SWA = replace(
    llama.GRANITE,
    name="granite_swa",
    model_class="GraniteSWAForCausalLM",
    settings=(*llama.GRANITE.settings, *_WINDOWS),
    modules={**llama.GRANITE.modules, **in_layers(_SINKS)},
)

GRANITE_SWA_MOE = replace(
    GRANITE_SWA,
    model_class="GraniteMoeSWAForCausalLM",
    settings=(
        *llama.GRANITE_MOE.settings,
        *_WINDOWS,
        replace(routing.SHARED_WIDTH, attribute="shared_intermediate_size", default=0),
    ),
    modules={**llama.GRANITE_MOE.modules, **in_layers(_SINKS | {"shared_mlp.input_linear": "ffn_up_shexp"})},
    applies=llama.MIXTRAL.applies,
)

ARCHITECTURES = (GRANITE_SWA_MOE, GRANITE_SWA)
