"""The settings of a mixture of experts: which layers have one, how its router weighs, and what all tokens share."""

from dataclasses import dataclass

from torch_gguf.hf.architectures.common import gated_mlp
from torch_gguf.hf.architectures.keys import Draft, Implied, Key, Setting
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.transforms import Config

GATING, SOFTMAX, SIGMOID = "expert_gating_func", 1, 2
DENSE_COUNT = "leading_dense_block_count"
_SHARED_COUNT, _SHARED_WIDTH = "expert_shared_count", "expert_shared_feed_forward_length"

EXPERT_WIDTH = Key("expert_feed_forward_length", "moe_intermediate_size")
SHARED_WIDTH = Key(_SHARED_WIDTH, "shared_expert_intermediate_size")
ONE_SHARED_EXPERT = Implied(_SHARED_COUNT, 1)
BY_SIGMOID = Implied(GATING, SIGMOID)
ALWAYS_NORMALIZED = Implied("expert_weights_norm", True)
MAYBE_NORMALIZED = Key("expert_weights_norm", "norm_topk_prob", bool, False)

MIXTURE = {**gated_mlp("mlp.shared_experts", "_shexp"), "mlp.gate.e_score_correction_bias": "exp_probs_b.bias"}


def routed_scale(attribute: str = "routed_scaling_factor") -> Key:
    """Returns the setting for the factor that scales the sum of the chosen experts."""
    return Key("expert_weights_scale", attribute, float, 1.0)


def sigmoid_router(normalized: Setting, scale: str = "routed_scaling_factor") -> tuple[Setting, ...]:
    """Returns the settings of DeepSeek V3's router: a sigmoid, perhaps `normalized`, times `scale`."""
    return BY_SIGMOID, normalized, routed_scale(scale)


def layers_with_experts(file: Contents, config: Config) -> list[bool]:
    """For each layer, whether the file has a router for it."""
    return [f"blk.{layer}.ffn_gate_inp.weight" in file.tensors for layer in range(config.num_hidden_layers)]


@dataclass(frozen=True)
class MlpKinds:
    """The `mlp_layer_types` of a class that lists which layers have experts."""

    dense_first: bool = True  # whether llama.cpp goes by the count of the leading dense layers, and not by the tensors

    def read(self, file: Contents, config: Config) -> None:
        file.skip(DENSE_COUNT)
        config.mlp_layer_types = ["sparse" if routes else "dense" for routes in layers_with_experts(file, config)]

    def write(self, config: Config, file: Draft) -> None:
        file.keys[DENSE_COUNT] = count = [*config.mlp_layer_types, "sparse"].index("sparse")
        if self.dense_first and "dense" in config.mlp_layer_types[count:]:
            raise ValueError("GGUF cannot express a dense layer after one with experts")


@dataclass(frozen=True)
class SharedExperts:
    """The number of experts that every token uses, which form one MLP.

    Its tensors decide. Converters write the count, the width or both, and ERNIE's only guesses the width.
    """

    attribute: str
    width: str = "moe_intermediate_size"  # the attribute for that of one expert

    def read(self, file: Contents, config: Config) -> None:
        file.skip(_SHARED_COUNT)
        file.skip(_SHARED_WIDTH)
        rows = max(file.rows(f"blk.{layer}.ffn_up_shexp.weight", 0) for layer in range(config.num_hidden_layers))
        setattr(config, self.attribute, rows // getattr(config, self.width))

    def write(self, config: Config, file: Draft) -> None:
        file.keys[_SHARED_COUNT] = count = getattr(config, self.attribute)
        file.keys[_SHARED_WIDTH] = count * getattr(config, self.width)


class _GroupsThatMatter(Setting):
    """Drops groups that limit no token's choice. llama.cpp would abort on them, or apply them."""

    def write(self, config: Config, file: Draft) -> None:
        is_greedy = getattr(config, "topk_method", None) == "greedy"
        if is_greedy or file.keys["expert_group_count"] == file.keys["expert_group_used_count"]:
            file.keys.update(expert_group_count=1, expert_group_used_count=1)


def expert_groups(count: object = 1, used: object = 1) -> tuple[Key, Key, _GroupsThatMatter]:
    """Returns the settings for choosing experts by groups. The arguments are the defaults for absent keys."""
    return (
        Key("expert_group_count", "n_group", default=count),
        Key("expert_group_used_count", "topk_group", default=used),
        _GroupsThatMatter(),
    )
