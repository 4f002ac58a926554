"""Where a file keeps its multi-token-prediction layer. That is one more of the family's layers, with its own ends."""

import copy
from dataclasses import replace

from transformers import PreTrainedConfig

from torch_gguf.hf.architectures.table import Architecture, Layout, stored_as

# By architecture: the kind of its prediction layer, where the config lists kinds.
PREDICTING = {
    "deepseek2": "full_attention",
    "deepseek32": "indexed_attention",
    "glm-dsa": "indexed_attention",
    "glm4moe": "full_attention",
    "qwen35": "full_attention",
    "qwen35moe": "full_attention",
    "qwen3next": "full_attention",
    "qwen4exp": "indexed_attention",
}
# What the layer has of its own, after `blk.N.nextn.`, in place of these tensors of the model.
OWN_ENDS = {
    "embed_tokens": "token_embd",
    "shared_head_head": "output",
    "shared_head_norm": "output_norm",
    "hc_head_norm": "output_hc_norm",
    "hc_head_down": "output_hc_down",
    "hc_head_up": "output_hc_up",
}


def one_layer_config(architecture: Architecture, config: PreTrainedConfig, has_experts: bool) -> PreTrainedConfig:
    """The config of a model whose only layer is like the prediction layer."""
    changes = {
        "num_hidden_layers": 1,
        "layer_types": [PREDICTING[architecture.name]],
        "mlp_layer_types": ["sparse" if has_experts else "dense"],
        "first_k_dense_replace": 0 if has_experts else 1,
        "indexer_types": ["full"],
        "ple_layer_ids": [],
    }
    config = copy.deepcopy(config)
    config.update({name: value for name, value in changes.items() if getattr(config, name, None) is not None})
    return config


def one_layer_architecture(architecture: Architecture, layer: int) -> Architecture:
    """Returns the table that gives such a one-layer model the tensors of the file's `layer`."""

    def moved(entry: str | Layout) -> Layout:
        layout = stored_as(entry) if isinstance(entry, str) else entry
        return layout.renamed(lambda stem: stem.replace("{}", str(layer)))

    return replace(architecture, modules={path: moved(entry) for path, entry in architecture.modules.items()})
