"""The text in a data set's JSON or JSONL file, without its braces, field names and escapes."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_SUFFIXES = (".json", ".jsonl", ".ndjson")
# The fields that hold text in the usual layouts, in the order in which a model would read them.
_FIELDS = (
    *("system", "system_prompt", "title", "instruction", "context", "passage", "document", "article", "input"),
    *("inputs", "prompt", "problem", "query", "question", "messages", "conversation", "conversations", "turns"),
    *("reasoning", "reasoning_content", "content", "value", "body", "sentence", "code", "completion", "response"),
    *("solution", "answer", "output", "target", "targets", "summary", "chosen"),
)
_NEXT_VALUE = re.compile(r"\S")


def text_in(contents: str, path: Path) -> str:
    """The texts of a file's records, with an empty line between them. A file of plain text comes back as it is.

    Args:
        contents: the whole file.
        path: its name. Whatever that ends in, it is a data set if it consists of JSON objects that all hold text.

    Raises:
        ValueError: if a file that is named as JSON is none, or has a record whose text cannot be told.
    """
    try:
        texts = [text for place, record in _records(contents, path) for text in _texts_of(record, place, path)]
    except ValueError:
        if path.suffix.lower() in _SUFFIXES:
            raise
        return contents
    if not texts and path.suffix.lower() not in _SUFFIXES:
        return contents
    return "\n\n".join(texts).encode(errors="replace").decode()  # An escape can spell half of a character.


def _records(contents: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Each record with its place. They may follow one another, on one line each or on many, or lie in a list."""
    decoder, end, line, counted = json.JSONDecoder(), 0, 1, 0
    while found := _NEXT_VALUE.search(contents, end):
        line, counted = line + contents.count("\n", counted, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(contents, found.start())
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(
                f"{path} is not JSON from line {line} on ({error}); mend that line, or name the file .txt if it is text"
            ) from None
        if isinstance(value, list):
            yield from ((f"record {number} from line {line}", each) for number, each in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _texts_of(record: Any, place: str, path: Path) -> list[str]:
    is_own_text = isinstance(record, str) and path.suffix.lower() in _SUFFIXES  # Prose may be in quotes too.
    texts = _texts(record) if is_own_text or isinstance(record, dict) else []
    if not texts and isinstance(record, dict):
        if any(record.get(name, "") is None for name in ("text", *_FIELDS)):  # an empty record
            return []
        # A field of any name will do, if no other holds text.
        fields = [own for own in map(_texts, record.values()) if own]
        texts = fields[0] if len(fields) == 1 else []
    if not texts:
        held = f"the fields {list(record)!r:.100}" if isinstance(record, dict) else f"{record!r:.50}"
        raise ValueError(f'cannot tell the text in {place} of {path}, which has {held}; put it in a field "text"')
    return [text for text in texts if text]


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict):
        fields = {name.lower(): each for name, each in value.items()}
        # Where a record has "text" beside other fields, that is those fields put together.
        return _texts(fields.get("text")) or _texts([fields.get(name) for name in _FIELDS])
    if isinstance(value, list):
        return [text for each in value for text in _texts(each)]
    return [value] if isinstance(value, str) else []
