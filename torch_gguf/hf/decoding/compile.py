"""Makes `generate` replay a recording of the model's own decoding step."""

import contextlib
import copy
import functools
import warnings
from functools import partial
from typing import Any, TypeVar

from torch import nn
from transformers import DynamicCache, EncoderDecoderCache, PreTrainedModel

from torch_gguf.hf.decoding.assisted import Drafts, decode_with_drafts
from torch_gguf.hf.decoding.generation import Generation, why_device_unsupported, without_loop_replay
from torch_gguf.hf.decoding.loop import decode
from torch_gguf.hf.decoding.plain_calls import replay_plain_calls, replays_plain_calls
from torch_gguf.hf.decoding.recordings import IdleRecordings, Recordings
from torch_gguf.hf.decoding.survey import Survey, code_of_module
from torch_gguf.hf.fused.hooks import has_hooks, is_hooked
from torch_gguf.hf.fused.kv_cache import find_cache
from torch_gguf.hf.fused.overflow import OverflowGuard
from torch_gguf.hf.fused.rebinding import twin_of
from torch_gguf.hf.fused.trl_head import has_own_forward
from torch_gguf.hf.source_file import source_file_of
from torch_gguf.internals.of_torch import is_compiled_in_place, own_children, replace_children
from torch_gguf.internals.of_transformers import runs_on_static_cache
from torch_gguf.pickling import PickledByKey

Model = TypeVar("Model", bound=nn.Module)

_DEFAULT_CACHES = None, "dynamic", "hybrid"  # transformers ignores the last, which older Gemma configs name.
_SEEING_THE_CACHE = "return_dict_in_generate", "compile_config", "disable_compile", "custom_generate"


def compile(model: Model) -> Model:
    """Makes `model.generate` decode faster, by recording one step of the model and replaying it for each token.

    `from_pretrained` does this by default. `compile` gives the same to `exact`, dequantized and other dense models.
    After it, a generation that cannot be replayed also says why, in a warning.

    Args:
        model: a transformers model that can generate. It may be wrapped by PEFT.

    Returns:
        `model` itself.

    Raises:
        TypeError: if `model` cannot generate.
        ValueError: if it is spread over several devices, or is not on the CPU, a CUDA device or MPS. On MPS it does
            nothing.

    Example:
        >>> model = tg.compile(tg.from_pretrained("model.gguf", precision="exact"))
        >>> ids = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4)
    """
    inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if inner is None or not inner.can_generate():
        raise TypeError(f"compile takes a transformers model that can generate, not a {type(model).__name__}")
    if inner.device.type == "mps":  # Its steps run eagerly, on the fused Metal kernels.
        return model
    if reason := why_device_unsupported(inner):
        raise ValueError(f"cannot compile this model's decoding: {reason}")
    if isinstance(generate := vars(inner).setdefault("generate", CompiledGenerate(inner)), CompiledGenerate):
        generate.warns = generate.replays = True
    else:
        warnings.warn("this model is not compiled: its `generate` has been replaced", stacklevel=2)
    return model


def replay_by_default(model: Any, is_fused: bool) -> None:
    """Gives a loaded model the fast `generate`, which falls back in silence. A fused one also replays plain loops."""
    vars(model)["generate"] = CompiledGenerate(model, warns=False)
    if is_fused:
        replay_plain_calls(model)


