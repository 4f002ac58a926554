"""`compile`: makes `generate` replay a recording of the model's own decoding step."""

import contextlib
import warnings
from collections import deque
from functools import partial
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from torch_gguf.hf.generation.fingerprint import fingerprint
from torch_gguf.hf.generation.generation import Generation, Recordings, device_obstacle
from torch_gguf.pickling import PickledByKey

Model = TypeVar("Model", bound=nn.Module)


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
    if obstacle := device_obstacle(inner):
        raise ValueError(f"cannot compile this model's decoding: {obstacle}")
    if not isinstance(vars(inner).setdefault("generate", CompiledGenerate(inner)), CompiledGenerate):
        warnings.warn("this model is not compiled: its `generate` has been replaced", stacklevel=2)
    return model


class CompiledGenerate(PickledByKey):
    """Stands in for a model's `generate`."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._idle: deque[Recordings] = deque(maxlen=4)  # each running generation has its own

    def __call__(self, inputs: Any = None, generation_config: Any = None, *args: Any, **kwargs: Any) -> Any:
        model, generate = self.model, type(self.model).generate
        settings = generation_config or model.generation_config
        if kwargs.get("disable_compile", settings.disable_compile):
            return generate(model, inputs, generation_config, *args, **kwargs)
        recordings = self._borrow()
        # A twin shares every module and hook. Only its `forward` differs, so other threads and plain calls see nothing.
        twin = object.__new__(type(model))
        vars(twin).update(vars(model), forward=(generation := Generation(model, recordings)))
        # For a compiled step on CUDA, `generate` queues the next token before it reads whether this one was the last.
        vars(twin)["_valid_auto_compile_criteria"] = lambda *_: not generation.is_eager
        vars(twin)["get_compiled_call"] = lambda *_: twin
        try:
            return generate(twin, inputs, generation_config, *args, **kwargs)
        finally:
            del vars(twin)["get_compiled_call"]  # The cycle would hold the cache until the next garbage collection.
            recordings.release_cache()
            self._idle.append(recordings)

    @property
    def __wrapped__(self) -> Any:
        """For `inspect.signature`."""
        return partial(type(self.model).generate, self.model)

    def _borrow(self) -> Recordings:
        current = fingerprint(self.model)
        with contextlib.suppress(IndexError):
            while (recordings := self._idle.pop()).fingerprint != current:
                pass
            return recordings
        return Recordings(current)

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model}

    def __setstate__(self, state: dict[str, Any]) -> None:
        CompiledGenerate.__init__(self, state["model"])


class _FirstReleaseDecoder:
    """Unpickles a model that the first release compiled. That replaced three methods, which become the stock ones."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        model = state["model"]
        self.generate = vars(model)["generate"] = CompiledGenerate(model)
        self.prepare_cache = partial(type(model)._prepare_cache_for_generation, model)
        self.applies = partial(type(model)._valid_auto_compile_criteria, model)
        self.start = partial(type(model).get_compiled_call, model)
