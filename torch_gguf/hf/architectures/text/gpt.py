"""GPT-2, and its descendants with one projection for Q, K and V: StarCoder, GPT-NeoX, BLOOM and Falcon."""

from torch import Tensor

from torch_gguf.hf.architectures import common
from torch_gguf.hf.architectures.common import EVEN_HEAD_SIZE, NO_KV_HEADS, TRUNK, layer_norm_epsilon
from torch_gguf.hf.architectures.keys import Draft, Fixed, Idle, Implied, Key, LayerCount, Revealed
from torch_gguf.hf.architectures.rotary import Rope, head_size
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Architecture, Table, in_layers, stored_as
from torch_gguf.hf.architectures.transforms import TRANSPOSED, Config, Reordered, ungrouped

_EPSILON = layer_norm_epsilon("layer_norm_epsilon")
_FEED_FORWARD = Key("feed_forward_length", "n_inner", default=lambda c: 4 * c.hidden_size)
_END = {"transformer.ln_f": "output_norm", "lm_head": "output"}

GPT2 = Architecture(
    "gpt2",
    "GPT2LMHeadModel",
    (
        *TRUNK,
        NO_KV_HEADS,
        *EVEN_HEAD_SIZE,
        _EPSILON,
        _FEED_FORWARD,
        Fixed(activation_function="gelu_new", scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False),
    ),
    {"transformer.wte": "token_embd", "transformer.wpe": "position_embd", **_END}
    | in_layers(
        {
            "ln_1": "attn_norm",
            "attn.c_attn": stored_as("attn_qkv", TRANSPOSED),
            "attn.c_proj": stored_as("attn_output", TRANSPOSED),
            "ln_2": "ffn_norm",
            "mlp.c_fc": stored_as("ffn_up", TRANSPOSED),
            "mlp.c_proj": stored_as("ffn_down", TRANSPOSED),
        },
        "transformer.h",
    ),
)


STARCODER = Architecture(
    "starcoder",
    "GPTBigCodeForCausalLM",
    (
        *TRUNK,
        Implied("attention.head_count_kv", 1),
        *EVEN_HEAD_SIZE,
        _EPSILON,
        _FEED_FORWARD,
        Fixed(activation_function="gelu_pytorch_tanh", scale_attn_weights=True, multi_query=True),
    ),
    # GPT-2's names, on layers that are not transposed
    {name: entry if isinstance(entry, str) else entry.names[0] for name, entry in GPT2.modules.items()},
)


def _q_then_k_then_v(rows: Tensor, config: Config) -> Tensor:
    """Reorders the rows of a fused QKV matrix.

    transformers keeps each key head together with its queries and its values.
    """
    size = head_size(config)
    groups = (len(rows) - config.hidden_size) // (2 * size)
    return ungrouped(rows, groups, [config.hidden_size // groups, size, size])


def _layer(attention: str) -> Table:
    return {
        "input_layernorm": "attn_norm",
        f"{attention}.query_key_value": stored_as("attn_qkv", Reordered(_q_then_k_then_v)),
        f"{attention}.dense": "attn_output",
        "post_attention_layernorm": "ffn_norm",
        "mlp.dense_h_to_4h": "ffn_up",
        "mlp.dense_4h_to_h": "ffn_down",
    }


GPT_NEOX = Architecture(
    "gptneox",
    "GPTNeoXForCausalLM",
    (
        *TRUNK,
        NO_KV_HEADS,
        *EVEN_HEAD_SIZE,
        common.FEED_FORWARD,
        layer_norm_epsilon("layer_norm_eps"),
        Rope(partial=True),
        Key("use_parallel_residual", "use_parallel_residual", bool),
        Revealed(attention_bias="blk.{}.attn_qkv.bias"),
        Fixed(hidden_act="gelu"),
    ),
    {"gpt_neox.embed_in": "token_embd", "gpt_neox.final_layer_norm": "output_norm"}
    | {"lm_head": "output", "embed_out": "output"}  # transformers renamed it
    | in_layers(_layer("attention"), "gpt_neox.layers"),
)

BLOOM = Architecture(
    "bloom",
    "BloomForCausalLM",
    (
        LayerCount(),
        common.WIDTH,
        common.HEADS,
        NO_KV_HEADS,
        *EVEN_HEAD_SIZE,
        _EPSILON,
        Idle("context_length", 2048),  # ALiBi has no limit
        Implied("feed_forward_length", lambda c: 4 * c.hidden_size),
        Implied("attention.max_alibi_bias", 8.0),
        Fixed(apply_residual_connection_post_layernorm=False),
    ),
    {"transformer.word_embeddings": "token_embd", "transformer.word_embeddings_layernorm": "token_embd_norm", **_END}
    | in_layers(_layer("self_attention"), "transformer.h"),
)


class _FalconHeads:
    """Falcon's kind of attention.

    The 7B models have one key-value head and one norm. The others are of the class's "new" architecture.
    """

    def read(self, file: Contents, config: Config) -> None:
        common.KV_HEADS.read(file, config)
        config.num_kv_heads, config.multi_query = config.num_key_value_heads, config.num_key_value_heads == 1
        config.num_ln_in_parallel_attn = 1 + file.has("blk.{}.attn_norm_2.weight")
        config.new_decoder_architecture = not config.multi_query or config.num_ln_in_parallel_attn == 2

    def write(self, config: Config, file: Draft) -> None:
        has_one = config.multi_query and not config.new_decoder_architecture
        file.keys[common.KV_HEADS.name] = 1 if has_one else config.num_kv_heads


FALCON = Architecture(
    "falcon",
    "FalconForCausalLM",
    (
        *TRUNK,
        _FalconHeads(),
        *EVEN_HEAD_SIZE,
        _EPSILON,
        Rope(),
        Key("feed_forward_length", "ffn_hidden_size"),
        Implied("tensor_data_layout", "jploski"),
        Fixed(alibi=False, parallel_attn=True, activation="gelu"),
        Revealed(bias="blk.{}.attn_qkv.bias"),
    ),
    {"transformer.word_embeddings": "token_embd", **_END}
    | in_layers({**_layer("self_attention"), "ln_mlp": "attn_norm", "ln_attn": "attn_norm_2"}, "transformer.h"),
)

ARCHITECTURES = (GPT2, STARCODER, GPT_NEOX, BLOOM, FALCON)
