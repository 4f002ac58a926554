"""Enforces a JSON schema or a tool call while decoding, with llguidance. Calls keep the family's own format."""

import functools
import json
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import llguidance
import numpy as np
import torch
from torch import Tensor

from torch_gguf.chat.formats import Calls, Format, Parameters
from torch_gguf.chat.replies import Schema, is_written_bare

_ANY_TEXT, _SPACE = "/(?s:.*)/", r'("\n" | "\n\n")?'
# Free white space would let a weak model write it for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_DEFINITIONS = "$defs", "definitions"
_OF_OBJECTS = {
    *_DEFINITIONS,
    "$schema",
    "type",
    "title",
    "description",
    "properties",
    "required",
    "additionalProperties",
}


class Demand(NamedTuple):
    """What an answer must be, after its reasoning: one of these."""

    text: bool = False  # any text, which calls may follow
    schema: Schema | None = None  # JSON
    tools: Mapping[str, Schema] = {}  # calls
    strict: Collection[str] = ()  # the tools in whose schemas no keyword may be passed over
    parallel: bool = True  # whether there may be several calls


class Matcher:
    """The `Constraint` of one answer. The model may reason first only if it would have begun so anyway."""

    def __init__(self, direct: Any, reasoning: Any, opening: int | None) -> None:
        self._matcher, self._reasoning, self._opening = direct, reasoning, opening

    def applied(self, logits: Tensor) -> Tensor:
        if self._reasoning and int(logits.argmax()) == self._opening:
            self._matcher = self._reasoning
        self._reasoning = None
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)]
        self._check()
        return logits.masked_fill(torch.from_numpy(allowed == 0), -torch.inf)

    def advance(self, token: int) -> bool:
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ValueError(f"the schema cannot be enforced: {self._matcher.get_error()[:300]}")


class Grammars:
    """Makes the constraints for one model."""

    def __init__(self, backend: Any, vocabulary: int, ends: Collection[int], format: Format) -> None:
        self._backend, self._vocabulary, self._ends, self._format = backend, vocabulary, sorted(ends), format
        self._added = {id: token.content for id, token in backend.get_added_tokens_decoder().items()}

    @functools.cached_property
    def _tokenizer(self) -> Any:
        size = max(self._vocabulary, self._backend.get_vocab_size())
        return llguidance.LLTokenizer(self._backend.to_str(), n_vocab=size, eos_token=self._ends or None)

    def prepare(self) -> None:
        """Reads the vocabulary, which takes up to a second. Otherwise the first use does."""
        self._tokenizer  # noqa: B018

    def bytes_of(self, token: int) -> bytes:
        return self._added[token].encode() if token in self._added else self._tokenizer.decode_bytes([token])

    def matcher(self, demand: Demand, is_thinking: bool) -> Matcher:
        """Raises `ValueError` for a schema that cannot be enforced."""
        format, markers = self._format, self._format.markers()
        controls = {text: id for id, text in self._added.items() if text in markers}
        lark = _Lark({text: id for text, id in controls.items() if self._tokenizer.is_special_token(id)})
        answer = lark.rule(*_answers(lark, format, demand))
        thought = f"{lark.text_until(format.thinking[1])} {'' if format.answer else _SPACE}"
        if is_thinking:
            return Matcher(self._compiled(lark, f"{thought} {answer}"), None, None)
        direct = self._compiled(lark, answer)
        opening = next((id for text, id in controls.items() if format.thinking[0].startswith(text)), None)
        reasoning = f"({lark.literal(format.thinking[0])} {thought})? {answer}"
        return Matcher(direct, None if opening is None else self._compiled(lark, reasoning), opening)

    def _compiled(self, lark: "_Lark", start: str) -> Any:
        grammar = llguidance.LLMatcher.grammar_from_lark("\n".join([f"start: {start}", *lark.lines]))
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise ValueError(f"the schema cannot be enforced: {matcher.get_error().splitlines()[0][:300]}")
        return matcher


