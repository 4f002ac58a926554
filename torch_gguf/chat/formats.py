"""How each family writes its reasoning and its tool calls. A file's chat template tells the family."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple


class Parameters(NamedTuple):
    """How a family writes a call's arguments, if not as JSON. KEY and VALUE are placeholders."""

    text: str  # a string, as it is
    other: str  # any value, as JSON
    between: str = ""
    around: str = "VALUE"
    tells_types: bool = False  # Otherwise only the tool's schema tells 1 from "1".


@dataclass(frozen=True)
class Calls:
    """How a family writes tool calls: `opening`, each `call` with `between` them, and `closing`.

    Attributes:
        call: with NAME and ARGUMENTS in their places.
        between: None if an answer holds one call at most.
        field: of a response template, which reads one call.
        starts, ends: patterns around a part of the answer that holds calls. A group `kept` is part of it.
        prepare: is applied to that part, before `field`.
    """

    opening: str
    call: str
    between: str | None
    field: Mapping[str, Any]
    starts: str = ""
    ends: str | None = None
    closing: str = ""
    parameters: Parameters | None = None
    prepare: Callable[[str], str] = str


@dataclass(frozen=True)
class Format:
    """How one family answers.

    Attributes:
        thinking: what opens and closes the reasoning.
        answer: what opens the rest, in a family that puts everything in channels.
        ends: tokens after which the model waits for a tool.
        controls: further control tokens that the parser must see.
        id_length: that the template demands of a call's id.
    """

    calls: Calls | None
    thinking: tuple[str, str] = ("<think>", "</think>")
    answer: str = ""
    ends: tuple[str, ...] = ()
    controls: str = ""
    id_length: int | None = None

    def markers(self) -> str:
        """A text with every control token that the parser must see."""
        calls = self.calls
        parts = [calls.opening, calls.call, calls.between or "", calls.closing] if calls else []
        parts += calls.parameters[:2] if calls and calls.parameters else ()
        return "".join([*parts, *self.thinking, self.answer, self.controls])


def _named(opening: str, closing: str | None, content: str = "json", **arguments: Any) -> dict[str, Any]:
    """A field for a call whose name is in the pattern that opens it."""
    transform = {"name": "{name}", "arguments": "{content}"}
    field = {"open_pattern": opening, "content": content, "content_args": arguments, "transform": transform}
    return field | ({"close_pattern": closing} if closing else {})


_GEMMA_PARTS = re.compile(
    r'<\|"\|>(.*?)<\|"\|>|"(?:\\.|[^"\\])*"|(?<=[{,])\s*([^\s:,"<{}\[\]]+)\s*:|\bNone\b', re.DOTALL
)


def _gemma_as_json(text: str) -> str:
    def convert(part: re.Match[str]) -> str:
        if part[1] is not None:
            return json.dumps(part[1])
        return f"{json.dumps(part[2])}:" if part[2] else "null" if part[0] == "None" else part[0]

    return _GEMMA_PARTS.sub(convert, text)


