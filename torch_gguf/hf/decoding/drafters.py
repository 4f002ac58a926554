"""The sources of drafts: the text so far, a smaller model, prediction layers, and Gemma 4's assistant."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from torch_gguf.hf.decoding.batch import Batch, Output, Runner
from torch_gguf.hf.decoding.drafting import WIDEST, Drafter

_CHUNK = 512  # tokens that a drafter reads at once


class NgramDrafter(Drafter):
    """Prompt lookup: finds the text's last `size` tokens earlier in it, and drafts the tokens that followed there."""

    widths, token_cost = (WIDEST,), 0.0  # A second width would not repay its recording.
    _CHANCES = ((20, 0.9), (12, 0.65), (6, 0.55), (0, 0.3))  # by the least length of the match

    def __init__(self, size: int = 3, is_eager: bool = False) -> None:
        self._size, self._is_eager = size, is_eager
        self._ends: dict[tuple[int, ...], int] = {}  # where each n-gram ended last
        self._indexed = self._distance = 0

    def forecast(self, ids: list[int]) -> tuple[Hashable, float, int | None] | None:
        size = self._size
        for end in range(max(self._indexed, size), len(ids)):
            self._ends[tuple(ids[end - size : end])] = end
        self._indexed = len(ids)
        if (last := self._ends.get(tuple(ids[-size:]))) is None:
            return None
        # A copy stays with its source, although its n-grams may also have occurred since.
        length, self._distance = max((_matched(ids, each), each) for each in (self._distance, len(ids) - last))
        least, chance = next(entry for entry in self._CHANCES if length >= entry[0])
        return least, max(chance, 0.8 * self._is_eager), ids[-self._distance]

    def draft(self, ids: list[int], count: int, batch: Batch) -> list[int]:
        return [ids[len(ids) - self._distance + i % self._distance] for i in range(count)]


def _matched(ids: list[int], distance: int) -> int:
    """Counts how many of the last tokens, up to 20, equal those that are `distance` earlier."""
    most = min(20, len(ids) - distance) if distance else 0
    return next((i for i in range(most) if ids[-1 - i] != ids[-1 - i - distance]), most)


class ModelDrafter(Drafter):
    """Drafts greedily with a smaller model that has the same tokens. It never drafts an id from `vocabulary` on."""

    def __init__(self, runner: Runner, vocabulary: int) -> None:
        self._runner, self._vocabulary = runner, vocabulary
        self._row, self._guessed = runner.new_row(), list[int]()
        self._batch: Batch | None = None

    def draft(self, ids: list[int], count: int, batch: Batch) -> list[int]:
        runner, row = self._runner, self._row
        if len(ids) + count > min(runner.context, runner.rope_switch):
            return []
        if self._batch and self._guessed:
            start = row.length - len(self._guessed)
            pairs = list(zip(self._guessed, ids[start:-1], strict=False))
            self._batch.roll_back(start + next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs)))
        unread = [min(token, runner.vocabulary - 1) for token in ids[row.length :]]
        if self._batch and len(unread) <= WIDEST:
            output = self._batch.step([unread])
        else:
            self.close()
            for first in range(0, len(unread), _CHUNK):
                output = runner.prefill(row, unread[first : first + _CHUNK])
            self._batch = Batch(runner, [row])
        draft = [_likeliest(output, self._vocabulary)]
        if count > 1:
            self._batch.mark()
        while len(draft) < count:
            draft.append(_likeliest(self._batch.step([draft[-1:]]), self._vocabulary))
        self._guessed = draft[:-1]
        return draft

    def close(self) -> None:
        if self._batch:
            self._batch.close()
            self._batch = None


