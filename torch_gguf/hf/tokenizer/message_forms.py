"""Puts messages in a form that a chat template keeps. Given another, a template may drop them without an error."""

import contextlib
import itertools
from collections.abc import Callable, Collection
from typing import Any

Message = dict[str, Any]
Render = Callable[[list[Message]], str]


def render_whole(render: Render, messages: list[Message]) -> str:
    """Applies a template so that the system's message and the user's last are in the prompt.

    A template may want a role's text as a string or as a list of parts, and may have no turn for the system.

    Raises:
        ValueError: if it leaves the user's message out in every form.
    """
    roles = list(dict.fromkeys(message["role"] for message in messages))
    marked = [_marked(message, index) for index, message in enumerate(messages)]
    # Many templates drop the text that comes with a call.
    wanted = {index for index, message in enumerate(messages) if not message.get("tool_calls")}
    found = {}
    for changed in (each for count in range(len(roles) + 1) for each in itertools.combinations(roles, count)):
        if (kept := _kept(render, _reformed(marked, changed))) is not None:
            if wanted.issubset(kept):
                return render(_reformed(messages, changed))
            found[changed] = kept
    if not found:  # It fails in every form, so let its own error show.
        return render(messages)
    best = max(found, key=lambda changed: len(found[changed]))
    if len(messages) - 1 in wanted.difference(found[best]):
        raise ValueError("it leaves the message out of the prompt; try --raw")
    if roles[0] == "system" and 0 not in found[best] and len(messages) > 1:
        system, first, *rest = messages
        return render_whole(render, [with_text(first, f"{_text_of(system)}\n\n{_text_of(first)}"), *rest])
    return render(_reformed(messages, best))


def _marked(message: Message, index: int) -> Message:
    """Replaces a message's text with digits, which can be found in the prompt whatever it does to letter case.

    Its thoughts are dropped, since gpt-oss takes either a text or thoughts.
    """
    return with_text({name: value for name, value in message.items() if name != "thinking"}, f"7391{index}1937")


def _kept(render: Render, marked: list[Message]) -> list[int] | None:
    """The messages whose text is in the prompt, and not as part of a printed list. None if the template fails."""
    with contextlib.suppress(Exception):
        prompt, texts = render(marked), map(_text_of, marked)
        return [index for index, text in enumerate(texts) if text in prompt and f"'text': '{text}'" not in prompt]
    return None


def _reformed(messages: list[Message], roles: Collection[str]) -> list[Message]:
    return [_in_other_form(message) if message["role"] in roles else message for message in messages]


def _in_other_form(message: Message) -> Message:
    if isinstance(content := message["content"], str):
        return message | {"content": [{"type": "text", "text": content}]}
    return message | {"content": _text_of(message)} if _is_only_text(content) else message


def _is_only_text(parts: list[dict[str, Any]]) -> bool:
    return len(parts) == 1 and "text" in parts[0]


def _text_of(message: Message) -> str:
    """A message's text, which is the last of them if it has several."""
    if isinstance(content := message["content"], str):
        return content
    return next((part["text"] for part in reversed(content) if "text" in part), "")


def with_text(message: Message, text: str) -> Message:
    if isinstance(content := message["content"], str):
        return message | {"content": text}
    last = max((index for index, part in enumerate(content) if "text" in part), default=len(content))
    return message | {"content": [*content[:last], {"type": "text", "text": text}, *content[last + 1 :]]}
