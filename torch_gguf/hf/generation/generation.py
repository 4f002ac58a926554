"""The forward calls of one generation: each short one is replayed from a recording, and the rest run as they are."""

import inspect
import warnings
from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_flatten

from torch_gguf.hf.generation.cache_memory import CacheMemory
from torch_gguf.hf.generation.recording import Unrecordable
from torch_gguf.hf.generation.static_cache import StaticView
from torch_gguf.hf.generation.step import RECORDINGS, Step
from torch_gguf.hf.hooks import has_global_hooks, is_hooked
from torch_gguf.hf.kv_cache import CACHE_NAMES

_MOST_TOKENS = 32  # in a call that is worth recording, such as one that checks a draft
_KEPT_STEPS = 16  # each holds its own temporaries
# The share of the logits by which a replay may differ from the forward on its buffers, and on the usual cache. The
# second sums in another order, which rounding to int8 or bfloat16 magnifies.
_SAME_BUFFERS, _USUAL_CACHE = 1e-5, 0.1


class Recordings:
    """The recorded steps of a model, for as long as it has this fingerprint."""

    def __init__(self, fingerprint: Any) -> None:
        self.fingerprint = fingerprint
        self.steps: dict[Hashable, Step | None] = {}  # None for a shape that has been seen once; the oldest first
        self.memory = CacheMemory()

    def keep(self, key: Hashable, step: Step | None) -> None:
        self.steps[key] = step
        if len(self.steps) > _KEPT_STEPS:
            del self.steps[next(iter(self.steps))]

    def release_cache(self) -> None:
        self.memory.send_away()
        for step in filter(None, self.steps.values()):
            step.recording.release()


class Generation:
    """Stands in for the model's `forward`."""

    def __init__(self, model: Any, recordings: Recordings) -> None:
        self.__wrapped__ = self._forward = model.forward  # `generate` reads its signature
        self._recordings, self._device = recordings, model.device
        self._prefix = "decoder_" if model.config.is_encoder_decoder else ""
        self._takes_mask = f"{self._prefix}attention_mask" in inspect.signature(self._forward).parameters
        self._view: StaticView | None = None
        self.is_eager = False
        if obstacle := device_obstacle(model) or _hook_obstacle(model):
            self._give_up(obstacle)

    def __call__(self, *args: Any, **arguments: Any) -> Any:
        ids = arguments.get(f"{self._prefix}input_ids")
        if not (self.is_eager or args or ids is None or ids.shape[1] > _MOST_TOKENS or torch.is_grad_enabled()):
            try:
                if (output := self._replay(arguments, ids)) is not None:
                    return output
            except Unrecordable as obstacle:
                self._give_up(str(obstacle))
        return self._forward(*args, **arguments)

    def _give_up(self, obstacle: str) -> None:
        self.is_eager = True
        warnings.warn(f"this generation is not compiled: {obstacle}", stacklevel=1)

    def _replay(self, arguments: dict[str, Any], ids: Tensor) -> Any:
        """The output of the call, or None if it is to run as it is."""
        cache_name = next((name for name in CACHE_NAMES if arguments.get(name) is not None), None)
        if cache_name is None:
            raise Unrecordable("it uses no cache")
        view, count = self._view, ids.shape[1]
        if view is None or view.cache is not arguments[cache_name] or view.is_empty:
            self._view = view = StaticView(arguments[cache_name])
        if view.is_empty:
            return None
        cache_key, tensors = view.prepare(count)
        unused = cache_name, "tokenizer"  # `generate` takes one for stop strings, and hands it on.
        used = {name: value for name, value in arguments.items() if name not in unused}
        if (kinds := used.get("mm_token_type_ids")) is not None:  # which in transformers 5.17 grows with the text
            used["mm_token_type_ids"] = kinds[:, -count:]
        fixed = self._with_fixed_mask(used, ids, view)
        if fixed is None:
            return None
        leaves, structure = tree_flatten((fixed, cache_name, view.positions(count)))
        key = cache_key, tuple(fixed), *map(_as_key, leaves)

        was_seen, step = key in self._recordings.steps, self._recordings.steps.pop(key, None)
        self._recordings.memory.take_in(tensors)
        if step and step.recording.attach(tensors) and self._run(step, leaves, view):
            view.advance(count)
            output = step.output(view)
        elif count > 1 and not was_seen:  # probably the end of a prompt, which will not come again
            step = output = None
        else:
            step = Step(self._forward, leaves, structure, self._device)
            output = self._record(step, view, tensors, arguments)
        self._recordings.keep(key, None if self.is_eager else step)
        return output

    def _record(self, step: Step, view: StaticView, tensors: list[Tensor], arguments: dict[str, Any]) -> Any:
        """Records a call, and checks that fixed buffers do not change its result."""
        step.record(view, tensors)
        output = self._forward(**arguments)
        if not _is_close(step.output(view).logits, output.logits, _USUAL_CACHE):
            self._give_up("its forward gives other logits over a static cache")
        return output

    def _run(self, step: Step, leaves: list[Any], view: StaticView) -> bool:
        """Replays a call. The first replay, which has other inputs than the recorded call, is checked."""
        step.load(leaves)
        if step.is_checked:
            return step.recording.replay()
        with view.undone() as rewind:
            expected = step.run_eagerly(view).logits
        if not step.recording.replay():
            return False
        if not _is_close(step.output(view).logits, expected, _SAME_BUFFERS):
            rewind()
            raise Unrecordable("its forward depends on something that a recording cannot see, such as chance")
        step.is_checked = True
        return True

    def _with_fixed_mask(self, arguments: dict[str, Any], ids: Tensor, view: StaticView) -> dict[str, Any] | None:
        """The arguments with a padding mask as wide as the cache's memory. The causal mask hides the unwritten part."""
        name = f"{self._prefix}attention_mask"
        mask, (batch, count), width = arguments.get(name), ids.shape, view.mask_width
        if mask is None:
            return arguments | {name: ids.new_ones(batch, width)} if width and self._takes_mask else arguments
        if not isinstance(mask, Tensor) or mask.dim() != 2 or (count > 1 and not mask[:, -count:].all()):
            return None  # recurrent layers look for this call's padding at the mask's end
        return arguments | {name: F.pad(mask, (0, width - mask.shape[1]), value=1) if width else mask[:, -count:]}


def _as_key(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype
    if not isinstance(leaf, bool | int | float | str | None):
        raise Unrecordable(f"its forward is given a {type(leaf).__name__}")
    return leaf


def _is_close(actual: Tensor, expected: Tensor, share: float) -> bool:
    """A model may rule tokens out with minus infinity."""
    actual, expected = (each.float().nan_to_num(0, 0, 0) for each in (actual, expected))
    return actual.shape == expected.shape and bool((actual - expected).norm() <= share * expected.norm())


def device_obstacle(model: Any) -> str | None:
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        return "it is spread over several devices"
    if model.device.type not in RECORDINGS:
        return f"it is on {model.device.type}, and only {' and '.join(RECORDINGS)} are supported"
    return None


def _hook_obstacle(model: Any) -> str | None:
    """The model's own hooks still run, around the replay."""
    if has_global_hooks() or any(is_hooked(module) for module in model.modules() if module is not model):
        return "a replay would skip the model's forward hooks"
    return None
