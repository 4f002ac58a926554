"""One recorded call of a model's forward, with the buffers that its inputs are copied to."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_unflatten

from torch_gguf.hf.generation.cuda_graph import CudaGraph
from torch_gguf.hf.generation.recording import Recording, Unrecordable
from torch_gguf.hf.generation.static_cache import StaticView
from torch_gguf.hf.generation.tape import Tape
from torch_gguf.ops.dispatch import is_recording

RECORDINGS: dict[str, Callable[[], Recording]] = {"cpu": Tape, "cuda": CudaGraph}


class Step:
    """`leaves` and `structure` are the forward's arguments besides the cache, and then the cache's positions."""

    def __init__(
        self, forward: Callable[..., Any], leaves: Sequence[Any], structure: TreeSpec, device: torch.device
    ) -> None:
        self._forward, self._structure = forward, structure
        self._leaves = [
            leaf.to(device, copy=True).contiguous() if isinstance(leaf, Tensor) else leaf for leaf in leaves
        ]
        self.recording = RECORDINGS[device.type]()
        self.is_checked = False

    def record(self, view: StaticView, tensors: Sequence[Tensor]) -> None:
        """Leaves the cache as it was."""
        with view.undone() as rewind:
            before, token = view.others()[0], is_recording.set(True)
            try:
                output = self.recording.record(lambda: self.run_eagerly(view), tensors, rewind)
            finally:
                is_recording.reset(token)
            after, places = view.others()
            states = [holder[name] for holder, name in places]
        if after != before or any(map(operator.is_not, states, view.states)):
            raise Unrecordable("its forward replaces the cache's tensors instead of writing to them")
        self._kind = type(output)
        self._fields = {name: value for name, value in output.items() if value is not view.cache}
        self._cache_fields = [name for name in output if name not in self._fields]
        if others := [name for name, value in self._fields.items() if not isinstance(value, Tensor)]:
            raise Unrecordable(f"it returns {others[0].replace('_', ' ')}")

    def load(self, leaves: Sequence[Any]) -> None:
        with torch.inference_mode():
            for buffer, leaf in zip(self._leaves, leaves, strict=True):
                if isinstance(buffer, Tensor):
                    buffer.copy_(leaf, non_blocking=not buffer.is_cpu)  # The positions come from the host.

    def run_eagerly(self, view: StaticView) -> Any:
        """The model's forward on the buffers, without advancing the cache."""
        arguments, cache_name, positions = tree_unflatten(self._leaves, self._structure)
        with view.fixed(positions):
            return self._forward(**arguments, **{cache_name: view.cache})

    def output(self, view: StaticView) -> Any:
        """The result of the last run, in memory of its own."""
        fields = {name: value.clone() for name, value in self._fields.items()}
        return self._kind(**fields, **dict.fromkeys(self._cache_fields, view.cache))
