"""Joins the event loop to the engine. The model has one thread, and templates, images and grammars have another."""

import asyncio
import contextlib
import functools
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import fastapi

from torch_gguf.chat.choosing import Logprob, Sampling
from torch_gguf.chat.engine import Engine
from torch_gguf.chat.formats import format_of
from torch_gguf.chat.grammars import Grammars
from torch_gguf.chat.job import Job, Piece, Request
from torch_gguf.hf.tokenizer.prompting import Prompter
from torch_gguf.server.errors import Refusal
from torch_gguf.server.fields import Addressed, Generating

Result = TypeVar("Result")


class Answers:
    """The jobs of one request. Iterating gives each piece with its job's index, and raises if a job fails."""

    def __init__(self, is_streamed: bool) -> None:
        self.jobs: list[Job] = []
        self._loop, self._is_streamed = asyncio.get_running_loop(), is_streamed
        self._pieces: queue.SimpleQueue[tuple[int, Piece]] = queue.SimpleQueue()
        self._has_news = asyncio.Event()

    def emit(self, index: int, piece: Piece) -> None:
        """Hands a piece from the model's thread to the event loop."""
        self._pieces.put((index, piece))
        if piece.finish or (self._is_streamed and (piece.text or piece.logprob)):
            with contextlib.suppress(RuntimeError):  # The loop has ended.
                self._loop.call_soon_threadsafe(self._has_news.set)

    async def __aiter__(self) -> AsyncIterator[tuple[int, Piece]]:
        left = len(self.jobs)
        while left:
            await self._has_news.wait()
            self._has_news.clear()
            while not self._pieces.empty():
                index, piece = self._pieces.get()
                if error := self.jobs[index].error if piece.finish else None:
                    raise Refusal.of(error)
                left -= bool(piece.finish)
                yield index, piece

    def usage(self, per_prompt: int = 1) -> dict[str, Any]:
        """OpenAI's token counts. A prompt counts once, although it has `per_prompt` jobs."""
        firsts, answer = self.jobs[::per_prompt], sum(job.generated for job in self.jobs)
        prompt = sum(len(job.request.prompt.ids) for job in firsts)
        usage = {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}
        return usage | {"prompt_tokens_details": {"cached_tokens": sum(job.cached for job in firsts)}}


class Service:
    """One model, as the routes see it.

    Args:
        processor: None unless the model takes images.
        engine: None for an encoder.
        names: that a request may give as its `model`. The first is shown.
        capacity: how many answers may run or wait.
    """

    def __init__(
        self, model: Any, tokenizer: Any, processor: Any, engine: Engine | None, names: Sequence[str], capacity: int
    ) -> None:
        self.model, self.processor, self.names, self.started = model, processor, names, int(time.time())
        self.prompter, self._engine, self._capacity = Prompter(tokenizer), engine, capacity
        self.prompter.process.start()  # before there are threads and connections to fork
        self.added: dict[str, int] = tokenizer.get_added_vocab()
        self.format = format_of(tokenizer.chat_template, self.added)
        self._admitted, self._watchers = 0, set[asyncio.Task[None]]()
        self._preparer = ThreadPoolExecutor(1)
        self._calls: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise Refusal(f"this model is an encoder, {type(self.model).__name__}, which only gives /v1/embeddings")
        return self._engine

    @functools.cached_property
    def grammars(self) -> Grammars:
        ends = self.engine.ends.union(self.added[token] for token in self.format.ends if token in self.added)
        return Grammars(self.prompter.tokenizer.backend_tokenizer, self.engine.runner.vocabulary, ends, self.format)

    def close(self) -> None:
        self._calls.put(None)
        self._thread.join()
        self._preparer.shutdown()
        self.prompter.close()

    def clear_prefixes(self) -> None:
        """Empties the prefix cache. Call it on the model's thread."""
        if self._engine and self._engine.prefixes:
            self._engine.prefixes.clear()

    def sampling(self, body: Generating, top_logprobs: int | None, choice: int) -> Sampling:
        names = "temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"
        return Sampling.over(
            self.engine.runner.model.generation_config,
            **{name: getattr(body, name) for name in names},
            top_k=body.top_k and max(body.top_k, 0),
            logit_bias=body.logit_bias,
            seed=None if body.seed is None else body.seed + choice,
            top_logprobs=top_logprobs,
        )

    def logprob(self, found: Logprob) -> dict[str, Any]:
        def entry(token: int, value: float) -> dict[str, Any]:
            data = self.grammars.bytes_of(token)
            return {"token": data.decode(errors="backslashreplace"), "logprob": value, "bytes": list(data)}

        return entry(found.token, found.value) | {"top_logprobs": [entry(*each) for each in found.likeliest]}

    @contextlib.contextmanager
    def admitting(self, body: Addressed, count: int = 1) -> Iterator[None]:
        """Reserves `count` places in the queue for the length of the context, or refuses the request."""
        if body.model not in (None, *self.names):
            raise Refusal(f"this server has only {self.names[0]!r}", "model")
        if count > self._capacity:
            raise Refusal(f"asks for {count} answers, but --parallel and --queue hold only {self._capacity}", "n")
        if self._admitted + count > self._capacity:
            raise Refusal("the queue is full; try again soon", status=503)
        self._admitted += count
        try:
            yield
        finally:
            self._admitted -= count

    async def prepare(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Runs slow work that needs no model."""
        return await asyncio.wrap_future(self._preparer.submit(function, *arguments))

    async def with_model(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Runs a function between two steps of the engine."""
        future: Future[Result] = Future()

        def call() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*arguments))
                except Exception as error:
                    future.set_exception(error)

        self._calls.put(call)
        return await asyncio.wrap_future(future)

    async def start(
        self, http: fastapi.Request, body: Generating, count: int, make: Callable[[], Sequence[Request]]
    ) -> Answers:
        """Submits the `count` requests that `make` gives. They end when the client has its response, or leaves."""
        answers, engine = Answers(body.stream), self.engine

        def make_jobs() -> list[Job]:
            return [engine.prepare(each, functools.partial(answers.emit, i)) for i, each in enumerate(make())]

        with contextlib.ExitStack() as place:
            place.enter_context(self.admitting(body, count))
            answers.jobs = await self.prepare(make_jobs)
            self._calls.put(functools.partial(engine.submit, *answers.jobs))
            watcher = asyncio.create_task(self._watch(http, answers.jobs, place.pop_all()))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return answers

    async def _watch(self, http: fastapi.Request, jobs: list[Job], place: contextlib.ExitStack) -> None:
        with place:
            try:
                await http.receive()  # After the body there is only the end of the exchange.
            finally:
                for job in jobs:
                    job.cancel()

    def _work(self) -> None:
        engine = self._engine
        while True:
            if engine is None or engine.is_idle or not self._calls.empty():
                if (call := self._calls.get()) is None:
                    return
                call()
                del call  # and with it the request
            if engine and not engine.is_idle:
                engine.step()
