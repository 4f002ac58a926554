"""Errors in the shape that OpenAI's clients read."""

import re
from typing import Any

from fastapi.responses import JSONResponse
from pydantic import ValidationError


class Refusal(Exception):
    """A request that is not answered. `field` is the one at fault."""

    def __init__(self, message: str, field: str | None = None, status: int = 400) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.field, self.status = field, status

    @classmethod
    def of(cls, error: BaseException) -> "Refusal":
        """A `ValueError` is the client's fault, and any other error the server's."""
        if isinstance(error, Refusal):
            return error
        if isinstance(error, ValidationError):
            fault = max(error.errors(), key=lambda each: len(each["loc"]))  # of a union, the member that came furthest
            first, *rest = map(str, fault["loc"] or [""])
            field = ".".join([first, *(part for part in rest if not re.search(r"^[A-Z]|\[", part))])  # without types
            message = "is not supported" if fault["type"] == "extra_forbidden" else fault["msg"]
            return cls(message.removeprefix("Value error, "), field[:200] or None)
        message = str(error).removesuffix("; try --raw") or type(error).__name__
        return cls(message, status=400 if isinstance(error, ValueError) else 500)

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        code = "context_length_exceeded" if "model's context" in str(self) else None
        return {"error": {"message": str(self), "type": kind, "param": self.field, "code": code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, {"Retry-After": "1"} if self.status == 503 else None)
