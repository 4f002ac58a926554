"""The sampling settings that a file suggests, as those of a generation config, and back."""

import copy
from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig

from torch_gguf.file.values import ValueType, remember_type
from torch_gguf.hf.architectures.settings import Settings
from torch_gguf.pickling import PickledByKey

PREFIX = "general.sampling."
# transformers has no counterpart of Mirostat, XTC, the penalty's window or the order of the samplers.
_WHEN_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_ATTRIBUTES = {**_WHEN_SAMPLING, "penalty_repeat": "repetition_penalty"}


class Suggested(PickledByKey, GenerationConfig):
    """A config whose settings wait for `do_sample=True`. transformers refuses to save those, so they are left out."""

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        stock: Any = copy.copy(self)
        stock.__class__ = GenerationConfig
        if not self.do_sample:
            vars(stock).update(dict.fromkeys(_WHEN_SAMPLING.values()))
        stock.save_pretrained(*args, **kwargs)


def read_sampling(metadata: Mapping[str, Any], config: GenerationConfig) -> None:
    keys = Settings(metadata, PREFIX)
    for key, attribute in _ATTRIBUTES.items():
        value = keys.optional(key, float)
        if value is not None and (value > 0 or key == "top_k"):  # transformers refuses the others
            setattr(config, attribute, max(int(value), 0) if key == "top_k" else value)
            config.__class__ = Suggested


def write_sampling(config: GenerationConfig) -> dict[str, Any]:
    values = {key: getattr(config, attribute, None) for key, attribute in _ATTRIBUTES.items()}
    return {
        PREFIX + key: remember_type(int(value), ValueType.INT32) if key == "top_k" else float(value)
        for key, value in values.items()
        if value is not None
    }
