"""The settings and tensor names that many towers share."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from torch_gguf.errors import GGUFError
from torch_gguf.hf.architectures.keys import Draft, Idle, Implied, Key, LayerCount, Revealed, Setting
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.table import stored_as
from torch_gguf.hf.architectures.transforms import UNPACKED, Config, Recoded

HALVES = [0.5] * 3, [0.5] * 3
CLIP_COLORS = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]  # from OpenAI's CLIP

PATCHES, POSITIONS = stored_as("v.patch_embd", UNPACKED), stored_as("v.position_embd", UNPACKED)
IMAGE_SIZE, EPSILON = Key("vision.image_size", "image_size"), "vision.attention.layer_norm_epsilon"
SCALE_FACTOR = "vision.projector.scale_factor"


def _as_convolution(weight: Tensor, config: Config) -> Tensor:
    side = math.isqrt(weight.shape[1] // 3)
    return weight.view(-1, side, side, 3).permute(0, 3, 1, 2)


# A linear layer over the pixels of a patch, which a file holds as a convolution.
AS_CONVOLUTION = Recoded(lambda stored: stored.permute(0, 2, 3, 1).flatten(1), _as_convolution)


def size_of(name: str, dim: int = 0) -> Callable[[Contents, Config], int]:
    """Makes a rule for `Revealed` that reads one dimension of a tensor."""

    def read(file: Contents, config: Config) -> int:
        if name not in file.tensors or not -file.tensors[name].dim() <= dim < file.tensors[name].dim():
            raise GGUFError(f"tensor {name!r} is missing, or has too few dimensions")
        return file.tensors[name].shape[dim]

    return read


def vision_tower(layers: str = "num_hidden_layers", heads: str = "num_attention_heads") -> tuple[Setting, ...]:
    return (
        LayerCount("vision.block_count", layers, prefix="v.blk"),
        Key("vision.embedding_length", "hidden_size"),
        Key("vision.attention.head_count", heads),
        Key("vision.patch_size", "patch_size"),
        # Early converters wrote zero, or another width.
        Idle("vision.feed_forward_length", lambda c: c.intermediate_size),
        Revealed(intermediate_size=size_of("v.blk.0.ffn_up.weight")),
    )


@dataclass(frozen=True)
class Activation:
    """A tower's activation function. A file has a flag for each possible one."""

    flags: Mapping[str, str]  # by the attribute's values. The first is that of a file with none.
    attribute: str = "hidden_act"

    def read(self, file: Contents, config: Config) -> None:
        chosen = [value for value, flag in self.flags.items() if file.optional(flag, bool)]
        setattr(config, self.attribute, [*chosen, *self.flags][0])

    def write(self, config: Config, file: Draft) -> None:
        if (value := getattr(config, self.attribute)) not in self.flags:
            raise ValueError(f"GGUF cannot express {self.attribute}={value!r} for this tower")
        file.keys[self.flags[value]] = True


TANH_GELU = Activation({"gelu_pytorch_tanh": "use_gelu"})


@dataclass(frozen=True)
class RopeBase:
    """The base of a tower's RoPE, which is fixed for each family in both llama.cpp and transformers."""

    theta: float

    def read(self, file: Contents, config: Config) -> None:
        Implied("vision.rope.freq_base", self.theta).read(file, config)

    def write(self, config: Config, file: Draft) -> None:
        if (theta := (getattr(config, "rope_parameters", None) or {}).get("rope_theta", self.theta)) != self.theta:
            raise ValueError(f"a tower of this kind always means rope_theta={self.theta}, but the model has {theta}")
