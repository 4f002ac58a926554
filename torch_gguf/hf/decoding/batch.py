"""Continuous batching: each sequence is prefilled alone, and sequences of any lengths then share replayed steps."""

import contextlib
import inspect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from torch_gguf.hf.decoding import cache_rows
from torch_gguf.hf.decoding.generation import Generation, why_device_unsupported, without_loop_replay
from torch_gguf.hf.decoding.hidden_states import HiddenStateKeeper, WithHiddenStates, with_hidden_states
from torch_gguf.hf.decoding.recordings import IdleRecordings
from torch_gguf.hf.fused.kv_cache import CACHE_NAMES, COMPRESSED_LAYERS, CONVOLVING_LAYERS, capacity_for


class Output(NamedTuple):
    logits: Tensor  # [rows, tokens, vocabulary]
    hidden: Tensor | None  # [rows, tokens, width], if the runner returns them


@dataclass
class Row:
    """One sequence's KV cache and position."""

    cache: Any
    length: int = 0
    offset: int = 0  # of the positions. An image may take fewer of them than it has tokens.
    inputs: dict[str, Any] = field(default_factory=dict)  # that every step takes, such as an encoder's output


class Runner:
    """Prefills sequences on a model, and keeps its recorded steps. Call it and its batches without gradients.

    Args:
        model: one that can generate, or that acts like one.
        replays: whether to record steps, where the device allows.
        returns_hidden: whether to return the last hidden states too.

    Attributes:
        context: the most tokens in a sequence.
        rope_switch: the length beyond which Phi-3 rotates every key otherwise, so that all must be read again.
        can_batch: whether a row's logits are the same after padding.
        needs_single_tokens: whether a call of several tokens would forget the state, as in transformers' first Mamba.
    """

    def __init__(self, model: Any, replays: bool, returns_hidden: bool = False) -> None:
        self.model, self.replays, self.idle = model, replays and not why_device_unsupported(model), IdleRecordings()
        self.stepped: Any = WithHiddenStates(model) if returns_hidden else model
        self.is_encoder_decoder = bool(model.config.is_encoder_decoder)
        self._parameters = inspect.signature(model.forward).parameters
        self._cache_name = next(filter(CACHE_NAMES.__contains__, self._parameters), "past_key_values")
        config = model.config.get_text_config()
        self.vocabulary: int = config.vocab_size
        self.context: int = getattr(config, "max_position_embeddings", sys.maxsize)  # T5, BLOOM and Mamba have no limit
        rope = getattr(config, "rope_parameters", None) or {}
        is_long = rope.get("rope_type") == "longrope"
        self.rope_switch: int = rope["original_max_position_embeddings"] if is_long else sys.maxsize
        layers = [] if self.is_encoder_decoder else self.new_row().cache.layers
        counts_slots = any(isinstance(layer, COMPRESSED_LAYERS + CONVOLVING_LAYERS) for layer in layers)
        is_chunked = getattr(config, "attention_chunk_size", None)
        self.can_batch = not (self.is_encoder_decoder or is_long or counts_slots or is_chunked)
        self.needs_single_tokens = any(hasattr(module, "dt_proj") for module in model.modules())

    def new_row(self) -> Row:
        return Row(cache_rows.make_buffered(DynamicCache(config=self.model.config)))

    def encode_prompt(self, prompt: list[int]) -> Row:
        """Runs an encoder-decoder's encoder, and returns a row whose decoder has yet to read the start token."""
        encoded = self.model.get_encoder()(input_ids=torch.tensor([prompt], device=self.model.device))
        cache = EncoderDecoderCache(*(DynamicCache(config=self.model.config) for _ in range(2)))
        return Row(cache, inputs={"encoder_outputs": encoded})

    def for_prompt(self) -> tuple[Any, HiddenStateKeeper | None]:
        """Returns the model to call on a prompt, and the module that keeps its hidden states if those are wanted."""
        return (self.model, None) if self.stepped is self.model else with_hidden_states(self.model, self.stepped.path)

    @without_loop_replay()
    def prefill(self, row: Row, ids: list[int], media: Mapping[str, Any] = {}, **inputs: Any) -> Output:
        """Adds any number of tokens to a row, and returns the last one's logits. Only an empty row takes `media`."""
        if self.needs_single_tokens and row.length and len(ids) > 1:
            with contextlib.closing(Batch(self, [row])) as batch:
                return [batch.step([[token]]) for token in ids][-1]
        model, keeper = self.for_prompt()
        arguments = self.arguments(row.cache, [row], [ids]) | inputs
        if "logits_to_keep" in self._parameters:
            arguments["logits_to_keep"] = 1
        if media:
            arguments.pop("position_ids", None)  # The model works them out.
            arguments["attention_mask"] = torch.ones_like(arguments["input_ids"])
        for name, tensor in media.items():
            arguments[name] = tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
        outputs = model(**arguments)
        if media and (deltas := getattr(model.base_model, "rope_deltas", None)) is not None:
            row.offset, model.base_model.rope_deltas = int(deltas), None
        row.length += len(ids)
        if not self.is_encoder_decoder:
            cache_rows.make_buffered(row.cache)  # A prompt may add layers.
        return Output(outputs.logits[:, -1:], keeper.hidden if keeper else outputs.get("hidden"))

    def arguments(self, cache: Any, rows: Sequence[Row], ids: list[list[int]]) -> dict[str, Any]:
        """Builds the arguments of `forward` that add `ids` to these rows, with a mask if their lengths differ."""
        device, count = self.model.device, len(ids[0])
        name = "decoder_input_ids" if self.is_encoder_decoder else "input_ids"
        arguments = {name: torch.tensor(ids, device=device), self._cache_name: cache, "use_cache": True}
        if "position_ids" in self._parameters:
            starts = (row.length + row.offset for row in rows)
            arguments["position_ids"] = torch.tensor([range(start, start + count) for start in starts], device=device)
        lengths = [row.length for row in rows]
        if min(lengths) < (longest := max(lengths)):
            padding = torch.tensor([[longest - length] for length in lengths], device=device)
            arguments["attention_mask"] = (torch.arange(longest + count, device=device) >= padding).long()
        return arguments | rows[0].inputs


