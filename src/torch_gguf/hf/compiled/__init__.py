"""`compile`: makes `generate` decode through a compiled step over a static cache."""

import warnings
from collections import deque
from typing import Any, TypeVar

from torch import nn
from transformers import DynamicCache, GenerationConfig, PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.utils import output_capturing

from torch_gguf.hf.architectures import architecture_of_model
from torch_gguf.hf.compiled.generation import Generation, find_cache
from torch_gguf.hf.compiled.step import DEVICE_TYPES, Step

Model = TypeVar("Model", bound=nn.Module)


def compile(model: Model) -> Model:
    """Makes `model.generate` decode through compiled code, and on a GPU through CUDA graphs. Returns `model` itself.

    The first generation at each batch size compiles, and later processes find the result in Inductor's cache. Prompts
    and plain forward calls stay eager. `model` may be wrapped by PEFT.
    """
    inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if inner is None or not inner.can_generate():
        raise TypeError(f"compile takes a transformers model that can generate, not a {type(model).__name__}")
    architecture_of_model(inner.config)
    if obstacle := _lasting_obstacle(inner):
        raise ValueError(f"cannot compile this model's decoding: {obstacle}")
    decoder = _Decoder(inner)
    # The two questions that `generate` asks before its loop: whether to compile, and what to call.
    vars(inner).update(_valid_auto_compile_criteria=decoder.applies, get_compiled_call=decoder.start)
    return model


class _Decoder:
    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.idle: deque[Step] = deque(maxlen=1)

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model, "idle": deque(maxlen=1)}

    def applies(self, arguments: dict[str, Any], settings: GenerationConfig) -> bool:
        if settings.disable_compile:
            return False
        if obstacle := _lasting_obstacle(self.model) or _obstacle(self.model, find_cache(arguments), settings):
            warnings.warn(f"this generation is not compiled: {obstacle}", stacklevel=2)
        return not obstacle

    def start(self, compile_config: Any = None) -> Generation:
        return Generation(self.model, self.idle)


def _lasting_obstacle(model: Any) -> str | None:
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        return "it is spread over several devices"
    if model.device.type not in DEVICE_TYPES:
        return f"it is on {model.device.type}, and only {' and '.join(DEVICE_TYPES)} are supported"
    if getattr(model.config, "sliding_window", None):
        return "it has sliding-window attention"
    if model.config.rope_parameters["rope_type"] in ("dynamic", "longrope"):
        return "its RoPE frequencies depend on the length of the text"
    return None


def _obstacle(model: nn.Module, cache: Any, settings: GenerationConfig) -> str | None:
    if type(cache) is not DynamicCache or cache.offloading or any(type(x) is not DynamicLayer for x in cache.layers):
        return "it does not use the default cache"
    if settings.output_hidden_states or settings.output_attentions:
        return "it returns hidden states or attentions"
    if any(map(_is_hooked, model.modules())):
        return "compiled code would skip the model's forward hooks"
    return None


def _is_hooked(module: nn.Module) -> bool:
    # transformers leaves its own hooks in place once hidden states have been asked for, but they are idle.
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return "forward" in vars(module) or any(getattr(h, "__module__", "") != output_capturing.__name__ for h in hooks)
