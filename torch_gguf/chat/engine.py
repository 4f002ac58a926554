"""Answers requests with one model. They join and leave a running batch, and start from what has been read before."""

import hashlib
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_gguf.chat.choosing import Chooser
from torch_gguf.chat.detokenizing import TextStream
from torch_gguf.chat.job import Job, Piece, Request
from torch_gguf.chat.prefix_cache import Checkpoint, Checkpoints, PrefixCache
from torch_gguf.hf.decoding import cache_rows
from torch_gguf.hf.decoding.batch import Batch, Row, Runner
from torch_gguf.hf.decoding.drafting import Drafting
from torch_gguf.hf.tokenizer.prompting import Prompt

_CHUNK = 512  # tokens of prompts that are read between two steps of the batch
_SHARED = 64  # tokens that are worth saving at once, if a waiting prompt starts with them too


@dataclass(eq=False)
class _Sequence:
    job: Job
    row: Row
    keys: list[int]  # the prompt's, for the prefix cache
    drafting: Drafting | None = None
    checkpoints: Checkpoints = field(default_factory=dict)
    pauses: list[int] = field(default_factory=list)  # lengths at which to save a checkpoint


class Engine:
    """Answers requests with continuous batching. Any thread may `prepare` a job, and one thread does the rest.

    Args:
        runner: of the model.
        parallel: the most answers in the batch. Others wait.
        prefixes: where to keep what has been read, if anywhere.
        drafting: makes the drafts' state for one answer. They are used while it runs alone.
    """

    def __init__(
        self,
        runner: Runner,
        tokenizer: Any,
        parallel: int = 1,
        prefixes: PrefixCache | None = None,
        drafting: Callable[[], Drafting] | None = None,
    ) -> None:
        self.runner, self._backend, self._drafting = runner, tokenizer.backend_tokenizer, drafting
        self.parallel, self.prefixes = (
            parallel if runner.can_batch else 1,
            None if runner.is_encoder_decoder else prefixes,
        )
        ends = runner.model.generation_config.eos_token_id
        self.ends = frozenset([] if ends is None else [ends] if isinstance(ends, int) else ends)
        self._controls = {id for id, token in self._backend.get_added_tokens_decoder().items() if token.special}
        self._waiting: deque[Job] = deque()
        self._reading: deque[_Sequence] = deque()
        self._joining: list[_Sequence] = []
        self._running: list[_Sequence] = []  # in the order of the batch's rows
        self._batch: Batch | None = None

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._reading or self._joining or self._running)

    def prepare(self, request: Request, emit: Callable[[Piece], None]) -> Job:
        """Raises `ValueError` for a request that the model cannot take."""
        runner, ids = self.runner, request.prompt.ids
        if len(ids) >= runner.context:
            raise ValueError(
                f"the prompt has {len(ids):,} tokens, but the model's context holds only {runner.context:,}"
            )
        for name, tokens in (("the prompt", ids), ("logit_bias", request.sampling.logit_bias)):
            if tokens and not 0 <= min(tokens) <= max(tokens) < runner.vocabulary:
                raise ValueError(f"{name} names a token that is not among the model's {runner.vocabulary:,}")
        history, banned = [] if runner.is_encoder_decoder else ids, runner.model.generation_config.suppress_tokens or ()
        chooser = Chooser(request.sampling, history, runner.vocabulary, banned)
        text = TextStream(self._backend, history, self._controls.difference(request.shown), request.stops)
        limit = min(request.max_tokens or runner.context, runner.context - len(ids))
        return Job(request, chooser, text, self.ends.union(request.ends), limit, emit)

    def submit(self, *jobs: Job) -> None:
        self._waiting += jobs

    def answer(self, request: Request, write: Callable[[str], None]) -> Job:
        """Runs until the answer is complete, and passes its text to `write` as it comes."""
        self.submit(job := self.prepare(request, lambda piece: write(piece.text)))
        while not self.is_idle:
            self.step()
        if job.error:
            raise job.error
        return job

    @torch.no_grad()
    def step(self) -> None:
        """Reads some of the new prompts, and then gives each running answer a token or more."""
        for job in [*self._waiting, *(each.job for each in (*self._reading, *self._running))]:
            if job.is_cancelled:
                job.fail(None)
        self._read_prompts()
        try:
            if self._joining or any(each.job.is_over for each in self._running):
                self._regroup()
            if self._batch:
                self._decode(self._batch)
        except Exception as error:  # such as a lack of memory. The cache is then in no known state.
            failed, self._running, self._joining, self._batch = self._running + self._joining, [], [], None
            for each in failed:
                each.job.fail(error)

    def _read_prompts(self) -> None:
        budget = _CHUNK
        while budget > 0:
            active = sum(not each.job.is_over for each in (*self._running, *self._joining))
            if not self._reading and not (self._waiting and active < self.parallel):
                return
            if not self._reading and any(each.job.is_over for each in self._running):
                return  # until the prefix cache has those rows
            job = self._reading[0].job if self._reading else self._waiting.popleft()
            try:
                if not (self._reading or job.is_over):
                    self._reading.append(self._start(job))
                if self._reading:
                    budget -= self._read(self._reading[0])
            except Exception as error:
                if self._reading:
                    self._reading.popleft()
                job.fail(error)

    def _start(self, job: Job) -> _Sequence:
        runner, prompt = self.runner, job.request.prompt
        job.times = [time.perf_counter()]
        if runner.is_encoder_decoder:
            job.ids = [runner.model.generation_config.decoder_start_token_id]
            return _Sequence(job, runner.encode_prompt(prompt.ids), [])
        sequence = _Sequence(job, runner.new_row(), self._keys(prompt), self._drafting and self._drafting())
        if self.prefixes:
            self._resume(sequence, self.prefixes)
        return sequence

    def _resume(self, sequence: _Sequence, prefixes: PrefixCache) -> None:
        runner, job, length = self.runner, sequence.job, len(sequence.keys)
        least = max(self._first_part(sequence), length * 4 // 5 * runner.needs_single_tokens)
        found = prefixes.find(
            sequence.keys, least, runner.context if length > runner.rope_switch else runner.rope_switch
        )
        sequence.row, sequence.checkpoints = found.row or sequence.row, found.checkpoints
        job.cached = sequence.row.length
        if cache_rows.needs_checkpoints(sequence.row.cache):
            pauses = {job.cached, found.shared, *job.request.prompt.turn_ends} - found.checkpoints.keys()
            sequence.pauses = sorted(at for at in pauses if max(job.cached, least) <= at < length)

    def _first_part(self, sequence: _Sequence) -> int:
        """How many tokens must be read at once: the images, and a text that passes the switch of its rotation."""
        keys, switch = sequence.keys, self.runner.rope_switch
        images_end = next((end for end in range(len(keys), 0, -1) if keys[end - 1] < 0), 1)
        return max(images_end, switch + 1 if len(sequence.job.ids) > switch else 0)

    def _keys(self, prompt: Prompt) -> list[int]:
        """Returns the prefix cache's keys: the tokens, with a negative checksum of the images in place of theirs."""
        if not prompt.media:
            return prompt.ids
        digest = hashlib.blake2b(digest_size=7)
        for name, each in prompt.media.items():
            if not _is_per_token(name):
                digest.update(each.flatten().contiguous().view(torch.uint8).numpy())
        key, image = -1 - int.from_bytes(digest.digest()), self.runner.model.config.image_token_id
        return [key if token == image else token for token in prompt.ids]

    def _read(self, sequence: _Sequence) -> int:
        """Reads the next part of a prompt, and returns its length. After the last, the answer has its first token."""
        job, row, runner = sequence.job, sequence.row, self.runner
        if job.is_over:
            self._retire(self._reading.popleft())
            return 0
        if sequence.pauses[:1] == [row.length]:
            sequence.checkpoints[sequence.pauses.pop(0)] = _checkpoint(row)
        start, media = row.length, {}
        end = min(len(job.ids) if runner.needs_single_tokens else start + _CHUNK, len(job.ids), *sequence.pauses[:1])
        if not start:
            end, media = max(end, self._first_part(sequence)), dict(job.request.prompt.media)
            media |= {name: each[:, :end] for name, each in media.items() if _is_per_token(name)}
        if start == len(job.ids):
            logits, hidden = sequence.checkpoints[start].logits, None
        else:
            output = runner.prefill(row, job.ids[start:end], media)
            logits, hidden = output.logits[0, -1], output.hidden
        if end == len(job.ids) and logits is not None:
            if self.prefixes and start < end:
                sequence.checkpoints[end] = _checkpoint(row, logits.clone())
            job.take(logits)
            if any(each.ids[:_SHARED] == job.ids[: len(each.ids[:_SHARED])] for each in self._waiting):
                self._save(sequence)  # for those that wait with the same start
            self._joining.append(self._reading.popleft())
        self._note(sequence, hidden)
        return end - start

    def _regroup(self) -> None:
        """Makes a new batch, without the answers that have ended and with the new ones."""
        if batch := self._batch:
            if len(self._running) == 1:
                batch.catch_up(self._running[0].job.ids)
            for each, row in zip(self._running, batch.close(), strict=True):
                each.row = row
        self._batch, self._running, self._joining = None, self._running + self._joining, []
        for each in self._running:
            if each.job.is_over:
                self._retire(each)
        self._running = sorted((each for each in self._running if not each.job.is_over), key=lambda e: -e.row.length)
        if self._running:
            self._batch = Batch(self.runner, [each.row for each in self._running])

    def _decode(self, batch: Batch) -> None:
        first = self._running[0]
        job, before_switch = first.job, self.runner.rope_switch - first.row.length
        if not before_switch:
            batch.close()
            self._batch, self._running, first.row, first.drafting = None, [], self.runner.new_row(), None
            first.checkpoints = {}
            self._reading.append(first)
        elif len(self._running) == 1 and (drafting := first.drafting):
            drafting.step(batch, job.ids, job.take, min(job.room, before_switch) if before_switch > 0 else job.room)
            job.drafted, job.accepted = drafting.drafted, drafting.accepted
        else:
            logits, hidden = batch.step([each.job.ids[-1:] for each in self._running])
            for index, each in enumerate(self._running):
                each.job.take(logits[index, -1])
                self._note(each, hidden if hidden is None else hidden[index : index + 1])

    def _note(self, sequence: _Sequence, hidden: Tensor | None) -> None:
        if sequence.drafting and hidden is not None:
            sequence.drafting.drafter.add_hidden_states(sequence.job.ids, hidden, sequence.row.length)

    def _retire(self, sequence: _Sequence) -> None:
        if sequence.drafting:
            sequence.drafting.drafter.close()
        if not sequence.job.error:
            self._save(sequence)

    def _save(self, sequence: _Sequence) -> None:
        if self.prefixes:
            keys = sequence.keys + sequence.job.ids[len(sequence.keys) :]
            self.prefixes.keep(keys, sequence.row, sequence.checkpoints)


def _checkpoint(row: Row, logits: Tensor | None = None) -> Checkpoint:
    is_needed = cache_rows.needs_checkpoints(row.cache)
    return Checkpoint(cache_rows.snapshot(row.cache, whole=False) if is_needed else None, logits)


def _is_per_token(name: str) -> bool:
    return name.endswith("token_type_ids")
