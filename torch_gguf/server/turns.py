"""One turn of a conversation, as chat completions and responses both ask for it."""

import re
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import fastapi

from torch_gguf.chat.choosing import Logprob
from torch_gguf.chat.grammars import Demand
from torch_gguf.chat.job import Request
from torch_gguf.chat.replies import Delta, ReplyParser, is_thinking
from torch_gguf.hf.tokenizer.images import Images
from torch_gguf.server.errors import Refusal
from torch_gguf.server.fields import Conversing, Function
from torch_gguf.server.messages import Message, for_template, image_urls, read_pictures
from torch_gguf.server.service import Answers, Service


class Update(NamedTuple):
    choice: int
    deltas: list[Delta]
    logprob: Logprob | None
    finish: str | None  # as a chat completion's `finish_reason`


@dataclass
class Turn:
    """One request for a chat answer. After `start`, iterating gives the answers as they come.

    Attributes:
        tool_choice: "auto", "none" or "required".
        allowed: the tools that may be called, if not all.
        names: of the fields for the schema and the effort, for errors.
    """

    body: Conversing
    messages: list[Message]
    tools: list[Function]
    tool_choice: str
    allowed: Sequence[str] | None
    schema: dict[str, Any] | None
    effort: str | None
    max_tokens: int | None
    top_logprobs: int | None
    count: int
    names: tuple[str, str]

    async def start(self, service: Service, http: fastapi.Request) -> Answers:
        self._answers = await service.start(http, self.body, self.count, lambda: self._requests(service))
        return self._answers

    async def __aiter__(self) -> AsyncIterator[Update]:
        calls, is_single = [0] * self.count, not self.body.parallel_tool_calls
        async for index, piece in self._answers:
            parser = self._parsers[index]
            deltas = parser.feed(piece.text) + (parser.finish(piece.finish == "stop") if piece.finish else [])
            kept = []
            for delta in deltas:
                if not (is_single and calls[index]):
                    calls[index] += delta.kind == "call"
                    kept.append(delta)
            finish = piece.finish and ("length" if piece.finish == "length" else "stop")
            yield Update(index, kept, piece.logprob, "tool_calls" if finish == "stop" and calls[index] else finish)

    def _requests(self, service: Service) -> list[Request]:
        format, prompter = service.format, service.prompter
        if not prompter.tokenizer.chat_template:
            raise Refusal("this file has no chat template; use /v1/completions", "messages")
        if (urls := image_urls(self.messages)) and service.processor is None:
            raise Refusal("this server takes no images; start it with --mmproj", "image_url")
        images = Images(service.processor, read_pictures(urls)) if urls else None
        callable_tools = self._callable_tools()
        if callable_tools and format.calls is None:
            raise Refusal("this file's chat template writes calls in a form that this server cannot read", "tools")
        shown = [{"type": "function", "function": each.model_dump(exclude={"strict"})} for each in self.tools]
        messages, variables = for_template(self.messages, format.id_length), self._variables(prompter.tokenizer)
        prompt = prompter.chat(messages, images, shown if callable_tools else None, variables)

        strict = [each.name for each in self.tools if each.strict and each.name in callable_tools]
        is_required = self.tool_choice == "required"
        is_enforced = is_required or strict or self.schema is not None or (callable_tools and self.allowed is not None)
        schema = None if is_required else self.schema
        demand = Demand(not is_required, schema, callable_tools, strict, self.body.parallel_tool_calls)
        markers = format.markers()
        tokens = [id for token, id in service.added.items() if token in markers]
        ends = [service.added[token] for token in format.ends if token in service.added]
        self._parsers = [
            ReplyParser(format, prompt.ending, callable_tools, bool(is_enforced)) for _ in range(self.count)
        ]
        requests = []
        for choice in range(self.count):
            try:
                matcher = service.grammars.matcher(demand, is_thinking(format, prompt.ending)) if is_enforced else None
            except ValueError as error:
                raise Refusal(str(error), "tools" if schema is None else self.names[0]) from None
            sampling = service.sampling(self.body, self.top_logprobs, choice)
            requests.append(Request(prompt, sampling, self.max_tokens, self.body.stop, ends, tokens, matcher))
        if self.top_logprobs is not None:
            service.grammars.prepare()  # here, since it would hold up the event loop
        return requests

    def _callable_tools(self) -> dict[str, dict[str, Any]]:
        tools = {each.name: each.parameters for each in self.tools}
        if len(tools) < len(self.tools):
            raise Refusal("two have the same name", "tools")
        if unknown := set(self.allowed or ()) - tools.keys():
            raise Refusal(f"names {min(unknown)!r:.100}, which is not among the `tools`", "tool_choice")
        tools = {name: schema for name, schema in tools.items() if self.allowed is None or name in self.allowed}
        if self.tool_choice == "required" and not tools:
            raise Refusal("requires a call, but there are no `tools`", "tool_choice")
        return {} if self.tool_choice == "none" else tools

    def _variables(self, tokenizer: Any) -> dict[str, Any]:
        """Returns the chat template's variables, with the reasoning effort under the names that it knows."""
        template, thinks = str(tokenizer.chat_template), self.effort != "none"
        variables: dict[str, Any] = {}
        if self.effort:
            variables = {"enable_thinking": thinks} | ({"reasoning_effort": self.effort} if thinks else {})
            variables |= {"thinking": thinks} if re.search(r"\bthinking is (not )?defined", template) else {}
            variables = {name: value for name, value in variables.items() if name in template}
            if not variables:
                raise Refusal(f"this file's chat template has no setting for {self.effort!r}", self.names[1])
        return variables | self.body.chat_template_kwargs
