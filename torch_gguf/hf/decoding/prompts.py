"""Replays prompts on a GPU, which would otherwise spend most of a short prompt's time waiting for Python.

A recording has fixed shapes, so a prompt is padded at its end to one of a few widths. Causal attention hides the
padding, and the cache then forgets it. A prompt is padded whether or not it is replayed, and so has the same bits.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torch_gguf.hf.decoding.cuda_graph import Pool
from torch_gguf.hf.decoding.recorder import OtherBranch, Recorder
from torch_gguf.hf.decoding.static_cache import StaticView
from torch_gguf.hf.decoding.survey import Survey
from torch_gguf.hf.decoding.tape import Tape
from torch_gguf.hf.fused.kv_cache import CACHE_NAMES

# Few, since each is recorded anew. Most are whole tiles of the matmuls, so that the padding costs little.
WIDTHS = 1, 16, *range(64, 512, 64), *range(512, 1025, 128)

_PADDED = "input_ids", "position_ids"
_KNOWN = {*_PADDED, *CACHE_NAMES, "attention_mask", "logits_to_keep", "use_cache", "return_dict", "tokenizer"}
_SHOWING_TOKENS = "output_hidden_states", "output_attentions", "output_router_logits"
_ALIGNMENT = 512  # that of torch's own allocations on a GPU


def padded_inputs(model: Any, arguments: Mapping[str, Any]) -> dict[str, Tensor] | None:
    """Returns the tensors for a padded call with this result, or None if it is too long or could show its padding."""
    ids, mask, kept = map(arguments.get, ("input_ids", "attention_mask", "logits_to_keep"))
    if not all(type(arguments.get(name)) is Tensor for name in _PADDED) or not (type(kept) is int and kept == 1):
        return None
    assert ids is not None
    batch, count = ids.shape
    width = next((width for width in WIDTHS if count <= width <= WIDTHS[-1] // max(batch, 1)), None)
    others = (value for name, value in arguments.items() if name not in _KNOWN)
    if not (width and ids.numel() and arguments.get("use_cache") and arguments.get("return_dict")):
        return None
    if not all(value is None or value is False or (type(value) is dict and not value) for value in others):
        return None
    if any(getattr(model.config.get_text_config(), name, False) for name in _SHOWING_TOKENS):
        return None
    if mask is not None and not (type(mask) is Tensor and mask.shape == ids.shape and mask.all()):
        return None
    # The last token repeats with its position, since some families choose their RoPE by the greatest one.
    places = torch.arange(width, device=model.device).clamp_(max=count - 1)
    inputs = {name: arguments[name].to(model.device).index_select(-1, places) for name in _PADDED}
    return inputs | {"logits_to_keep": places[-1:].clone()}


class Prompt:
    """The padded prompts of one shape. The first runs eagerly, the second is recorded, and the others are replayed."""

    def __init__(self, cache_name: str, pool: Pool) -> None:
        self._cache_name, self._pool = cache_name, pool
        self._layout: dict[int, list[tuple[torch.Size, torch.dtype]]] = {}  # of the keys and values, by their layer
        self._tape: Tape | None = None
        self._is_recordable = True

    def __call__(self, model: Any, survey: Survey, view: StaticView, inputs: dict[str, Tensor], count: int) -> Any:
        """Fills an empty cache with the first `count` tokens of `inputs`, and returns the model's output."""
        forward = functools.partial(
            type(model).forward, model, **{self._cache_name: view.cache}, use_cache=True, return_dict=True
        )
        width, output = inputs["input_ids"].shape[1], None
        for layer in view.layers:
            layer.keeps_past = True
        if self._layout and self._is_recordable:
            cached = self._allocate(view, model)
            if self._tape is None:
                output = self._record(forward, inputs, survey, cached)
            elif (logits := self._replay(inputs, survey, cached)) is not None:
                output = self._kind(logits=logits, **{self._cache_field: view.cache})
                for index in self._layout:
                    view.layers[index].advance(width)
        if output is None:
            output = forward(**inputs)
        filled = {index: layer for index, layer in enumerate(view.layers) if layer.length}
        self._layout = self._layout or {
            index: [(each.memory.shape, each.memory.dtype) for each in layer.buffers] for index, layer in filled.items()
        }
        for layer in filled.values():
            layer.take_back(width - count)
        return output

    def _allocate(self, view: StaticView, model: Any) -> list[Tensor]:
        """Gives the cache the memory that the first prompt's had."""
        kinds = [kind for pair in self._layout.values() for kind in pair]
        parts = _in_one_block([math.prod(shape) * dtype.itemsize for shape, dtype in kinds], model.device, zeroed=True)
        with torch.inference_mode(False):  # A later call may run outside it.
            new = functools.partial(torch.empty, 0, device=model.device)
            cached = [
                new(dtype=dtype).set_(part).view(shape) for part, (shape, dtype) in zip(parts, kinds, strict=True)
            ]
            states = new(dtype=model.dtype)
        for index, keys, values in zip(self._layout, cached[::2], cached[1::2], strict=True):
            view.layers[index].start_in(keys, values, states)
        return cached

    def _record(self, forward: Any, inputs: dict[str, Tensor], survey: Survey, cached: list[Tensor]) -> Any:
        with torch.inference_mode(False):
            self._inputs = {name: tensor.clone() for name, tensor in inputs.items()}
        recorder = Recorder(cached[0].device, cached, same_bits=False)
        with recorder.recording():
            output = forward(**self._inputs)
        others = [name for name in output if name != "logits"]
        self._is_recordable = not recorder.why_unsupported and len(others) == 1
        if self._is_recordable:
            self._kind, self._cache_field, self._logits = type(output), others[0], recorder.for_tape(output.logits)
            result = recorder.buffer_of(output.logits)
            self._tape = Tape(recorder, _memory_of(survey, cached), cached[0].device, self._pool, result)
        return output

    def _replay(self, inputs: dict[str, Tensor], survey: Survey, cached: list[Tensor]) -> Tensor | None:
        """Returns the logits, or None if the call has to run eagerly."""
        tape: Any = self._tape
        try:
            scratch = _in_one_block(tape.scratch_sizes, cached[0].device, zeroed=False)
        except torch.OutOfMemoryError:  # An eager call needs less, and in smaller pieces.
            return None
        for name, tensor in inputs.items():
            self._inputs[name].copy_(tensor)
        try:
            tape.attach([*_memory_of(survey, cached), *scratch])
            tape.run()
        except OtherBranch:
            self._tape = None
            return None
        finally:
            tape.release()
        return self._logits.clone()


def _memory_of(survey: Survey, cached: list[Tensor]) -> list[UntypedStorage]:
    return [*survey.storages, *map(Tensor.untyped_storage, cached)]


def _in_one_block(sizes: Sequence[int], device: torch.device, zeroed: bool) -> list[UntypedStorage]:
    """Allocates storages side by side.

    torch tends to give a large block the address that it had in the last generation, whose graphs then serve again.
    """
    starts = [0, *itertools.accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]
    block = (torch.zeros if zeroed else torch.empty)(starts[-1], dtype=torch.uint8, device=device).untyped_storage()
    return [block[start : start + size] for start, size in zip(starts, sizes, strict=False)]
