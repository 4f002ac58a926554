"""`/v1/completions` and `/v1/embeddings`, which take texts as they are, without the chat template."""

import base64
import itertools
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

import fastapi
from pydantic import BeforeValidator, Field, StrictInt

from torch_gguf.chat.embedding import embed
from torch_gguf.chat.job import Piece, Request
from torch_gguf.hf.tokenizer.prompting import Prompt
from torch_gguf.server.errors import Refusal
from torch_gguf.server.fields import MOST_CHOICES, Addressed, Generating
from torch_gguf.server.service import Answers, Service
from torch_gguf.server.streams import event_stream, new_id


def _as_several(value: Any) -> Any:
    is_one = isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], int))
    return [value] if is_one else value


Tokens = Annotated[list[StrictInt], Field(min_length=1)]
Texts = Annotated[list[str | Tokens], Field(min_length=1, max_length=2048), BeforeValidator(_as_several)]


class CompletionBody(Generating):
    prompt: Texts
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class EmbeddingBody(Addressed):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)


def _prompt(service: Service, text: str | list[int]) -> Prompt:
    if isinstance(text, str):
        return service.prompter.message(text, None, raw=True)
    return Prompt(text)


async def complete(service: Service, http: fastapi.Request) -> Any:
    body = CompletionBody.model_validate_json(await http.body())
    if body.echo and body.logprobs is not None:
        raise Refusal("cannot be joined with `logprobs`", "echo")

    def requests() -> list[Request]:
        if body.logprobs is not None:
            service.grammars.prepare()
        pairs = itertools.product([_prompt(service, text) for text in body.prompt], range(body.n))
        return [
            Request(each, service.sampling(body, body.logprobs, n), body.max_tokens, body.stop) for each, n in pairs
        ]

    answers = await service.start(http, body, len(body.prompt) * body.n, requests)
    head = {"id": new_id("cmpl-"), "object": "text_completion", "created": int(time.time()), "model": service.names[0]}
    if body.stream:
        return event_stream(_chunks(service, body, answers, head))
    pieces: list[list[Piece]] = [[] for _ in answers.jobs]
    async for index, piece in _echoed(service, body, answers):
        pieces[index].append(piece)
    choices = [_choice(service, body, index, own, 0) for index, own in enumerate(pieces)]
    return head | {"choices": choices, "usage": answers.usage(body.n)}


async def _echoed(service: Service, body: CompletionBody, answers: Answers) -> AsyncIterator[tuple[int, Piece]]:
    for index in range(len(answers.jobs) * body.echo):
        text = body.prompt[index // body.n]
        decode = service.prompter.tokenizer.backend_tokenizer.decode
        yield index, Piece(text if isinstance(text, str) else decode(text, skip_special_tokens=False))
    async for each in answers:
        yield each


async def _chunks(
    service: Service, body: CompletionBody, answers: Answers, head: dict[str, Any]
) -> AsyncIterator[dict[str, Any]]:
    offsets = [0] * len(answers.jobs)
    async for index, piece in _echoed(service, body, answers):
        if any(piece):
            yield head | {"choices": [_choice(service, body, index, [piece], offsets[index])]}
        offsets[index] += len(piece.text)
    if body.stream_options.include_usage:
        yield head | {"choices": [], "usage": answers.usage(body.n)}


def _choice(service: Service, body: CompletionBody, index: int, pieces: list[Piece], offset: int) -> dict[str, Any]:
    found = [service.logprob(piece.logprob) for piece in pieces if piece.logprob]
    offset += len(prompt) if isinstance(prompt := body.prompt[index // body.n], str) else 0
    logprobs = {
        "tokens": [each["token"] for each in found],
        "token_logprobs": [each["logprob"] for each in found],
        "top_logprobs": [{top["token"]: top["logprob"] for top in (*each["top_logprobs"], each)} for each in found],
        "text_offset": [*itertools.accumulate((len(each["token"]) for each in found), initial=offset)][:-1],
    }
    choice = {"index": index, "text": "".join(piece.text for piece in pieces), "finish_reason": pieces[-1].finish}
    return choice | {"logprobs": None if body.logprobs is None else logprobs}


async def embed_texts(service: Service, http: fastapi.Request) -> Any:
    body, data = EmbeddingBody.model_validate_json(await http.body()), []
    with service.admitting(body):
        inputs = await service.prepare(lambda: [_prompt(service, text).ids for text in body.input])
        if (longest := max(map(len, inputs))) > (context := service.prompter.tokenizer.model_max_length):
            raise Refusal(f"has {longest:,} tokens, but the model's context holds only {context:,}", "input")
        for index, ids in enumerate(inputs):
            if await http.is_disconnected():
                break
            vector = (await service.with_model(embed, service.model, ids, body.dimensions)).numpy().astype("<f4")
            value = vector.tolist() if body.encoding_format == "float" else base64.b64encode(vector.data).decode()
            data.append({"object": "embedding", "index": index, "embedding": value})
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, inputs)))
    return {"object": "list", "data": data, "model": service.names[0], "usage": usage}