class PredictionDrafter(Drafter):
    """Drafts with a multi-token-prediction layer, from the model's hidden states."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._row = runner, runner.new_row()
        self._batch: Batch | None = None
        self._unread: list[Tensor] = []  # hidden states, which end before the token at `_end`
        self._end = 0

    def add_hidden_states(self, ids: list[int], hidden: Tensor, end: int) -> None:
        if not self._end:  # The model may have begun from a saved prefix, which this layer goes without.
            self._end = end - hidden.shape[1]
            self._row.offset = self._end + 1
        if self._end + 1 - self._row.offset - self._row.length >= _CHUNK:
            self._catch_up(ids)
        if end > self._end:
            self._unread.append(hidden[:, self._end - end :].clone())
            self._end = end

    def forecast(self, ids: list[int]) -> tuple[Hashable, float, int | None] | None:
        return super().forecast(ids) if self._unread else None

    def _catch_up(self, ids: list[int]) -> Output:
        hidden, self._unread = torch.cat(self._unread, 1), []
        tokens = ids[self._end + 1 - hidden.shape[1] : self._end + 1]
        if self._batch and len(tokens) <= WIDEST:
            return self._batch.step([tokens], hidden=hidden)
        self.close()
        return self._runner.prefill(self._row, tokens, hidden=hidden)

    def draft(self, ids: list[int], count: int, batch: Batch) -> list[int]:
        output = self._catch_up(ids)
        own = self._batch = self._batch or Batch(self._runner, [self._row])
        draft, length = [_likeliest(output)], self._row.length
        own.mark()
        while len(draft) < count:
            assert output.hidden is not None
            output = own.step([draft[-1:]], hidden=output.hidden[:, -1:])
            draft.append(_likeliest(output))
        own.roll_back(length)  # Those tokens come again, with the model's own hidden states.
        return draft

    def close(self) -> None:
        if self._batch:
            self._batch.close()
            self._batch = None


class AssistantDrafter(Drafter):
    """Drafts with Gemma 4's assistant, which has no cache and attends to the model's own keys and values."""

    def __init__(self, assistant: Any, model: Any) -> None:
        self._assistant, self._embedding = assistant, model.get_input_embeddings()
        config = model.config.get_text_config()
        kinds = config.layer_types[: config.num_hidden_layers - config.num_kv_shared_layers]
        self._sources = {kind: index for index, kind in enumerate(kinds)}
        self._hidden: Any = None

    def forecast(self, ids: list[int]) -> tuple[Hashable, float, int | None] | None:
        return None if self._hidden is None else super().forecast(ids)

    def add_hidden_states(self, ids: list[int], hidden: Tensor, end: int) -> None:
        self._hidden = hidden[:, -1:].clone()

    def draft(self, ids: list[int], count: int, batch: Batch) -> list[int]:
        hidden, draft, layers = self._hidden, ids[-1:], batch.cache.layers
        shared = {kind: [each.get() for each in layers[index].buffers] for kind, index in self._sources.items()}
        if not hasattr(self._assistant.model.layers[0].self_attn, "_stock_class"):  # Only fused attention takes halves.
            shared = {kind: [each.to(hidden.dtype) for each in pair] for kind, pair in shared.items()}
        position = torch.tensor([[len(ids) - 1]], device=hidden.device)
        for _ in range(count):
            joined = torch.cat([self._embedding(torch.tensor([draft[-1:]], device=hidden.device)), hidden], -1)
            output = self._assistant(inputs_embeds=joined, position_ids=position, shared_kv_states=shared)
            hidden = output.last_hidden_state
            draft.append(_likeliest(output))
        return draft[1:]


def drafter_for(model: Any, other: Any, runner: Runner) -> Callable[[], Drafter]:
    """Returns a factory of drafters that run the model `other`, through its `runner`, to draft for `model`."""
    config = model.config.get_text_config()
    if not is_gemma_assistant(other):
        return functools.partial(ModelDrafter, runner, config.vocab_size)
    if not config.model_type.startswith("gemma4") or config.hidden_size != other.config.backbone_hidden_size:
        raise ValueError(f"this assistant drafts for a Gemma 4 of width {other.config.backbone_hidden_size}")
    return functools.partial(AssistantDrafter, other, model)


def is_gemma_assistant(model: Any) -> bool:
    return hasattr(model.config, "backbone_hidden_size")


def _likeliest(output: Any, vocabulary: int | None = None) -> int:
    logits = output.logits[0, -1, :vocabulary]
    return int(logits.float().numpy().argmax() if logits.is_cpu else logits.argmax())  # torch's takes ten times as long
