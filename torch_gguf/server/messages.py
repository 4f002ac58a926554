"""OpenAI's messages, and their form for a chat template. No URL is fetched, and no path is opened."""

import base64
import hashlib
import io
import itertools
import json
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from torch_gguf.hf.tokenizer.image_reading import read_image
from torch_gguf.server.errors import Refusal
from torch_gguf.server.fields import Body

MOST_IMAGES, MOST_PIXELS = 32, 100_000_000  # in one request
_IMAGE_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP"  # Pillow hands some others to outside programs.


class TextPart(Body):
    type: Literal["text"]
    text: str


class ImageUrl(Body):
    url: str
    detail: Literal["auto", "high"] = "auto"


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageUrl

    @field_validator("image_url", mode="before")
    @classmethod
    def _as_object(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] = ""
    parsed_arguments: Any = None  # which OpenAI's client adds to what it got


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int = 0


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] = []
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    annotations: list[Any] = Field(default=[], max_length=0)
    parsed: Any = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, value: Any) -> Any:
        return [{"type": "text", "text": value}] if isinstance(value, str) else value


def for_template(messages: list[Message], id_length: int | None) -> list[dict[str, Any]]:
    """The messages as a chat template takes them. With `id_length`, each call's id becomes one of that length."""

    def fitting(id: str) -> str:
        return id if id_length in (None, len(id)) else hashlib.sha256(id.encode()).hexdigest()[:id_length]

    names = {call.id: call.function.name for message in messages for call in message.tool_calls}
    converted = []
    for message in messages:
        if not (message.content or message.role in ("assistant", "tool")):
            raise Refusal(f"a {message.role} message needs `content`", "messages")
        content, reasoning = _content(message), message.reasoning_content or message.reasoning
        fields = {
            "name": message.name or names.get(message.tool_call_id),  # type: ignore[arg-type]
            "tool_call_id": message.tool_call_id and fitting(message.tool_call_id),
            "reasoning_content": reasoning,
            "thinking": None if content and message.tool_calls else reasoning,  # gpt-oss refuses all three at once
            "tool_calls": [
                {"id": fitting(call.id), "type": "function", "function": _function(call.function)}
                for call in message.tool_calls
            ],
        }
        role = "system" if message.role == "developer" else message.role
        converted.append({"role": role, "content": content} | {name: value for name, value in fields.items() if value})
    return converted


def _content(message: Message) -> str | list[dict[str, str]]:
    """Converts a message's content, joining neighbouring texts so that no control token is spelled across them."""
    parts: list[dict[str, str]] = []
    for kind, run in itertools.groupby(message.content, lambda part: part.type):
        if kind == "text":
            parts.append({"type": "text", "text": "".join(part.text for part in run)})  # type: ignore[union-attr]
        else:
            parts += [{"type": "image"} for _ in run]
    return "".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def _function(function: CalledFunction) -> dict[str, Any]:
    try:
        arguments = function.arguments
        arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise Refusal("must hold a JSON object", "messages.tool_calls.function.arguments")
    return {"name": function.name, "arguments": arguments}


def image_urls(messages: list[Message]) -> list[str]:
    urls = [part.image_url.url for message in messages for part in message.content if isinstance(part, ImagePart)]
    if not all(url.startswith("data:") and ";base64," in url[:200] for url in urls):
        raise Refusal("must be a data URL in base64; this server fetches no link and opens no file", "image_url")
    if len(urls) > MOST_IMAGES:
        raise Refusal(f"a request may have at most {MOST_IMAGES} images", "image_url")
    return urls


def read_pictures(urls: list[str]) -> list[Any]:
    from PIL import Image

    pictures, pixels = [], 0
    for url in urls:
        try:
            data = base64.b64decode(url.partition(";base64,")[2])
            with Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS) as header:
                pixels += header.width * header.height
            pictures += [read_image(io.BytesIO(data))] if pixels <= MOST_PIXELS else []
        except (ValueError, OSError, SyntaxError, Image.DecompressionBombError):
            raise Refusal(f"holds no readable image in {', '.join(_IMAGE_FORMATS)}", "image_url") from None
        if pixels > MOST_PIXELS:
            raise Refusal(f"the images of a request may have at most {MOST_PIXELS:,} pixels", "image_url")
    return pictures
