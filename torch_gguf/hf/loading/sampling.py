"""The settings for generation that a file suggests, as those of a generation config, and back."""

import copy
from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig

from torch_gguf.file.values import ValueType, remember_type
from torch_gguf.hf.architectures.settings import Settings
from torch_gguf.hf.loading.config import takes_several_ends
from torch_gguf.hf.tokenizer.vocabulary import special_token_ids
from torch_gguf.pickling import PickledByKey

PREFIX = "general.sampling."
# transformers has no counterpart of Mirostat, XTC, the penalty's window or the order of the samplers.
_WHEN_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_ATTRIBUTES = {**_WHEN_SAMPLING, "penalty_repeat": "repetition_penalty"}
_SUPPRESSED = "tokenizer.ggml.suppress_tokens"


class Suggested(PickledByKey, GenerationConfig):
    """A generation config with a file's sampling settings, which apply only under `do_sample=True`.

    transformers refuses to save such settings without that flag, so saving leaves them out.
    """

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


def read_generation_config(metadata: Mapping[str, Any], model: Any) -> None:
    """Gives a model's generation config the file's sampling, its suppressed tokens and all its end tokens."""
    read_sampling(metadata, model.generation_config)
    suppressed = {_SUPPRESSED: metadata.get(_SUPPRESSED, [])}  # alone, so that the vocabulary is not unpacked
    model.generation_config.suppress_tokens = Settings(suppressed, "").list_of(_SUPPRESSED, int) or None
    text = model.config.get_text_config()
    if not takes_several_ends(type(text)):  # The model's config then had room for only the first.
        ends = special_token_ids(metadata, text.vocab_size)["eos_token_id"]
        if isinstance(ends, list) and model.generation_config.eos_token_id == ends[0]:
            model.generation_config.eos_token_id = ends


def with_sampling(metadata: Mapping[str, Any], config: GenerationConfig) -> dict[str, Any]:
    """A file's metadata, updated with the settings of `config` that have changed since it was loaded."""
    read_sampling(metadata, loaded := GenerationConfig())
    before, now = _keys_of(loaded), _keys_of(config)
    before[_SUPPRESSED] = list(metadata.get(_SUPPRESSED, ())) or None
    changes = {key: value for key, value in now.items() if value != before[key]}
    return {key: value for key, value in {**metadata, **changes}.items() if value is not None}


def _keys_of(config: GenerationConfig) -> dict[str, Any]:
    """A generation config's sampling settings as a file's keys. None stands for a setting that is unset."""
    values = {key: getattr(config, attribute, None) for key, attribute in _ATTRIBUTES.items()}
    keys: dict[str, Any] = {PREFIX + key: None if value is None else float(value) for key, value in values.items()}
    if values["top_k"] is not None:
        keys[f"{PREFIX}top_k"] = remember_type(int(values["top_k"]), ValueType.INT32)
    suppressed = [int(token) for token in config.suppress_tokens or ()]
    return keys | {_SUPPRESSED: remember_type(suppressed, ValueType.INT32) if suppressed else None}
