"""`compile`: makes `generate` decode through a compiled step over a static cache."""

import abc
import threading
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import DynamicCache, GenerationConfig, PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.generation import GenerationMode
from transformers.utils import output_capturing

from torch_gguf.backends.selection import can_compile_for_cpu
from torch_gguf.hf.generation.generation import Generation, capacity_for, find_cache
from torch_gguf.hf.generation.stages import fits_stages
from torch_gguf.hf.generation.step import DEVICE_TYPES, Step
from torch_gguf.pickling import PickledByKey

Model = TypeVar("Model", bound=nn.Module)

# While Dynamo traces, `torch.compiler.is_compiling()` is true on every thread, which breaks a model that runs there.
_tracing_may_start = threading.RLock()


def compile(model: Model) -> Model:
    """Makes `model.generate` decode faster, by recording one step of the model and replaying it for each token.

    Prompts and plain forward calls run as before. What cannot be recorded runs eagerly, with a warning that says why.

    Args:
        model: a transformers model that can generate. It may be wrapped by PEFT.

    Returns:
        `model` itself.

    Raises:
        TypeError: if `model` cannot generate.
        ValueError: if it is spread over several devices, or is on neither the CPU nor a CUDA device.

    Example:
        >>> model = tg.compile(tg.from_pretrained("model.gguf"))
        >>> ids = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4)
    """
    inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if inner is None or not inner.can_generate():
        raise TypeError(f"compile takes a transformers model that can generate, not a {type(model).__name__}")
    if obstacle := _lasting_obstacle(inner):
        raise ValueError(f"cannot compile this model's decoding: {obstacle}")
    decoder = _Staged(inner) if fits_stages(inner.config) else _Whole(inner)
    # What `generate` asks before its loop: for a cache, whether to compile, and what to call.
    vars(inner).update(
        _prepare_cache_for_generation=decoder.prepare_cache,
        _valid_auto_compile_criteria=decoder.applies,
        get_compiled_call=decoder.start,
    )
    if isinstance(decoder, _Whole):
        vars(inner).update(generate=decoder.generate)
    return model


class _Decoder(PickledByKey, abc.ABC):
    def __init__(self, model: Any) -> None:
        self.model = model

    def prepare_cache(self, settings: GenerationConfig, arguments: dict[str, Any], *rest: Any, **named: Any) -> Any:
        return type(self.model)._prepare_cache_for_generation(self.model, settings, arguments, *rest, **named)

    def applies(self, arguments: dict[str, Any], settings: GenerationConfig) -> bool:
        if settings.disable_compile:
            return False
        obstacle = _lasting_obstacle(self.model) or _obstacle(self.model, settings)
        if not obstacle and not self.can_use(find_cache(arguments)):
            obstacle = "it does not use the default cache"
        if obstacle:
            warnings.warn(f"this generation is not compiled: {obstacle}", stacklevel=2)
        return not obstacle

    @abc.abstractmethod
    def can_use(self, cache: Any) -> bool: ...

    @abc.abstractmethod
    def start(self, compile_config: Any = None) -> Callable[..., Any]:
        """What stands in for the model in one generation's decoding steps."""


class _Staged(_Decoder):
    """Compiles one layer for all that are alike, and replays a recording of the step."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.idle: deque[Step] = deque(maxlen=1)

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model, "idle": deque(maxlen=1)}

    def can_use(self, cache: Any) -> bool:
        return (
            type(cache) is DynamicCache and not cache.offloading and all(type(x) is DynamicLayer for x in cache.layers)
        )

    def start(self, compile_config: Any = None) -> Generation:
        return Generation(self.model, self.idle)


class _Whole(_Decoder):
    """Compiles the model's own forward over transformers' static cache. It suits any family, and takes longer."""

    def generate(self, *arguments: Any, **named: Any) -> Any:
        with _tracing_may_start:
            return type(self.model).generate(self.model, *arguments, **named)

    def prepare_cache(self, settings: Any, arguments: dict[str, Any], *rest: Any, **named: Any) -> Any:
        is_default = find_cache(arguments) is None and settings.cache_implementation is None
        if is_default and not (settings.disable_compile or _is_speculative(settings, (*rest, *named.values()))):
            # Each size of cache compiles anew.
            settings.cache_implementation, settings.max_cache_len = "static", capacity_for(settings.max_length)
        return super().prepare_cache(settings, arguments, *rest, **named)

    def can_use(self, cache: Any) -> bool:
        return cache is not None and cache.is_compileable

    def start(self, compile_config: Any = None) -> Callable[..., Any]:
        options = {"mode": "reduce-overhead"} if self.model.device.type == "cuda" else {}
        return torch.compile(self.model.__call__, **(compile_config.to_dict() if compile_config else options))


def _is_speculative(settings: Any, others: tuple[Any, ...]) -> bool:
    """Rejected guesses are cropped from the cache, which a static one cannot do."""
    return bool(settings.is_assistant) or any(other is GenerationMode.ASSISTED_GENERATION for other in others)


def _lasting_obstacle(model: Any) -> str | None:
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        return "it is spread over several devices"
    if model.device.type not in DEVICE_TYPES:
        return f"it is on {model.device.type}, and only {' and '.join(DEVICE_TYPES)} are supported"
    if not model._can_compile_fullgraph:
        return f"transformers' {type(model).__name__} does not support it"
    return None


def _obstacle(model: Any, settings: GenerationConfig) -> str | None:
    if model.device.type == "cpu" and not can_compile_for_cpu():
        return "on the CPU, that takes a C++20 compiler and Python's headers"
    if settings.output_hidden_states or settings.output_attentions:
        return "it returns hidden states or attentions"
    if any(map(_is_hooked, model.modules())):
        return "compiled code would skip the model's forward hooks"
    return None


def _is_hooked(module: nn.Module) -> bool:
    # transformers leaves its own hooks in place once hidden states have been asked for, but they are idle.
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return "forward" in vars(module) or any(getattr(h, "__module__", "") != output_capturing.__name__ for h in hooks)
