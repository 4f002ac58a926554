"""transformers' parser of answers, which follows a response template."""

from collections.abc import Mapping
from typing import Any

import transformers
from packaging.version import Version


def require_response_parser() -> None:
    """Raises if transformers is too old for our response templates, and would give arguments the wrong types."""
    if Version(transformers.__version__).release < (5, 27):
        raise ImportError(f"transformers is {transformers.__version__}, and its response parser needs 5.27")


def response_parser(fields: Mapping[str, Any]) -> Any:
    """A parser that has read nothing yet, for a template with these fields."""
    from transformers.utils.chat_parsing import ResponseParser

    return ResponseParser({"start_anchor": "\0", "fields": dict(fields)}, prefix="")
