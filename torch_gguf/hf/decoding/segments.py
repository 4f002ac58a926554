"""Runs the modules that hold a user's code as Python, between the replayed parts of a step.

Such a module sees what it would in an eager step: tensors of its own, and a cache and a mask of their true length.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_gguf.hf.decoding.recorder import Buffer, Recorder, Unrecordable
from torch_gguf.hf.decoding.static_cache import StaticView
from torch_gguf.internals.of_torch import own_children, tree_flatten, tree_leaves, with_children, write_count

_PLAIN = bool | int | float | str | None | torch.dtype | torch.device


@dataclass
class SegmentContext:
    """The foreign modules and the cache that a step's segments use in the present generation."""

    modules: Mapping[str, nn.Module] | None = None  # by their paths
    view: StaticView | None = None


def with_replaced(module: nn.Module, replacements: Mapping[str, nn.Module]) -> Any:
    """Returns a twin of `module` that has other modules at these paths."""
    if not replacements or "" in replacements:
        return replacements.get("", module)
    inside: dict[str, dict[str, nn.Module]] = {}
    for path, replacement in replacements.items():
        child, _, rest = path.partition(".")
        inside.setdefault(child, {})[rest] = replacement
    children = own_children(module)
    return with_children(module, children | {name: with_replaced(children[name], inside[name]) for name in inside})


class Placeholder(nn.Module):
    """Takes a foreign module's place while a step is recorded, and adds each call of it to the tape as a `Segment`.

    `on_read` is told the path and the name of each attribute that stock code reads.
    """

    def __init__(
        self, path: str, context: SegmentContext, recorder: Recorder, on_read: Callable[[str, str], None]
    ) -> None:
        super().__init__()
        vars(self).update(_path=path, _context=context, _recorder=recorder, _on_read=on_read)

    def __getattr__(self, name: str) -> Any:
        own = vars(self)
        value = getattr(own["_context"].modules[own["_path"]], name)
        if isinstance(value, _PLAIN | Tensor):
            own["_on_read"](own["_path"], name)
        else:
            own["_recorder"].refuse(f"its forward uses the {name} of {own['_path']}, which has a hook or other code")
        return value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._recorder.paused():
            try:
                segment = Segment(self._path, self._context, args, kwargs)
            except Unrecordable as reason:
                self._recorder.refuse(str(reason))
                return self._context.modules[self._path](*args, **kwargs)
            return segment.record(self._recorder)


class Segment:
    """A tape's entry that calls one foreign module as Python, on copies of its inputs."""

    def __init__(self, path: str, context: SegmentContext, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        assert context.modules is not None and context.view is not None
        self._path, self._context, view = path, context, context.view
        self._written = view.written()
        self._leaves, self._structure = tree_flatten((args, kwargs))
        self._cache_places = [index for index, leaf in enumerate(self._leaves) if leaf is view.cache]
        for index in self._cache_places:
            self._leaves[index] = None
        has_dict = any(isinstance(value, Mapping) for value in (*args, *kwargs.values()))  # which it may write to
        would_see_slots = view.has_slot_biases or (self._cache_places and view.is_compressed)
        if has_dict or would_see_slots or not all(map(self._can_pass, self._leaves)):
            raise Unrecordable(f"its {path} has a hook or other code, and takes more than tensors")

        own = [getattr(module, "layer_idx", None) for module in context.modules[path].modules()]
        masks = [value for name, value in kwargs.items() if "mask" in name]
        masks += args[1:] if any(index is not None for index in own) else ()
        self._masks = {
            index: view.layer_for_mask(leaf, own)
            for index, leaf in enumerate(self._leaves)
            if any(leaf is mask for mask in masks) and view.is_fixed_mask(leaf)
        }

    def _can_pass(self, leaf: Any) -> bool:
        assert self._context.view is not None
        return not self._context.view.holds(leaf) if type(leaf) is Tensor else isinstance(leaf, _PLAIN)

    def record(self, recorder: Recorder) -> Any:
        """Makes the call, adds it to the tape, and returns its result in new memory."""
        results, structure = tree_flatten(self._call())
        if not all(map(self._can_pass, results)):
            recorder.refuse(f"its {self._path} has a hook or other code, and returns more than new tensors")
            return structure.unflatten(results)
        results = [leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in results]
        recorder.add_temporaries([leaf for leaf in results if isinstance(leaf, Tensor)])
        self._leaves, self._results = recorder.for_tape(self._leaves), recorder.for_tape(results)
        self._buffers: list[Buffer | None] = [
            recorder.buffer_of(leaf) if isinstance(leaf, Tensor) else None for leaf in results
        ]
        recorder.entries.append(self)
        return structure.unflatten(results)

    def finish(self) -> None:
        """Ends the recording. A result that nothing reads, such as attention's weights, may change its shape."""
        self._is_read = [buffer is None or buffer.last_use > buffer.first_use for buffer in self._buffers]
        del self._buffers

    def __call__(self) -> None:
        results = tree_leaves(self._call())
        if len(results) != len(self._results) or not all(map(_deliver, results, self._results, self._is_read)):
            raise RuntimeError(
                f"{self._path} returned another kind of result than for the last token, so the rest of the step cannot "
                "be replayed; pass disable_compile=True to generate"
            )

    def _call(self) -> Any:
        modules, view = self._context.modules, self._context.view
        assert modules is not None and view is not None
        sources = list(self._leaves)
        for index, layer in self._masks.items():
            sources[index] = view.cut_mask(sources[index], layer)
        with torch.inference_mode(False):  # so that they count their versions
            given = [leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in sources]
        for index in self._cache_places:
            given[index] = view.cache
        args, kwargs = self._structure.unflatten(given)
        with view.as_dynamic(self._written):
            result = modules[self._path](*args, **kwargs)
        for source, copy in zip(sources, given, strict=True):
            if isinstance(copy, Tensor) and write_count(copy):
                source.copy_(copy)
        return result


def _deliver(result: Any, target: Any, is_read: bool) -> bool:
    """Copies a module's result to the tape's buffer for it. Returns False if it has another shape or kind."""
    if not is_read:
        return True
    if not isinstance(target, Tensor):
        return not isinstance(result, Tensor) and result == target
    if fits := isinstance(result, Tensor) and result.shape == target.shape:
        target.copy_(result.detach())
    return fits