HERMES = Calls(
    "<tool_call>",
    '\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>',
    "\n<tool_call>",
    {"open": "<tool_call>", "content": "json"},
    ends="</tool_call>",
)
_QWEN_PARAMETER = "<parameter=KEY>\nVALUE\n</parameter>\n"
_QWEN_CODER = Calls(
    "<tool_call>",
    "\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
    "\n<tool_call>",
    _named(
        r"<function=(?P<name>[^>\n]+)>",
        "</function>",
        "xml-inline",
        tag_pattern=r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    starts="(?P<kept><tool_call>|<function=)",  # Qwen3-Coder often leaves the first out.
    ends="</tool_call>",
    parameters=Parameters(_QWEN_PARAMETER, _QWEN_PARAMETER),
)


def _glm(space: str) -> Calls:
    pair = r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
    form = f"<arg_key>KEY</arg_key>{space}<arg_value>VALUE</arg_value>{space}"
    return Calls(
        "<tool_call>",
        f"NAME{space}ARGUMENTS</tool_call>",
        f"{space}<tool_call>",
        _named(r"<tool_call>\s*(?P<name>[^\s<]+)", None, "xml-inline", tag_pattern=pair),
        ends="</tool_call>",
        parameters=Parameters(form, form),
    )


_GEMMA = Calls(
    "<|tool_call>",
    "call:NAMEARGUMENTS<tool_call|>",
    "<|tool_call>",
    _named(r"call:(?P<name>[^{]+)", None),
    ends=r"<tool_call\|>",
    parameters=Parameters('KEY:<|"|>VALUE<|"|>', "KEY:VALUE", ",", "{VALUE}", tells_types=True),
    prepare=_gemma_as_json,
)
_HARMONY = Calls(
    "<|channel|>commentary to=functions.",
    "NAME <|constrain|>json<|message|>ARGUMENTS",
    None,
    _named(r"to=functions\.(?P<name>[\w.-]+).*?<\|message\|>", None),
    starts=r"(?:<\|channel\|>\w+ )?(?P<kept>to=functions\.)",
    ends=r"<\|call\|>|<\|end\|>",
)
_LLAMA = Calls(
    '{"name": "',
    'NAME", "parameters": ARGUMENTS}',
    None,
    {"content": "json"},
    starts=r'\A\s*(?P<kept>\{\s*"(?:name|type)")',
)
_MISTRAL = Calls(
    "[TOOL_CALLS]",
    "NAME[ARGS]ARGUMENTS",
    "[TOOL_CALLS]",
    _named(r"\[TOOL_CALLS\]\s*(?P<name>[\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]", r"(?=\[TOOL_CALLS\])"),
)
_MISTRAL_LIST = Calls(
    "[TOOL_CALLS][",
    '{"name": "NAME", "arguments": ARGUMENTS}',
    ", ",
    {"open": "[TOOL_CALLS]", "content": "json"},
    starts=r"(?P<kept>\[TOOL_CALLS\])",
    closing="]",
)


def _deepseek(text: str) -> str:
    """Spells one of DeepSeek's markers, which have full-width bars and SentencePiece's sign for a space."""
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("~", "\N{LOWER ONE EIGHTH BLOCK}")


_BEGIN, _SEPARATOR, _END = map(_deepseek, ("<|tool~call~begin|>", "<|tool~sep|>", "<|tool~call~end|>"))
_DEEPSEEK = Calls(
    _deepseek("<|tool~calls~begin|>"),
    f"{_BEGIN}NAME{_SEPARATOR}ARGUMENTS{_END}",
    "",
    _named(rf"{_BEGIN}(?P<name>[\w.-]+){_SEPARATOR}", _END),
    ends=_deepseek("<|tool~calls~end|>"),
    closing=_deepseek("<|tool~calls~end|>"),
)
_DEEPSEEK_R1 = replace(
    _DEEPSEEK,
    call=f"{_BEGIN}function{_SEPARATOR}NAME\n```json\nARGUMENTS\n```{_END}",
    between="\n",
    field=_named(rf"{_SEPARATOR}(?P<name>[\w.-]+)\s*```json", rf"```\s*{_END}"),
)


def _dsml(block: str) -> Calls:
    tag = _deepseek("|DSML|")
    pair = rf'<{tag}parameter name="(?P<key>[^"]*)" string="(?P<string>\w+)">(?P<value>.*?)</{tag}parameter>'
    by_type = {"group": "string", "parsers": {"false": {"name": "json"}}}
    forms = (f'<{tag}parameter name="KEY" string="{flag}">VALUE</{tag}parameter>\n' for flag in ("true", "false"))
    field = _named(
        f'<{tag}invoke name="(?P<name>[^"]+)">',
        f"</{tag}invoke>",
        "xml-inline",
        tag_pattern=pair,
        value_parser_by=by_type,
    )
    call, closing = f'\n<{tag}invoke name="NAME">\nARGUMENTS</{tag}invoke>', f"</{tag}{block}>"
    parameters = Parameters(next(forms), next(forms), tells_types=True)
    return Calls(f"<{tag}{block}>", call, "", field, ends=closing, closing=f"\n{closing}", parameters=parameters)


_MISTRAL_FORMAT = Format(_MISTRAL, ("[THINK]", "[/THINK]"), controls="[CALL_ID]", id_length=9)
_GLM_ENDS = "<|observation|>", "<|user|>"
# The first whose patterns are all in the template is the file's.
_FORMATS: list[tuple[tuple[str, ...], Format]] = [
    (
        (r"<\|start\|>assistant", r"<\|message\|>", r"\A(?!.*<\|eom\|>)"),
        Format(
            _HARMONY,
            ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
            answer="<|channel|>final<|message|>",
            ends=("<|call|>", "<|return|>"),
        ),
    ),
    ((r"<\|turn>",), Format(_GEMMA, ("<|channel>thought", "<channel|>"), ends=("<|tool_response>",))),
    (("DSML", "function_calls"), Format(_dsml("function_calls"))),
    (("DSML",), Format(_dsml("tool_calls"))),
    ((_SEPARATOR, "```json"), Format(_DEEPSEEK_R1)),
    ((_SEPARATOR,), Format(_DEEPSEEK)),
    ((r"\[ARGS\]",), _MISTRAL_FORMAT),
    ((r"\[TOOL_CALLS\]|\[AVAILABLE_TOOLS\]",), replace(_MISTRAL_FORMAT, calls=_MISTRAL_LIST)),
    (("<tool_call>", r"</arg_key>\s+<arg_value>"), Format(_glm("\n"), ends=_GLM_ENDS)),
    (("<tool_call>", "<arg_key>"), Format(_glm(""), ends=_GLM_ENDS)),
    (("<tool_call>", "<function="), Format(_QWEN_CODER)),
    (("<tool_call>", r"\A(?!.*(<invoke|<tool_calls>))"), Format(HERMES)),
    ((r"<\|start_header_id\|>", r'"parameters": (?:dict|\')'), Format(_LLAMA)),
]


def format_of(template: str | Mapping[str, str] | None, tokens: Collection[str] = ()) -> Format:
    """The format of a chat template, or of several by their names.

    A template that writes no calls itself may still have `tokens` that tell its family. If nothing hints at calls,
    it gets the commonest format. An unknown family gets none.
    """
    text = "".join(template.values()) if isinstance(template, Mapping) else template or ""
    writes_calls = "tool_calls" in text
    for source in (text,) if writes_calls else (text, " ".join(tokens)):
        for patterns, format in _FORMATS:
            if all(re.search(pattern, source, re.DOTALL) for pattern in patterns):
                return format
    return Format(None if writes_calls or any("tool" in token.lower() for token in tokens) else HERMES)
