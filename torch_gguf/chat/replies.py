"""Splits an answer into its reasoning, its text and its tool calls, as it comes."""

import contextlib
import json
import re
import secrets
import string
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch_gguf.chat.formats import Format
from torch_gguf.hf.tokenizer.responses import response_parser

Schema = Mapping[str, Any]
_NOTES = {"type", "description", "title", "default", "examples", "deprecated"}  # keywords that allow any string


class Call(NamedTuple):
    id: str
    name: str
    arguments: str  # as JSON


class Delta(NamedTuple):
    kind: str  # "reasoning", "content" or "call"
    value: Any  # text, or a `Call`


def is_written_bare(schema: Any) -> bool:
    """Whether a grammar leaves this argument without quotes, in a family that writes strings so."""
    if not isinstance(schema, Mapping) or not _NOTES.union(["enum"]).issuperset(schema):
        return False
    return all(isinstance(each, str) for each in schema["enum"]) if "enum" in schema else schema.get("type") == "string"


class ReplyParser:
    """Takes the pieces of one answer.

    Args:
        ending: of the prompt, where the reasoning may have been opened.
        tools: the schema of each tool's arguments, by its name.
        is_enforced: whether a grammar has shaped the calls.
    """

    def __init__(self, format: Format, ending: str, tools: Mapping[str, Schema], is_enforced: bool) -> None:
        self._calls, self._tools, self._is_enforced = format.calls, tools, is_enforced
        self._parser = response_parser(_fields(format, bool(tools)))
        self._kind, self._space, self._has_split = "", "", bool(format.answer)
        if is_thinking(format, ending):
            self._parser.feed(format.thinking[0])
            self._has_split = True

    def feed(self, text: str) -> list[Delta]:
        return list(self._deltas(self._parser.feed(text), is_whole=True)) if text else []

    def finish(self, is_whole: bool) -> list[Delta]:
        """Unless the answer `is_whole`, a call that is still open counts as text."""
        deltas = list(self._deltas(self._parser.finalize()[1], is_whole))
        return [*deltas, Delta("content", self._space)] if self._space and not self._has_split else deltas

    def _deltas(self, events: list[dict[str, Any]], is_whole: bool) -> Iterator[Delta]:
        for event in events:
            kind = event["field"]
            if kind != "calls" and event["type"] == "region_chunk":
                yield from self._text(kind, event["text"])
            elif kind == "reasoning":
                self._has_split = True
            elif kind == "calls" and event["type"] == "region_close":
                text, closing = "".join(event["value"][:2]), event["value"][2]
                if calls := self._read_calls(text) if is_whole else []:
                    self._has_split = True
                    yield from (Delta("call", call) for call in calls)
                else:
                    yield from self._text("content", text + closing)

    def _text(self, kind: str, text: str) -> Iterator[Delta]:
        """Emits text. White space around reasoning and calls is dropped, so it is held until more follows."""
        text = self._space + text
        if kind != self._kind and self._has_split:
            text = text.lstrip()
        self._space = text[len(text.rstrip()) :]
        if text := text.rstrip():
            self._kind = kind
            yield Delta(kind, text)

    def _read_calls(self, text: str) -> list[Call]:
        """Parses the tool calls in a text. Returns none of them if any is malformed."""
        assert self._calls is not None
        parser = response_parser({"calls": {**self._calls.field, "repeats": True}})
        try:
            parser.feed(self._calls.prepare(text))
            found = parser.finalize()[0].get("calls", [])
            return [self._call(each) for item in found for each in (item if isinstance(item, list) else [item])]
        except (ValueError, KeyError, TypeError, RecursionError):
            return []

    def _call(self, found: Mapping[str, Any]) -> Call:
        assert self._calls is not None
        name, form = found["name"], self._calls.parameters
        arguments = found.get("arguments", found.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        is_unmarked = self._calls.opening.startswith("{")  # so that it may be an answer in JSON
        if not (isinstance(name, str) and isinstance(arguments, dict)) or (is_unmarked and name not in self._tools):
            raise ValueError("no call")
        if form and not form.tells_types and isinstance(known := self._tools.get(name, {}).get("properties"), dict):
            arguments = {key: self._typed(value, known.get(key, {})) for key, value in arguments.items()}
        # Mistral's templates take only ids of nine letters and digits.
        id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        return Call(id, name, json.dumps(arguments, ensure_ascii=False).encode(errors="backslashreplace").decode())

    def _typed(self, text: str, schema: Any) -> Any:
        types = _types(schema)
        is_null = "null" in types and text in ("null", "None")
        if is_written_bare(schema) if self._is_enforced else "string" in types and not is_null:
            return text
        with contextlib.suppress(ValueError):
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
        return text


def is_thinking(format: Format, ending: str) -> bool:
    """Whether a prompt that ends so has opened the reasoning."""
    return ending.rstrip().endswith(format.thinking[0])


def _types(schema: Any) -> list[Any]:
    if not isinstance(schema, Mapping) or is_written_bare(schema):
        return ["string"] if schema else []
    own = schema.get("type", [])
    others = [kind for name in ("anyOf", "oneOf") for each in schema.get(name, ()) for kind in _types(each)]
    return [*(own if isinstance(own, list) else [own]), *others]


def _fields(format: Format, has_tools: bool) -> dict[str, Any]:
    """A response template that leaves calls as text, so that a malformed one can be handed over as it is."""
    opening, closing = map(re.escape, format.thinking)
    fields: dict[str, Any] = {
        "content": {},
        "reasoning": {"open_pattern": rf"\A\s*{opening}", "close_pattern": closing},
    }
    if format.answer:
        answer = r"<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|>)? ?\w*<\|message\|>"
        fields["content"] = {"open_pattern": answer, "close": "<|end|>"}
        fields["reasoning"] = {"open": format.thinking[0], "close": "<|end|>"}
    if has_tools and (calls := format.calls):
        fields["calls"] = {
            "open_pattern": (calls.starts or f"(?P<kept>{re.escape(calls.opening)})") + "(?P<closing>)",
            "content_args": {"strip": False},
            "transform": ["{kept}", "{content}", "{closing}"],
        } | ({"close_pattern": f"(?P<closing>{calls.ends})"} if calls.ends else {})
    return fields