class _Lark:
    """The rules of a grammar. Each method returns an expression."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        self.lines: list[str] = []
        self._controls = controls
        self._split = re.compile(f"({'|'.join(map(re.escape, controls)) or '(?!)'})").split

    def rule(self, *choices: str, is_lazy: bool = False) -> str:
        name = f"rule_{len(self.lines)}"
        self.lines.append(f"{name}{'[lazy]' * is_lazy}: {' | '.join(choice or _quoted('') for choice in choices)}")
        return name

    def literal(self, text: str) -> str:
        parts = filter(None, self._split(text))
        return " ".join(f"<[{self._controls[part]}]>" if part in self._controls else _quoted(part) for part in parts)

    def text_until(self, closing: str) -> str:
        """Any text, and then `closing`."""
        plain, *rest = self._split(closing)
        if not rest:
            return self.rule(f"{_ANY_TEXT} {_quoted(plain)}", is_lazy=True)
        self.lines.append(f"{(name := f'TEXT_{len(self.lines)}')}: {_ANY_TEXT} {_quoted(plain) if plain else ''}")
        return f"{name}{'' if plain else '?'} {self.literal(''.join(rest))}"

    def json(self, schema: Any, is_strict: bool) -> str:
        schema = {} if schema is True else schema
        if not isinstance(schema, Mapping):
            raise ValueError(f"the schema cannot be enforced: {schema!r:.50} is no schema")
        options = _SPACING | {"lenient": not is_strict, "coerce_one_of": not is_strict}
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _answers(lark: _Lark, format: Format, demand: Demand) -> list[str]:
    answers, opening = [], lark.literal(format.answer)
    if demand.schema is not None:
        answers.append(f"{opening} {lark.json(demand.schema, is_strict=True)}")
    elif demand.text:
        answers.append(f"{opening} {_ANY_TEXT}")
    if demand.tools and (calls := format.calls):
        one = lark.rule(*(_call(lark, calls, name, each, name in demand.strict) for name, each in demand.tools.items()))
        more = f"({lark.literal(calls.between)} {one})*" if demand.parallel and calls.between is not None else ""
        follows_text = demand.text and demand.schema is None and not format.answer
        start = lark.text_until(calls.opening) if follows_text else lark.literal(calls.opening)
        answers.append(f"{start} {one} {more} {lark.literal(calls.closing)}")
    return answers


def _call(lark: _Lark, calls: Calls, name: str, schema: Schema, is_strict: bool) -> str:
    before, after = calls.call.split("ARGUMENTS")
    if form := calls.parameters:
        arguments = _parameters(lark, form, schema, is_strict)
    else:
        arguments = lark.json({"type": "object", **schema}, is_strict)
    return f"{lark.literal(before.replace('NAME', name))} {arguments} {lark.literal(after)}"


def _parameters(lark: _Lark, form: Parameters, schema: Schema, is_strict: bool) -> str:
    """The listed arguments, in their order."""
    if others := schema.keys() - _OF_OBJECTS:
        raise ValueError(f"the schema cannot be enforced: this model's calls take no {min(others)!r} at its top")
    required, properties = schema.get("required", []), schema.get("properties", {})
    if not (isinstance(properties, dict) and isinstance(required, list) and all(type(key) is str for key in required)):
        raise ValueError("the schema cannot be enforced: its `properties` or `required` are malformed")
    shared = {name: schema[name] for name in _DEFINITIONS if name in schema}
    first = later = ""  # the rest of the arguments, if none has come yet and if one has
    listed: dict[str, Any] = properties | {key: {} for key in required if key not in properties}
    for key, own in reversed(listed.items()):
        before, after = (form.text if is_written_bare(own) else form.other).split("VALUE")
        if not is_written_bare(own):
            value = f"{lark.json(shared | own if isinstance(own, dict) else own, is_strict)} {lark.literal(after)}"
        elif "enum" in own:
            value = f"{lark.rule(*map(_quoted, own['enum']))} {lark.literal(after)}"
        else:
            value = lark.text_until(after)
        rest = lark.rule(f"{lark.literal(before.replace('KEY', key))} {value} {later}")
        is_optional = key not in required
        first = lark.rule(rest, *[first] * is_optional)
        later = lark.rule(f"{lark.literal(form.between)} {rest}", *[later] * is_optional)
    opening, closing = map(lark.literal, form.around.split("VALUE"))
    return f"{opening} {first} {closing}"
