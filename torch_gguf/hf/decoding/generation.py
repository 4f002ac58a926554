"""The forward calls of one generation: each short one is replayed from a recording, and the rest run as they are."""

import contextlib
import contextvars
import inspect
import time
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_gguf.backends.low_rank import Copies
from torch_gguf.errors import NotFiniteError
from torch_gguf.hf.decoding import cuda_graph, last_layer, prompts
from torch_gguf.hf.decoding.recorder import OtherBranch, Unrecordable
from torch_gguf.hf.decoding.recordings import Recordings
from torch_gguf.hf.decoding.static_cache import StaticView
from torch_gguf.hf.decoding.step import Step
from torch_gguf.hf.decoding.survey import Survey
from torch_gguf.hf.decoding.widening import widened
from torch_gguf.hf.fused.kv_cache import CACHE_NAMES
from torch_gguf.internals.of_torch import tree_leaves

_MOST_TOKENS = 32  # in a call that is worth recording, such as one that checks a draft
_CHECK_SECONDS = 0.25  # how soon a change by another thread takes effect
_QUIET_STEPS = 16  # with no code of the user's between them, after which a copy of some weights is likely to pay
_MOST_RESHAPES = 2  # in a row
_CALLS_PER_CHANGE, _FREE_CHANGES = 16, 6  # A recording costs several eager steps, so the model must not change oftener.

is_loop_replay_off = contextvars.ContextVar("is_loop_replay_off", default=False)


@contextlib.contextmanager
def without_loop_replay() -> Iterator[None]:
    """A context in which a base model runs its stock `forward`, without the replay of `plain_calls.py`."""
    token = is_loop_replay_off.set(True)
    try:
        yield
    finally:
        is_loop_replay_off.reset(token)


def why_device_unsupported(model: Any) -> str | None:
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        return "it is spread over several devices"
    if model.device.type not in ("cpu", "cuda"):
        return f"it is on {model.device.type}, and only cpu and cuda are supported"
    return None


class _WeightCopies:
    """Keeps copies of weights in a layout that is faster to read, while nothing can have changed the originals."""

    def __init__(self) -> None:
        self._copies: Copies = {}
        self._quiet_steps = 0
        self._writes: int | None = None

    def for_next_step(self) -> Copies | None:
        self._quiet_steps += 1
        return self._copies if self._quiet_steps > _QUIET_STEPS else None

    def check(self, writes: int | None) -> None:
        """Drops the copies if the count of writes to the model's tensors has changed, or is None for unknown."""
        if writes is None or writes != self._writes:
            self._copies, self._quiet_steps, self._writes = {}, 0, writes


