"""The body of `/v1/responses`, and its form as chat messages. No response is stored."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from torch_gguf.server.fields import Body, Conversing, Effort, Function, JsonSchema, PlainFormat
from torch_gguf.server.messages import CalledFunction, ImagePart, ImageUrl, Message, TextPart, ToolCall
from torch_gguf.server.turns import Turn

_LOGPROBS = "message.output_text.logprobs"


class Text(Body):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str
    annotations: list[Any] = []  # These three come back with an earlier answer.
    logprobs: list[Any] = []
    parsed: Any = None


class Image(Body):
    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "high"] = "auto"


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


Parts = Annotated[list[Annotated[Text | Image | ImagePart, Field(discriminator="type")]], BeforeValidator(_as_parts)]


class Item(Body):
    id: str = ""
    status: str = ""


class MessageItem(Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts


class CallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = None


class OutputItem(Item):
    type: Literal["function_call_output"]
    call_id: str
    output: Parts


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: list[Text] = []
    summary: list[Text] = []


class Tool(Function):
    type: Literal["function"]


class AllowedChoice(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[Tool]


class SchemaFormat(JsonSchema):
    type: Literal["json_schema"]


class TextOptions(Body):
    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] = PlainFormat(type="text")
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(Body):
    effort: Effort | None = None
    summary: Literal["auto"] = "auto"  # The reasoning comes whole.


def _as_items(value: Any) -> Any:
    items = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(items, list):
        return items
    return [{"type": "message"} | each if isinstance(each, dict) else each for each in items]


def _flattened(tool: Any) -> Any:
    """Accepts a tool in a chat completion's form too, with its fields under `function`."""
    is_nested = isinstance(tool, dict) and isinstance(tool.get("function"), dict)
    return {"type": tool.get("type")} | tool["function"] if is_nested else tool


AnyItem = Annotated[MessageItem | CallItem | OutputItem | ReasoningItem, Field(discriminator="type")]


class ResponseBody(Conversing):
    input: Annotated[list[AnyItem], Field(min_length=1), BeforeValidator(_as_items)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[Annotated[Tool, BeforeValidator(_flattened)]] = []
    tool_choice: Literal["auto", "none", "required"] | Tool | AllowedChoice = "auto"
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = []
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False

    def turn(self) -> Turn:
        choice: Any = self.tool_choice
        format, allowed = self.text.format, None
        if isinstance(choice, Tool):
            choice, allowed, self.parallel_tool_calls = "required", [choice.name], False
        elif isinstance(choice, AllowedChoice):
            choice, allowed = choice.mode, [each.name for each in choice.tools]
        return Turn(
            self,
            self._messages(),
            [Function(**each.model_dump(exclude={"type"})) for each in self.tools],
            choice,
            allowed,
            format.schema_ if isinstance(format, SchemaFormat) else format.json_schema(),
            self.reasoning.effort,
            self.max_output_tokens or self.max_tokens,
            self.top_logprobs or (0 if _LOGPROBS in self.include else None),
            1,
            ("text.format", "reasoning.effort"),
        )

    def _messages(self) -> list[Message]:
        """Converts the input items to chat messages. The items of one answer make one message."""
        messages = [] if self.instructions is None else [Message(role="system", content=self.instructions)]  # type: ignore[arg-type]
        for item in self.input:
            if isinstance(item, OutputItem):
                messages.append(Message(role="tool", tool_call_id=item.call_id, content=_parts(item.output)))
            elif isinstance(item, MessageItem) and item.role != "assistant":
                messages.append(Message(role=item.role, content=_parts(item.content)))
            else:
                if not messages or messages[-1].role != "assistant":
                    messages.append(Message(role="assistant"))
                _add(messages[-1], item)
        return messages


def _add(answer: Message, item: MessageItem | CallItem | ReasoningItem) -> None:
    if isinstance(item, MessageItem):
        answer.content += _parts(item.content)
    elif isinstance(item, CallItem):
        answer.tool_calls += [
            ToolCall(id=item.call_id, function=CalledFunction(name=item.name, arguments=item.arguments))
        ]
    else:
        answer.reasoning_content = "".join(part.text for part in item.content or item.summary)


def _parts(parts: list[Text | Image | ImagePart]) -> list[TextPart | ImagePart]:
    def converted(part: Text | Image | ImagePart) -> TextPart | ImagePart:
        if isinstance(part, Image):
            return ImagePart(type="image_url", image_url=ImageUrl(url=part.image_url))
        return TextPart(type="text", text=part.text) if isinstance(part, Text) else part

    return list(map(converted, parts))
