"""The settings and tensor names that many families share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch_gguf.errors import GGUFError
from torch_gguf.hf.architectures.keys import Draft, Fixed, Implied, Key, LayerCount, LayerPattern, Revealed, Setting
from torch_gguf.hf.architectures.rotary import head_size
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import Layout, Table, in_layers, stored_as, with_transform
from torch_gguf.hf.architectures.transforms import PLUS_ONE, Config, Cut

_MOST_HEADS = 2**16
_WHOLE_CONTEXT = "torch_gguf.context_length"
SHORTEST_CONTEXT = 256  # that llama.cpp makes


class _PlausibleHeads(Setting):
    """Refuses counts of attention heads that would make building the model slow, or fail far from the cause."""

    def read(self, file: Contents, config: Config) -> None:
        heads, size = config.num_attention_heads, head_size(config)
        shared = getattr(config, "num_key_value_heads", heads)
        if heads % shared or heads > _MOST_HEADS or not 0 < heads * size < 2**31:
            raise GGUFError(f"attention cannot have {heads} heads of size {size} over {shared} key-value heads")


class _Context(Key):
    def read(self, file: Contents, config: Config) -> None:
        super().read(file, config)
        config.max_position_embeddings = file.positive(_WHOLE_CONTEXT, int, config.max_position_embeddings)


def window_hides(config: Config) -> bool:
    """Whether the window is shorter than the longest text."""
    return 0 < (config.sliding_window or 0) < config.max_position_embeddings


class _WindowAsContext(Setting):
    """Writes the sliding window as the context length, where llama.cpp ignores the window and errs beyond it."""

    def write(self, config: Config, file: Draft) -> None:
        if window_hides(config) and config.sliding_window >= SHORTEST_CONTEXT:
            file.keys.update({CONTEXT.name: config.sliding_window, _WHOLE_CONTEXT: config.max_position_embeddings})


WIDTH = Key("embedding_length", "hidden_size")
CONTEXT = _Context("context_length", "max_position_embeddings")
WINDOW_AS_CONTEXT = _WindowAsContext()
FEED_FORWARD = Key("feed_forward_length", "intermediate_size")
HEADS = Key("attention.head_count", "num_attention_heads")
KV_HEADS = Key("attention.head_count_kv", "num_key_value_heads", default=lambda c: c.num_attention_heads)
NO_KV_HEADS = Implied("attention.head_count_kv", lambda c: c.num_attention_heads)
SAME_VALUE_SIZE = Implied("attention.value_length", head_size)
FREE_HEAD_SIZE = (Key("attention.key_length", "head_dim", default=head_size), SAME_VALUE_SIZE, _PlausibleHeads())
EVEN_HEAD_SIZE = (Implied("attention.key_length", head_size), SAME_VALUE_SIZE, _PlausibleHeads())

RMS_EPSILON = Key("attention.layer_norm_rms_epsilon", "rms_norm_eps", float)
SILU = Fixed(hidden_act="silu")
ATTENTION_BIAS = Revealed(attention_bias="blk.{}.attn_q.bias")
MLP_BIAS = Revealed(mlp_bias="blk.{}.ffn_up.bias")
OPTIONAL_WINDOW = Key("attention.sliding_window", "sliding_window", default=None)
WINDOW = Key("attention.sliding_window", "sliding_window")

TRUNK = (LayerCount(), CONTEXT, WIDTH, HEADS)
DECODER = (*TRUNK, KV_HEADS, *FREE_HEAD_SIZE)
SWIGLU = (FEED_FORWARD, RMS_EPSILON, SILU)  # with RMS norms
DENSE_DECODER = (*DECODER, FEED_FORWARD, RMS_EPSILON, ATTENTION_BIAS)  # all but its activation and its positions


def layer_norm_epsilon(attribute: str) -> Key:
    return Key("attention.layer_norm_epsilon", attribute, float)


@dataclass(frozen=True)
class EitherEpsilon:
    """Reads a norm's epsilon under either key, and writes both. The converter's choice need not match the norm."""

    attribute: str
    _NAMES = ("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon")

    def read(self, file: Contents, config: Config) -> None:
        setattr(config, self.attribute, file.positive(self._NAMES[self._NAMES[0] not in file], float))

    def write(self, config: Config, file: Draft) -> None:
        file.keys.update(dict.fromkeys(self._NAMES, float(getattr(config, self.attribute))))


def sliding_layers(period: object, shift: int = 1) -> LayerPattern:
    return LayerPattern("attention.sliding_window_pattern", period, shift=shift)


def windows(period: int, shift: int = 1) -> tuple[Key, LayerPattern]:
    """Returns the settings for a sliding window, by default in all layers but one of every `period`."""
    return WINDOW, sliding_layers(period, shift)


def optional_windows(period: int, shift: int = 1) -> tuple[Key, LayerPattern]:
    """Like `windows`, for a family in which some models have no window in any layer."""
    return OPTIONAL_WINDOW, sliding_layers(lambda c: period if c.sliding_window else 1, shift)


def expert_counts(total: str, chosen: str = "num_experts_per_tok") -> tuple[Key, Key]:
    return Key("expert_count", total), Key("expert_used_count", chosen)


def normalized_routing(always: bool) -> tuple[Fixed, Key]:
    """The setting for whether the chosen experts' weights sum to one.

    llama.cpp knows it by the family and its converter is silent, but a file that does record it is believed.
    """
    return Fixed(norm_topk_prob=always), Key("expert_weights_norm", "norm_topk_prob", bool, always)


ATTENTION = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
}


def gated_mlp(path: str, suffix: str = "") -> Table:
    return {f"{path}.{part}_proj": f"ffn_{part}{suffix}" for part in ("gate", "up", "down")}


def experts(path: str, router: str) -> Table:
    separate = Layout(("ffn_gate_exps.weight", "ffn_up_exps.weight"), cut=Cut(dim=1))
    return {
        router: "ffn_gate_inp",
        f"{path}.gate_up_proj": separate | stored_as("ffn_gate_up_exps.weight"),
        f"{path}.down_proj": "ffn_down_exps.weight",
    }


def decoder(*layer_tables: Table) -> dict[str, str | Layout]:
    """Returns the table of a Llama-like class. `layer_tables` add to the entries of its layers, or replace them."""
    layer = {
        **ATTENTION,
        "post_attention_layernorm": "ffn_norm",
        **gated_mlp("mlp"),
        **experts("mlp.experts", "mlp.gate"),
    }
    for table in layer_tables:
        layer |= table
    return {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output", **in_layers(layer)}


def with_shifted_norms(table: Table) -> dict[str, str | Layout]:
    """Adapts a table to a class whose norms multiply by one plus their weight. A file holds that sum."""
    return {name: with_transform(entry, PLUS_ONE) if name.endswith("norm") else entry for name, entry in table.items()}


def headless(table: Table) -> dict[str, str | Layout]:
    """Adapts a decoder's table to the base class, which has no head."""
    return {name.removeprefix("model."): entry for name, entry in table.items() if name != "lm_head"}


def beside_towers(table: Table) -> dict[str, str | Layout]:
    """Adapts a decoder's table to the multimodal class, which holds it as `language_model`."""
    return {name.replace("model.", "model.language_model.", 1): entry for name, entry in table.items()}


def text_alone(*towers: str) -> Callable[[Any], None]:
    """Makes an `adjust` that removes these towers, for a family whose only class with a head is multimodal."""

    def remove(model: Any) -> None:
        for tower in towers:
            setattr(model.model, tower, None)

    return remove


# In some families the norm before the MLP goes by this name, and in others a norm after attention does.
POST_ATTENTION_NORM = {"post_attention_layernorm": "post_attention_norm"}
SANDWICH_NORMS = {
    **POST_ATTENTION_NORM,
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
