"""`/v1/chat/completions`."""

import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

import fastapi
from pydantic import Field

from torch_gguf.server.errors import Refusal
from torch_gguf.server.fields import MOST_CHOICES, Body, Conversing, Effort, Function, JsonSchema, PlainFormat
from torch_gguf.server.messages import Message
from torch_gguf.server.service import Answers, Service
from torch_gguf.server.streams import event_stream, new_id
from torch_gguf.server.turns import Turn, Update

_TEXTS = {"content": "content", "reasoning": "reasoning_content"}


class Tool(Body):
    type: Literal["function"]
    function: Function


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class AllowedChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class SchemaFormat(Body):
    type: Literal["json_schema"]
    json_schema: JsonSchema


class ChatBody(Conversing):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    logprobs: bool = False
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | Tool | AllowedChoice = "auto"
    response_format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] = PlainFormat(type="text")
    reasoning_effort: Effort | None = None
    modalities: list[Literal["text"]] = ["text"]

    def turn(self) -> Turn:
        if self.top_logprobs and not self.logprobs:
            raise Refusal("needs `logprobs` to be true", "top_logprobs")
        choice: Any = self.tool_choice
        format, allowed = self.response_format, None
        if isinstance(choice, Tool):
            choice, allowed, self.parallel_tool_calls = "required", [choice.function.name], False
        elif isinstance(choice, AllowedChoice):
            choice, allowed = choice.allowed_tools.mode, [each.function.name for each in choice.allowed_tools.tools]
        return Turn(
            self,
            self.messages,
            [each.function for each in self.tools],
            choice,
            allowed,
            format.json_schema.schema_ if isinstance(format, SchemaFormat) else format.json_schema(),
            self.reasoning_effort,
            self.max_completion_tokens or self.max_tokens,
            (self.top_logprobs or 0) if self.logprobs else None,
            self.n,
            ("response_format", "reasoning_effort"),
        )


async def complete_chat(service: Service, http: fastapi.Request) -> Any:
    body = ChatBody.model_validate_json(await http.body())
    answers = await (turn := body.turn()).start(service, http)
    head = {"id": new_id("chatcmpl-"), "created": int(time.time()), "model": service.names[0]}
    if body.stream:
        return event_stream(_chunks(service, turn, answers, head | {"object": "chat.completion.chunk"}))
    updates: list[list[Update]] = [[] for _ in range(body.n)]
    async for update in turn:
        updates[update.choice].append(update)
    choices = []
    for own in updates:
        message = {"role": "assistant", "content": None, "refusal": None} | _message(own)
        if message["content"] is None and "tool_calls" not in message:
            message["content"] = ""
        choices.append(_choice(service, turn, own) | {"message": message})
    return head | {"object": "chat.completion", "choices": choices, "usage": answers.usage(body.n)}


async def _chunks(
    service: Service, turn: Turn, answers: Answers, head: dict[str, Any]
) -> AsyncIterator[dict[str, Any]]:
    wants_usage, calls = turn.body.stream_options.include_usage, [0] * turn.count
    head = head | {"usage": None} if wants_usage else head
    for index in range(turn.count):
        yield head | {"choices": [{"index": index, "delta": {"role": "assistant"}, "finish_reason": None}]}
    async for update in turn:
        delta = _message([update])
        for call in delta.get("tool_calls", ()):
            call["index"], calls[update.choice] = calls[update.choice], calls[update.choice] + 1
        if delta or update.logprob or update.finish:
            yield head | {"choices": [_choice(service, turn, [update]) | {"delta": delta}]}
    if wants_usage:
        yield head | {"choices": [], "usage": answers.usage(turn.count)}


def _message(updates: list[Update]) -> dict[str, Any]:
    deltas = [delta for update in updates for delta in update.deltas]
    texts = {field: "".join(value for kind, value in deltas if kind == own) for own, field in _TEXTS.items()}
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for kind, call in deltas
        if kind == "call"
    ]
    return {field: value for field, value in {**texts, "tool_calls": calls}.items() if value}


def _choice(service: Service, turn: Turn, updates: list[Update]) -> dict[str, Any]:
    found = [service.logprob(update.logprob) for update in updates if update.logprob]
    logprobs = None if turn.top_logprobs is None else {"content": found, "refusal": None}
    return {"index": updates[-1].choice, "logprobs": logprobs, "finish_reason": updates[-1].finish}
