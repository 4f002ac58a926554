"""`/v1/responses`. An answer is a stream of events, whose last holds the whole response."""

import copy
import itertools
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

import fastapi

from torch_gguf.chat.replies import Call, Delta
from torch_gguf.server.response_input import ResponseBody
from torch_gguf.server.service import Answers, Service
from torch_gguf.server.streams import event_stream, new_id
from torch_gguf.server.turns import Turn

Event = dict[str, Any]
# The fields of a request that its response repeats.
_REPEATED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "store", "text"}
_REPEATED |= {"temperature", "tool_choice", "tools", "top_p", "truncation"}


async def respond(service: Service, http: fastapi.Request) -> Any:
    body = ResponseBody.model_validate_json(await http.body())
    answers = await (turn := body.turn()).start(service, http)
    events = _events(service, turn, answers)
    if body.stream:
        return event_stream(events, ends_with_done=False)
    async for event in events:
        last = event
    return last["response"]


async def _events(service: Service, turn: Turn, answers: Answers) -> AsyncIterator[Event]:
    response = turn.body.model_dump(include=_REPEATED, by_alias=True)
    response |= {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": service.names[0]}
    response |= {"status": "in_progress", "output": [], "error": None, "incomplete_details": None}
    output, numbers, is_cut, thought = _Output(), itertools.count(), False, 0

    def numbered(event: Event) -> Event:
        return event | {"type": f"response.{event['type']}", "sequence_number": next(numbers)}

    for kind in ("created", "in_progress"):
        yield numbered({"type": kind, "response": response})
    async for update in turn:
        output.logprobs += [service.logprob(update.logprob)] if update.logprob else []
        for event in itertools.chain.from_iterable(map(output.add, update.deltas)):
            yield numbered(event)
        is_cut, thought = update.finish == "length", thought + (output.kind == "reasoning")
    status = "incomplete" if is_cut else "completed"
    for event in itertools.chain(() if output.items else output.add(Delta("content", "")), output.close(status)):
        yield numbered(event)
    counts = answers.usage()
    cached = counts["prompt_tokens_details"] | {"cache_write_tokens": 0}  # which only a bill would count
    usage = {"input_tokens": counts["prompt_tokens"], "input_tokens_details": cached}
    usage |= {"output_tokens": counts["completion_tokens"], "output_tokens_details": {"reasoning_tokens": thought}}
    end = {"status": status, "output": output.items, "usage": usage | {"total_tokens": counts["total_tokens"]}}
    end |= {"incomplete_details": {"reason": "max_output_tokens"}} if is_cut else {}
    yield numbered({"type": status, "response": response | end})


class _Output:
    """A response's items, and the events that tell of them."""

    def __init__(self) -> None:
        self.items: list[dict[str, Any]] = []
        self.kind: str | None = None  # of the item that is open
        self.logprobs: list[dict[str, Any]] = []  # of the tokens that no delta has held yet

    def add(self, delta: Delta) -> Iterator[Event]:
        if delta.kind != self.kind:
            yield from self.close("completed")
            yield from self._call(delta.value) if delta.kind == "call" else self._open(delta.kind)
        logprobs, self.logprobs = self.logprobs, []
        if delta.kind != "call":
            part = self.items[-1]["content"][0]
            part["text"] += delta.value
            part.get("logprobs", []).extend(logprobs)
            extra = {"logprobs": logprobs} if "logprobs" in part else {}
            yield self._event(f"{part['type']}.delta", content_index=0, delta=delta.value, **extra)

    def close(self, status: str) -> Iterator[Event]:
        if self.kind:
            item, self.kind = self.items[-1], None
            item["status"], part = status, item["content"][0]
            whole = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._event(f"{part['type']}.done", content_index=0, **whole)
            yield self._event("content_part.done", content_index=0, part=part)
            yield self._event("output_item.done", item=item)

    def _open(self, kind: str) -> Iterator[Event]:
        item: dict[str, Any] = {"id": new_id("rs_"), "type": "reasoning", "summary": []}
        part: dict[str, Any] = {"type": "reasoning_text", "text": ""}
        if kind == "content":
            item = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
            part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        self.kind = kind
        self.items.append(item := item | {"status": "in_progress", "content": [part]})
        yield self._event("output_item.added", item=item | {"content": []})
        yield self._event("content_part.added", content_index=0, part=copy.deepcopy(part))

    def _call(self, call: Call) -> Iterator[Event]:
        item = {"id": new_id("fc_"), "type": "function_call", "call_id": call.id, "name": call.name}
        self.items.append(item | {"arguments": call.arguments, "status": "completed"})
        yield self._event("output_item.added", item=item | {"arguments": "", "status": "in_progress"})
        yield self._event("function_call_arguments.delta", delta=call.arguments)
        yield self._event("function_call_arguments.done", name=call.name, arguments=call.arguments)
        yield self._event("output_item.done", item=self.items[-1])

    def _event(self, kind: str, **fields: Any) -> Event:
        owner = {} if "item" in fields else {"item_id": self.items[-1]["id"]}
        return {"type": kind, "output_index": len(self.items) - 1, **owner, **fields}
