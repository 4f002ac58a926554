"""Reads a file's chat templates, and adds to their text what llama.cpp does outside them. None is run here."""

import re
from collections.abc import Mapping
from typing import Any

from torch_gguf.hf.architectures.settings import Settings
from torch_gguf.hf.tokenizer.named_templates import template_named

_TAG = re.compile(r"\{[{%](?:[^{}%]++|\{(?![{%])|[}%](?!\}))*+[}%]\}")
# A variable, with any attributes and subscripts after it.
_STEP = r"""\.get\(['"]\w+['"]\)|\.\w++|\[[^][]{1,40}\]"""
_PATH = rf"""(?<![\w.'"])\w++(?:{_STEP}){{0,6}}"""
_CONTENT = re.compile(r"""content(['"][])])?$""")
_ALIAS = re.compile(rf"\bset\s+(\w+)\s*=\s*({_PATH})\s*-?%")
_TESTED = re.compile(rf"({_PATH})\s+is\s+(?:not\s+)?string\b")
# The ways to read a list of parts: a loop, a filter of their fields, and the text of one part.
_AS_PARTS = re.compile(
    rf"(?P<loop>\bfor\s+\w+\s+in\s+)?(?P<path>{_PATH}?)"
    r"""(?=\s*\|\s*(?:selectattr|rejectattr|map)\b|\[-?\d\](?:\.|\[['"])text\b"""
    r"|(?(loop)\s*(?:-?%|\||if\b)|(?!)))"
)


def chat_templates(metadata: Mapping[str, Any], bos: str | None) -> str | dict[str, str] | None:
    """The default template, or all by their names if there are others. `bos` is the token that opens every text."""
    default = Settings(metadata, "tokenizer.").optional("chat_template", str)
    if default:
        is_name = "{{" not in default and "{%" not in default
        default = template_named(default, bos) if is_name else _completed(default, bos)
    others = Settings(metadata, "tokenizer.chat_template.")
    named = {name: _completed(others.get(name, str), bos) for name in others.unread()}
    return ({"default": default} if default else {}) | named if named else default


def _completed(template: str, bos: str | None) -> str:
    return _opened_with(bos, _taking_strings(template))


def _opened_with(bos: str | None, template: str) -> str:
    """Starts a template with BOS if it never mentions it. llama.cpp adds BOS itself, and transformers does not."""
    code = "".join(part.partition("#}")[2] for part in f"#}}{template}".split("{#"))  # without its comments
    if bos is None or "bos_token" in code or bos in code:
        return template
    return "{{ bos_token }}{# The file leaves this to the runtime. #}\n" + template


def _taking_strings(template: str) -> str:
    """Makes a string count as one part of text, wherever a template reads only a list of parts.

    Such a template, as SmolVLM's, looks for the text in each character of a string, and so drops the message.
    """
    tested = set(map(_spelled_plainly, _TESTED.findall(template)))

    def is_untested_content(path: str) -> bool:
        return bool(_CONTENT.search(path)) and _spelled_plainly(path) not in tested

    aliases = {name for name, path in _ALIAS.findall(template) if is_untested_content(path)} - tested

    def wrapped(read: re.Match[str]) -> str:
        path = read["path"]
        if not is_untested_content(path) and path not in aliases:
            return read[0]
        return f"{read['loop'] or ''}([{{'type': 'text', 'text': {path} }}] if {path} is string else {path})"

    return _TAG.sub(lambda tag: _AS_PARTS.sub(wrapped, tag[0]), template)


def _spelled_plainly(path: str) -> str:
    return ".".join(re.findall(r"-?\w+", path.replace(".get(", ".")))
