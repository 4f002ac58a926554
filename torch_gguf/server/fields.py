"""The fields that several routes take. A field that is not listed, or a value that cannot be honoured, is refused."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

MOST_CHOICES = 16
Stop = Annotated[str, Field(min_length=1, max_length=256)]
_OF_GENERATION_CONFIG = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
_OF_GENERATION_CONFIG |= {"max_new_tokens": "max_tokens", "stop_strings": "stop"}


class Body(BaseModel):
    """An object in a request, in which null counts as absent."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data


class Addressed(Body):
    model: str | None = None
    user: str | None = None  # only a label


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Generating(Addressed):
    """How to decode. `top_k`, `min_p`, `repetition_penalty` and `generation_config` are not OpenAI's."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=1000)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)  # 0 and -1 for no limit
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: list[Stop] = Field([], max_length=16)

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="before")
    @classmethod
    def _with_generation_config(cls, data: Any) -> Any:
        """Turns the `generation_config` that transformers' clients send, as JSON in a string, into fields."""
        if not isinstance(data, dict) or (config := data.get("generation_config")) is None:
            return data
        try:
            config = dict(json.loads(config) if isinstance(config, str) else config)
        except (ValueError, TypeError, RecursionError):
            raise ValueError("generation_config must hold a JSON object") from None
        # Names that start with an underscore are transformers' bookkeeping.
        config = {name: value for name, value in config.items() if value is not None and str(name)[:1] != "_"}
        if others := config.keys() - {*_OF_GENERATION_CONFIG, "do_sample", "transformers_version"}:
            raise ValueError(f"generation_config: {min(map(str, others))!r:.100} is not supported")
        fields = {field: config[name] for name, field in _OF_GENERATION_CONFIG.items() if name in config}
        fields |= {"temperature": 0} if config.get("do_sample") is False else {}
        return fields | {
            name: value for name, value in data.items() if value is not None and name != "generation_config"
        }


class Conversing(Generating):
    """What chat completions and responses share."""

    parallel_tool_calls: bool = True
    top_logprobs: int | None = Field(None, ge=0, le=20)
    chat_template_kwargs: dict[str, Any] = {}
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    # Only labels. The prefix cache needs no key.
    metadata: dict[str, str] = {}
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None


class Function(Body):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = False


class JsonSchema(Body):
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] = Field({}, alias="schema")
    strict: bool = False  # It is enforced either way.


class PlainFormat(Body):
    type: Literal["text", "json_object"]

    def json_schema(self) -> dict[str, Any] | None:
        return {"type": "object"} if self.type == "json_object" else None


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh"]