class CompiledGenerate(PickledByKey):
    """Replaces a model's `generate`: calls transformers' own, over a replayed `forward` and our decoding loop.

    Those belong to a twin of the model, so other threads and plain calls see nothing. Unless it `replays`, it adds
    only the drafts of `use_mtp`.
    """

    def __init__(self, model: Any, warns: bool = True, replays: bool = True) -> None:
        self.model, self.warns, self.replays = model, warns, replays
        self._idle, self._idle_same_bits = IdleRecordings(), IdleRecordings(same_bits=True)
        self.drafts = Drafts(model)

    def __call__(self, inputs: Any = None, generation_config: Any = None, *args: Any, **kwargs: Any) -> Any:
        model, generate, defaults = self.model, type(self.model).generate, self.model.generation_config

        def setting(name: str) -> Any:
            return kwargs.get(name, getattr(generation_config, name, None) or getattr(defaults, name, None))

        is_disabled, uses_layer = setting("disable_compile"), setting("use_mtp")
        if not (self.replays or uses_layer):
            return generate(model, inputs, generation_config, *args, **kwargs)
        twin, cache = twin_of(model, _with_our_loop(model.__class__), _drafts=self.drafts), find_cache(kwargs)
        implementation, is_seen = setting("cache_implementation"), any(map(setting, _SEEING_THE_CACHE))
        # People ask for a static cache to gain speed. Ours is faster, so it stands in where nobody can tell.
        if implementation == "static" and self.replays and cache is None and not is_seen and _is_all_stock(model):
            implementation, generation_config, kwargs = None, *_with_default_cache(generation_config, kwargs)
        with contextlib.ExitStack() as stack:
            if reason := why_device_unsupported(model) or _why_unsupported(implementation, cache):
                twin = twin if uses_layer else model
                stack.enter_context(without_loop_replay())
            elif self.replays and (not is_disabled or replays_plain_calls(model)):
                idle = self._idle_same_bits if is_disabled else self._idle  # TRL disables it for every rollout.
                stack.callback(idle.give_back, recordings := idle.borrow())
                reason = self._replace_forward(twin, recordings, self.warns and not is_disabled)
            if reason and self.warns and not is_disabled:
                warnings.warn(f"this generation is not compiled: {reason}", stacklevel=2)
            return generate(twin, inputs, generation_config, *args, **kwargs)

    def _replace_forward(self, twin: Any, recordings: Recordings, warns: bool) -> str | None:
        """Makes the twin replay its steps, or only its base model's if its `forward` is foreign.

        Returns the reason if neither can be replayed.
        """
        model, base = self.model, self.model.base_model
        if not (runs_on_static_cache(model) or source_file_of(model).metadata):
            return "transformers does not say that its class can run over a static cache"
        if has_own_forward(model) or is_compiled_in_place(model):
            return "its forward has been replaced"
        is_stock = code_of_module(type(model)).is_stock
        if base is model or (is_stock and not is_hooked(base)):
            vars(twin)["forward"] = Generation(model, recordings, warns)
        else:
            vars(twin).pop("forward", None)  # TRL's, which is bound to the original
            replayed = twin_of(base, forward=Generation(base, recordings, warns))
            replace_children(twin, own_children(model) | {model.base_model_prefix: replayed})
        return None

    @property
    def __wrapped__(self) -> Any:
        """The stock `generate`, whose signature `inspect.signature` then reports."""
        return partial(type(self.model).generate, self.model)

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model, "warns": self.warns, "replays": self.replays}

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledGenerate":
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin.drafts.load_prediction_layer = self.drafts.load_prediction_layer  # A pickle may outlive the file.
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        CompiledGenerate.__init__(self, **state)


def _why_unsupported(implementation: str | None, cache: Any) -> str | None:
    is_default = implementation in _DEFAULT_CACHES and type(cache) in (type(None), DynamicCache, EncoderDecoderCache)
    return None if is_default else "it does not use the default cache"


def _is_all_stock(model: Any) -> bool:
    """Whether every step can be replayed, with none of the user's code in it."""
    if why_device_unsupported(model) or has_hooks(model, besides=OverflowGuard) or is_compiled_in_place(model):
        return False
    survey = Survey(model)
    return not (survey.why_unsupported or survey.foreign)


def _with_default_cache(config: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Asks for the default cache in the config or in the keywords. `generate` warns if settings come in both."""
    if config is None or "cache_implementation" in kwargs:
        return config, kwargs | {"cache_implementation": "dynamic"}
    config = copy.copy(config)
    config.cache_implementation = "dynamic"
    return config, kwargs


@functools.cache
def _with_our_loop(kind: Any) -> type:
    """Returns a subclass with our decoding loops. The public `custom_generate` would not be given the tokenizer."""
    members = {"_sample": decode, "_assisted_decoding": decode_with_drafts, "__module__": kind.__module__}
    return type(kind.__name__, (kind,), members)


class _FirstReleaseDecoder:
    """Unpickles a model that the first release compiled. That replaced three methods, which become the stock ones."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        model = state["model"]
        self.generate = vars(model)["generate"] = CompiledGenerate(model)
        self.prepare_cache = partial(type(model)._prepare_cache_for_generation, model)
        self.applies = partial(type(model)._valid_auto_compile_criteria, model)
        self.start = partial(type(model).get_compiled_call, model)
