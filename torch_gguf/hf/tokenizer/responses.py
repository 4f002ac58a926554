"""transformers' parser of answers, which follows a response template."""

from collections.abc import Mapping
from typing import Any


def response_parser(fields: Mapping[str, Any]) -> Any:
    """A parser that has read nothing yet, for a template with these fields."""
    from transformers.utils.chat_parsing import ResponseParser  # here, since only the server needs a release with it

    return ResponseParser({"start_anchor": "\0", "fields": dict(fields)}, prefix="")
