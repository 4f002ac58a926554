"""Gemma 4's assistant: a few layers without keys and values of their own, which draft tokens for a larger model."""

from dataclasses import replace

from torch_gguf.hf.architectures.keys import Fixed, Idle, Key, LayerCount, Revealed
from torch_gguf.hf.architectures.text.gemma import GEMMA4, PER_LAYER_VOCABULARY

_COUNT = Key("block_count", "num_hidden_layers")

GEMMA4_ASSISTANT = replace(
    GEMMA4,
    name="gemma4-assistant",
    model_class="Gemma4AssistantForCausalLM",
    settings=(
        *(_COUNT if isinstance(each, LayerCount) else each for each in GEMMA4.settings if each != PER_LAYER_VOCABULARY),
        Idle("nextn_predict_layers", 0),  # All its layers count as such.
        Key("embedding_length_out", "backbone_hidden_size"),
        Fixed(vocab_size_per_layer_input=0),
        Revealed(
            num_kv_shared_layers=lambda file, config: config.num_hidden_layers,
            attention_k_eq_v=lambda file, config: config.num_global_key_value_heads != config.num_key_value_heads,
        ),
    ),
    modules={**GEMMA4.modules, "pre_projection": "nextn.pre_projection", "post_projection": "nextn.post_projection"},
    # llama.cpp's converter leaves out the clusters by which the class may narrow its vocabulary.
    other_configs={"backbone_hidden_size": None, "use_ordered_embeddings": False},
)


ARCHITECTURES = ()  # It is no model by itself, and is never saved.
