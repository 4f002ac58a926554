"""Writes the API reference from the docstrings of the public names: python docs/make_api.py"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch_gguf

METHODS = {
    "GGUFTensor": ("from_blocks", "dequantize"),
    "QuantLinear": ("from_weight",),
    "Importance": ("collect", "load", "save"),
}
INTRODUCTION = """# API reference

`docs/make_api.py` makes this page from the docstrings. The examples assume `import peft, torch, transformers` and
`import torch_gguf as tg`. `tg.__version__` is the version.
"""


def public() -> Iterator[tuple[str, Any]]:
    """Each public function, class and method, with its name."""
    for name in sorted(torch_gguf.__all__):
        yield name, (value := getattr(torch_gguf, name))
        yield from ((f"{name}.{method}", getattr(value, method)) for method in METHODS.get(name, ()))


def signature(value: Any) -> str:
    if value is torch_gguf.GGUFError:
        return ""
    if isinstance(value, type):
        value = value.__new__ if value is torch_gguf.GGUFTensor else value.__init__
    parameters = [each for each in inspect.signature(value).parameters.values() if each.name not in ("self", "cls")]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def as_markdown(paragraph: str) -> str:
    if not (section := re.fullmatch(r"(\w+):\n(.*)", paragraph, re.DOTALL)):
        return paragraph
    title, body = section[1], textwrap.dedent(section[2])
    if title == "Example":
        return f"```pycon\n{body}\n```"
    return f"**{title}**\n\n" + re.sub(r"^(\w+(?:, \w+)*): ", r"- `\1`: ", body, flags=re.MULTILINE)


def page() -> str:
    parts = [INTRODUCTION]
    for name, value in public():
        parts.append(f"{'###' if '.' in name else '##'} {name}\n\n`{name}{signature(value)}`\n")
        parts += [as_markdown(paragraph) + "\n" for paragraph in inspect.cleandoc(value.__doc__).split("\n\n")]
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