class Generation:
    """Replaces a model's `forward` during `generate`: replays short calls, and passes long ones to the model.

    Args:
        model: the module whose forward is replaced.
        recordings: which no other running generation has.
        warns: whether to say why the generation runs eagerly.
        gets_prompts: whether a call of several tokens may be a prompt's. Otherwise each is recorded at once.
    """

    def __init__(self, model: Any, recordings: Recordings, warns: bool, gets_prompts: bool = True) -> None:
        self.__wrapped__ = model.forward  # `generate` reads its signature
        self._model, self._recordings, self._warns = model, recordings, warns
        self._gets_prompts = gets_prompts
        self._pads_prompts = gets_prompts and not recordings.same_bits and cuda_graph.is_graphed(model.device)
        self._prefix = "decoder_" if model.config.is_encoder_decoder else ""
        self._takes_mask = f"{self._prefix}attention_mask" in inspect.signature(model.forward).parameters
        self._survey: Survey | None = None
        self._view: StaticView | None = None
        self._last: Step | None = None  # if the last call was a replay of one token
        self._by_width: dict[int, Step] = {}  # the last step for each count of tokens, while it fits the cache
        self._tensors: list[Tensor] = []
        self._copies = _WeightCopies()
        self._seen: set[Hashable] = set()
        self._calls = self._changes = self._reshapes = 0
        self._next_check = 0.0
        self._is_eager = self._has_changed = False

    @without_loop_replay()
    def __call__(self, *args: Any, **arguments: Any) -> Any:
        ids, self._last = arguments.get(f"{self._prefix}input_ids"), None
        kept, self._by_width = self._by_width, {}  # An eager call may replace the cache's tensors.
        if not (self._is_eager or args or ids is None or torch.is_grad_enabled()):
            try:
                if self._pads_prompts and (output := self._read_prompt(arguments, ids)) is not None:
                    return output
                if ids.shape[1] <= _MOST_TOKENS and (output := self._replay(arguments, ids, kept)) is not None:
                    return output
                if last_layer.can_shorten(self._model, arguments) and not self._current_survey().foreign:
                    return type(self._model).forward(last_layer.shortened(self._model), **arguments)
            except Unrecordable as reason:
                self._give_up(str(reason))
        with widened(self._model):
            return self._model.forward(*args, **arguments)

    @property
    def runs_python(self) -> bool:
        """Whether the last step called a user's code."""
        return self._last is None or self._last.runs_python

    @property
    def has_states(self) -> bool:
        """Whether a step overwrites part of the cache, as a recurrent layer does, and so cannot be taken back."""
        return bool(self._view and self._view.states)

    def replay_next(
        self, cache: Any, ids: Tensor, finish: Callable[[Tensor], Any] | None, may_have_changed: bool
    ) -> Step | None:
        """Runs the last call again on the next token, with no call of `forward`. See `Step.replay_next`.

        That call must have been on `cache`. A processor may have made its own since, as guidance does.

        Returns None if that cannot be done. Otherwise the token joins the cache only when `commit` is called.
        `may_have_changed` says whether a user's code has run since the last step.
        """
        step, view = self._last, self._view
        if not (step and view and view.cache is cache and view.has_room()):
            return None
        if not self._still_fits(step, may_have_changed):
            return None
        try:
            step.replay_next(ids, finish, self._prefix, self._copies.for_next_step())
        except (OtherBranch, OverflowError) as error:
            self._check_retry(error)
            self._last = None
            return None
        self._calls += 1
        return step

    def replay_again(self, cache: Any, arguments: dict[str, Any], may_have_changed: bool) -> dict[str, Tensor] | None:
        """Replays an earlier call of this width on new input values, without the checks of a call of `forward`.

        Returns its outputs, which the next replay overwrites, or None if `forward` has to be called.
        """
        view, count = self._view, arguments["input_ids"].shape[1]
        step, self._last = self._by_width.get(count), None
        if not (
            step
            and view
            and view.cache is cache
            and view.prepare_again(count)
            and self._still_fits(step, may_have_changed)
        ):
            return None
        try:
            step.replay_on(arguments, view.positions(count))
        except (OtherBranch, OverflowError) as error:
            self._check_retry(error)
            return None
        view.advance()
        self._calls, self._last = self._calls + 1, step if count == 1 else None
        return step.outputs

    def _still_fits(self, step: Step, may_have_changed: bool) -> bool:
        """Whether the model and the cache are unchanged. Unless a user's code has run, it checks only now and then."""
        assert self._view is not None and self._survey is not None
        if (calls_user := may_have_changed or step.runs_python) or time.monotonic() > self._next_check:
            if not (self._view.is_untouched() and self._survey.is_current() and step.reads_the_same(self._survey)):
                return False
            self._next_check = time.monotonic() + _CHECK_SECONDS
            self._copies.check(None if calls_user else self._survey.count_writes())  # Another thread may write.
        return True

    def commit(self) -> None:
        """Adds the token of the last `replay_next` to the cache's length."""
        assert self._view is not None
        self._view.advance()

    def _check_retry(self, error: Exception) -> None:
        """Raises if a step whose keys overflowed float16 has already changed a state or run a user's code.

        Otherwise the caller repeats the step eagerly, which moves that layer's cache to float32.
        """
        if isinstance(error, OverflowError) and (self.has_states or (self._survey and self._survey.foreign)):
            raise NotFiniteError(f'{error}; load the model with precision="exact" or dtype=torch.bfloat16') from None

    def _give_up(self, reason: str) -> None:
        self._is_eager = True
        if self._warns:
            warnings.warn(f"this generation is not compiled: {reason}", stacklevel=1)

    def _current_survey(self) -> Survey:
        """Returns an up-to-date survey of the model, and drops the recordings that no longer fit it."""
        self._calls += 1
        self._has_changed = self._survey is not None and not self._survey.is_current()
        if self._survey is None or self._has_changed:
            self._changes += self._has_changed
            self._survey, self._copies = self._recordings.survey_of(self._model), _WeightCopies()
        if self._changes > _FREE_CHANGES + self._calls // _CALLS_PER_CHANGE:
            raise Unrecordable("the model or its cache keeps changing")
        if self._survey.why_unsupported:
            raise Unrecordable(self._survey.why_unsupported)
        return self._survey

    def _read_prompt(self, arguments: dict[str, Any], ids: Tensor) -> Any:
        """Runs a generation's first call as a padded prompt. Returns None if it cannot be one."""
        self._pads_prompts = False
        cache_name = next((name for name in CACHE_NAMES if arguments.get(name) is not None), None)
        if cache_name is None or not (view := StaticView(arguments[cache_name])).takes_padding:
            return None
        inputs = prompts.padded_inputs(self._model, arguments)
        if inputs is None or (survey := self._current_survey()).foreign:
            return None
        windows = tuple(getattr(layer, "sliding_window", None) for layer in view.layers)
        prompt = self._recordings.prompt((cache_name, windows, *map(_as_key, inputs.values())), cache_name)
        return prompt(self._model, survey, view, inputs, ids.shape[1])

    def _replay(self, arguments: dict[str, Any], ids: Tensor, by_width: dict[int, Step]) -> Any:
        """Replays a call, or records it if it is new. Returns None if it must run eagerly.

        `by_width` holds the steps that have fitted the cache so far, by their counts of tokens.
        """
        cache_name = next((name for name in CACHE_NAMES if arguments.get(name) is not None), None)
        if cache_name is None:
            raise Unrecordable("it uses no cache")
        view, count = self._view, ids.shape[1]
        if view is None or view.cache is not arguments[cache_name]:
            self._view = view = StaticView(arguments[cache_name])
        if view.is_empty:
            self._view = None  # The prompt may add layers to the cache.
            return None
        earlier, survey = self._survey, self._current_survey()
        # Other attention than ours changes its bits with the mask. An eager step under this survey shows which runs.
        if self._recordings.same_bits and (count > 1 or survey is not earlier or survey.foreign or not view.is_fused):
            return None
        cache_key = view.prepare(count)
        unused = cache_name, "tokenizer"  # `generate` takes one for stop strings, and hands it on.
        used = {name: value for name, value in arguments.items() if name not in unused}
        if (kinds := used.get("mm_token_type_ids")) is not None:  # which in transformers 5.17 grows with the text
            used["mm_token_type_ids"] = kinds[:, -count:]
        if used.get("output_attentions"):
            raise Unrecordable("it returns attentions")
        if (fixed := self._with_fixed_mask(used, ids, view)) is None:
            return None
        inputs = fixed, view.positions(count)
        leaves = tree_leaves(inputs)
        key = cache_key, cache_name, tuple(fixed), *map(_as_key, leaves)

        # It is probably the end of a prompt, which will not come again.
        if count > 1 and self._gets_prompts and key not in self._seen:
            self._seen.add(key)
            return None
        step = self._recordings.steps.pop(key, None)
        if step and not step.reads_the_same(survey):
            step = None
        if step:
            self._recordings.keep(key, step)
        if list(map(id, view.tensors)) != list(map(id, self._tensors)):  # The cache has outgrown its memory.
            self._recordings.release(but=step)
            self._tensors, by_width = view.tensors, {}
        if step and step.why_unsupported:
            raise Unrecordable(step.why_unsupported)
        try:
            if step:
                step.attach(survey, view)
                output = step.replay(leaves, view.cache)
            else:
                self._changes += count == 1 and not self._has_changed  # The cache may keep changing too.
                step = Step(inputs, cache_name, self._model.device, self._recordings.pool)
                output = step.record(self._model, survey, view, self._recordings.same_bits)
                self._adopt(key, step)
        except (OtherBranch, OverflowError) as error:
            self._check_retry(error)
            self._recordings.steps.pop(key, None)
            return None
        view.advance()
        self._next_check = 0.0
        self._last = step if count == 1 and not step.why_unsupported else None
        if not step.why_unsupported:
            self._by_width = (by_width if survey is earlier else {}) | {count: step}
        return output

    def _adopt(self, key: Hashable, step: Step) -> None:
        """Keeps a new recording, unless its step had to grow the cache's states to their final size."""
        self._reshapes = self._reshapes + 1 if step.has_reshaped_cache else 0
        if 0 < self._reshapes <= _MOST_RESHAPES:
            return
        self._recordings.keep(key, step)
        self._recordings.has_states = self.has_states
        if step.why_unsupported:
            self._give_up(step.why_unsupported)

    def _with_fixed_mask(self, arguments: dict[str, Any], ids: Tensor, view: StaticView) -> dict[str, Any] | None:
        """Widens the padding mask to the cache's capacity, or returns None. The causal mask hides the empty slots."""
        name = f"{self._prefix}attention_mask"
        mask, (batch, count), width = arguments.get(name), ids.shape, view.mask_width
        if mask is None:
            return arguments | {name: ids.new_ones(batch, width)} if width and self._takes_mask else arguments
        if not isinstance(mask, Tensor) or mask.dim() != 2 or (count > 1 and not mask[:, -count:].all()):
            return None  # recurrent layers look for this call's padding at the mask's end
        return arguments | {name: F.pad(mask, (0, width - mask.shape[1]), value=1) if width else mask[:, -count:]}


def _as_key(leaf: Any) -> Hashable:
    """The part of an argument that a recording depends on: a tensor's shape and dtype, or a plain value."""
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype
    if not isinstance(leaf, bool | int | float | str | None):
        raise Unrecordable(f"its forward is given a {type(leaf).__name__}")
    return type(leaf).__name__, leaf  # As `output_hidden_states`, True is not layer 1.
