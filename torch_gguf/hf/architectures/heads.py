"""The settings of models whose layers differ in their attention heads."""

from dataclasses import dataclass

from torch_gguf.hf.architectures.keys import Draft
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.transforms import Config

FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"
QUERY_HEADS, KV_HEADS = "attention.head_count", "attention.head_count_kv"


def one_size(file: Contents, key: str, sizes: list[int]) -> int:
    """Returns the size that all layers share, ignoring zeros. Raises if they differ."""
    if len(set(sizes) - {0}) > 1 or min(sizes) < 0:
        raise file.error(key, "differs between layers of one kind, which transformers cannot express")
    return max(sizes)


def by_layer_type(
    file: Contents, key: str, config: Config, kinds: tuple[str, str] = (FULL, SLIDING)
) -> tuple[int, int]:
    """Returns a key's value in layers with full attention, and in those with a window. Zero if there are none."""
    counts = list(zip(file.per_layer(key, config.num_hidden_layers), config.layer_types, strict=True))
    full, sliding = (one_size(file, key, [count * (of == kind) for count, of in counts]) for kind in kinds)
    if not all(0 < count < 2**16 for count, _ in counts):
        raise file.error(key, "must be positive in every layer")
    return full, sliding


@dataclass(frozen=True)
class LayersWithoutHeads:
    """The `layer_types` of a hybrid. A layer with no key-value heads is of the other `kind`."""

    kind: str

    def read(self, file: Contents, config: Config) -> None:
        heads = file.per_layer(KV_HEADS, config.num_hidden_layers, config.num_attention_heads)
        config.layer_types = [FULL if count else self.kind for count in heads]
        config.num_key_value_heads = one_size(file, KV_HEADS, heads) or config.num_attention_heads

    def write(self, config: Config, file: Draft) -> None:
        file.keys[KV_HEADS] = [config.num_key_value_heads * (kind in (FULL, SLIDING)) for kind in config.layer_types]
