"""One recorded call of a model's forward, with the buffers that its inputs are copied to."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torch_gguf.backends.low_rank import Copies
from torch_gguf.hf.decoding import lowering
from torch_gguf.hf.decoding.cuda_graph import Pool
from torch_gguf.hf.decoding.recorder import Recorder
from torch_gguf.hf.decoding.segments import Placeholder, Segment, SegmentContext, with_replaced
from torch_gguf.hf.decoding.static_cache import StaticView
from torch_gguf.hf.decoding.survey import Survey, describe_leaf
from torch_gguf.hf.decoding.tape import Program, Tape
from torch_gguf.internals.of_torch import tree_flatten

aten = torch.ops.aten
_HIDDEN_STATES = "hidden_states", "decoder_hidden_states", "encoder_hidden_states"


class Step:
    """A forward call that can be repeated with other inputs of the same shapes.

    Args:
        inputs: the forward's arguments besides the cache, and the cache's `positions`.
        cache_name: the argument that takes the cache.
        device: the model's.
        pool: for its CUDA graphs.
    """

    def __init__(
        self, inputs: tuple[dict[str, Any], Tensor], cache_name: str, device: torch.device, pool: Pool
    ) -> None:
        leaves, structure = tree_flatten(inputs)
        with torch.inference_mode(False):
            self._leaves = [
                leaf.detach().to(device, copy=True).contiguous() if isinstance(leaf, Tensor) else leaf
                for leaf in leaves
            ]
        self._arguments, self._positions = structure.unflatten(self._leaves)
        self._cache_name, self._device, self._pool = cache_name, device, pool
        self._context = SegmentContext()
        self._reads: dict[tuple[str, str], Any] = {}  # what stock code took from foreign modules
        self._tape: Any = None
        self._next: Program | None = None
        self._next_made_for: tuple[Any, ...] = ()
        self.why_unsupported: str | None = None

    def record(self, model: Any, survey: Survey, view: StaticView, same_bits: bool) -> Any:
        """Runs and records the call, and returns its output. It sets `why_unsupported` if it cannot be replayed."""

        def note_read(path: str, name: str) -> None:
            self._reads[path, name] = describe_leaf(getattr(survey.foreign[path], name))

        # Other shapes would each compile their own chains. A user's code must not run twice, as a chained step does.
        ids = self._arguments.get("decoder_input_ids", self._arguments.get("input_ids"))
        recorder = Recorder(self._device, view.tensors, same_bits, may_chain=ids.numel() == 1 and not survey.foreign)
        before, states = view.describe_states(), [state.clone() for state in view.states if recorder.chains]
        self._context.modules, self._context.view = survey.foreign, view
        holders = {path: Placeholder(path, self._context, recorder, note_read) for path in survey.foreign}
        with view.as_static(self._positions), recorder.recording():
            twin = with_replaced(model, holders)
            output = type(model).forward(twin, **self._arguments, **{self._cache_name: view.cache})
            view.keep_states_in_place()
        fields = {name: value for name, value in output.items() if value is not view.cache}
        self.has_reshaped_cache = view.describe_states() != before or not view.has_same_states()
        if self.has_reshaped_cache:
            recorder.refuse("its forward replaces the cache's tensors instead of writing to them")
        # A module that runs as Python would hand its hidden states to transformers, and not to the tape.
        tuples = () if survey.foreign else _HIDDEN_STATES
        if others := [name for name, value in fields.items() if not (isinstance(value, Tensor) or name in tuples)]:
            recorder.refuse(f"it returns {others[0].replace('_', ' ')}")
        self.why_unsupported = recorder.why_unsupported
        if not self.why_unsupported:
            self._kind, self._cache_fields = type(output), [name for name in output if name not in fields]
            self._fields = {name: recorder.for_tape(value) for name, value in fields.items()}
            self._segments = [entry for entry in recorder.entries if isinstance(entry, Segment)]
            for segment in self._segments:
                segment.finish()
            self._tape = Tape(recorder, self._memory_of(survey, view), self._device, self._pool)
            self.attach(survey, view)
            if recorder.chains:  # Once more from the same state, so that this call has the bits of later ones.
                for state, values in zip(view.states, states, strict=True):
                    state.copy_(values)
                return self.replay(self._leaves, view.cache)
        return output

    def _memory_of(self, survey: Survey, view: StaticView) -> list[UntypedStorage]:
        read = [getattr(survey.foreign[path], name) for path, name in self._reads]
        tensors = [getattr(value, "blocks", value) for value in read if isinstance(value, Tensor)]
        return [*survey.storages, *(tensor.untyped_storage() for tensor in (*tensors, *view.tensors))]

    def reads_the_same(self, survey: Survey) -> bool:
        """Whether the attributes that stock code read from foreign modules still have their recorded values."""
        modules, reads = survey.foreign, self._reads.items()
        return all(describe_leaf(getattr(modules[path], name, None)) == found for (path, name), found in reads)

    @property
    def runs_python(self) -> bool:
        return bool(self._segments)

    @property
    def logits(self) -> Tensor:
        """The last token's logits, which the next replay overwrites."""
        return self._fields["logits"][:, -1]

    @property
    def outputs(self) -> dict[str, Tensor]:
        """The fields of the forward's result, by name. The next replay overwrites them."""
        return self._fields

    def attach(self, survey: Survey, view: StaticView) -> None:
        """Points the tape at this model's and this cache's memory, if that has moved, as it does in `share_memory_`."""
        self._context.modules, self._context.view = survey.foreign, view
        if self._tape.attach(self._memory_of(survey, view)):
            self._next, self._next_made_for = None, ()

    def release(self) -> None:
        """Drops the references to the model and the cache, so that an idle recording keeps neither alive."""
        self._context.modules = self._context.view = None
        self._next, self._next_made_for = None, ()
        if self._tape:
            self._tape.release()

    def replay(self, leaves: Sequence[Any], cache: Any) -> Any:
        """Replays the step on these flattened inputs, and returns a copy of its output."""
        for buffer, leaf in zip(self._leaves, leaves, strict=True):
            if isinstance(buffer, Tensor):
                buffer.copy_(leaf, non_blocking=not buffer.is_cpu)  # The positions come from the host.
        self._tape.run()
        fields = {name: _copied(value) for name, value in self._fields.items()}
        return self._kind(**fields, **dict.fromkeys(self._cache_fields, cache))

    def replay_on(self, arguments: dict[str, Any], positions: Tensor) -> None:
        """Replays the step with new values for these arguments. The result is in `outputs`."""
        for name, value in arguments.items():
            if isinstance(value, Tensor):
                self._arguments[name].copy_(value)
        self._positions.copy_(positions, non_blocking=not self._positions.is_cpu)
        self._tape.run()

    def replay_next(
        self, ids: Tensor, finish: Callable[[Tensor], Any] | None, prefix: str, copies: Copies | None
    ) -> None:
        """Replays the last call one position later, on these ids.

        Args:
            ids: a tensor that holds the next token of each row.
            finish: takes the logits, and returns an entry for the tape's end, such as the sampler's. It is called
                again only when it is replaced.
            prefix: what the names of the decoder's arguments start with.
            copies: may keep weights in a faster layout. Pass None once anything may have written to the weights.
        """
        copies = copies if self._tape.gains_by_copies else None
        if not (self._next and all(map(operator.is_, self._next_made_for, (ids, finish, copies)))):
            before = lowering.entries_for(aten.copy_.default, self._arguments[f"{prefix}input_ids"], ids)
            for counter in (self._positions, self._arguments.get(f"{prefix}position_ids")):
                before += [] if counter is None else lowering.entries_for(aten.add_.Tensor, counter, 1)
            after = [finish(self.logits)] if finish else []
            self._next = self._tape.between(before, after, copies)
            self._next_made_for = ids, finish, copies
        self._next()


def _copied(field: Any) -> Any:
    """Clones an output. Hidden states are a tuple, with None for the layers that were not asked for."""
    return tuple(map(_copied, field)) if isinstance(field, tuple) else None if field is None else field.clone()