class Batch:
    """Decodes rows together, over one joined cache. The longest comes first, and a single row keeps its own cache."""

    def __init__(self, runner: Runner, rows: Sequence[Row]) -> None:
        self._runner, self.rows = runner, list(rows)
        if len(rows) > 1:
            self.cache = cache_rows.join([row.cache for row in rows], _capacity)
            for row in rows:
                row.cache = None
        else:
            self.cache = rows[0].cache
            for layer in (
                cache_rows.filled_layers(self.cache) if runner.replays and not runner.is_encoder_decoder else ()
            ):
                keys: Any = layer.buffers[0].get()
                layer.reserve(_capacity(keys.shape[2]) - keys.shape[2])
        self._recordings = runner.idle.borrow()
        self._generation = (
            Generation(runner.stepped, self._recordings, warns=False, gets_prompts=False) if runner.replays else None
        )
        self._next_ids = torch.zeros((len(rows), 1), dtype=torch.int64, device=runner.model.device)
        self.is_on_cpu = self._next_ids.is_cpu
        self._host_ids = self._next_ids.numpy() if self.is_on_cpu else None
        self._may_repeat = False
        self.calls_user = False  # whether a user's code, which may change the model, runs between steps

    def step(self, ids: list[list[int]], **inputs: Any) -> Output:
        """Adds the same number of tokens to each row, and returns their logits, which the next step may overwrite."""
        count = len(ids[0])
        outputs = self._repeat(ids) if self._may_repeat and count == 1 else None
        if outputs is None:
            arguments = self._runner.arguments(self.cache, self.rows, ids) | inputs
            if self._generation and len(self.rows) == 1 and not self._runner.is_encoder_decoder:
                outputs = self._generation.replay_again(self.cache, arguments, self.calls_user)
        if outputs is None:
            with without_loop_replay():
                outputs = (self._generation or self._runner.stepped)(**arguments)
        self._may_repeat = count == 1 and not inputs
        for row in self.rows:
            row.length += count
        return Output(outputs["logits"], outputs.get("hidden"))

    def _repeat(self, ids: list[list[int]]) -> Mapping[str, Tensor] | None:
        if self._generation is None:
            return None
        if self._host_ids is not None:
            self._host_ids[:] = ids
        else:
            self._next_ids.copy_(torch.tensor(ids))
        if (step := self._generation.replay_next(self.cache, self._next_ids, None, self.calls_user)) is None:
            return None
        self._generation.commit()
        return step.outputs

    def catch_up(self, ids: list[int]) -> None:
        """Feeds a batch of one row the tokens of `ids` that its cache lacks, except the last.

        A recurrent model lacks some after a rejected draft.
        """
        if behind := ids[self.rows[0].length : -1]:
            self.step([behind])

    def mark(self) -> None:
        """Saves the state of a batch of one row, so that `roll_back` can return as far as here."""
        self._mark = cache_rows.Mark(self.cache), self.rows[0].length

    def roll_back(self, length: int) -> None:
        """Cuts the row to `length`. A recurrent state can return only to the mark, so the row may end up shorter."""
        (mark, start), row = self._mark, self.rows[0]
        row.length, self._may_repeat = start + mark.keep(length - start, row.length - start), False
        del self._mark

    def close(self) -> list[Row]:
        """Ends the batch, and returns its rows, each with a cache of its own."""
        self._runner.idle.give_back(self._recordings)
        if len(self.rows) == 1:
            return self.rows
        return [replace(row, cache=cache_rows.take_row(self.cache, i, row.length)) for i, row in enumerate(self.rows)]


def _capacity(tokens: int) -> int:
    """The slots to reserve for a prompt and its answer. There are few distinct sizes, since each is recorded anew."""
    return max(512, 1 << (tokens + 255).bit_length()) if tokens < 1792 else capacity_for(tokens + 256)
