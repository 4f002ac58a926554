"""Server-sent events."""

import json
import secrets
from collections.abc import AsyncIterator
from typing import Any

from fastapi.responses import StreamingResponse

from torch_gguf.server.errors import Refusal


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def event_stream(events: AsyncIterator[dict[str, Any]], ends_with_done: bool = True) -> StreamingResponse:
    """Sends events as server-sent events, each named by its `type`, and perhaps a last `[DONE]`."""

    def framed(event: dict[str, Any]) -> str:
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {json.dumps(event)}\n\n"

    async def lines() -> AsyncIterator[str]:
        try:
            async for event in events:
                yield framed(event)
        except Refusal as refusal:  # The status has been sent.
            yield framed(refusal.body() if ends_with_done else refusal.body() | {"type": "error"})
        if ends_with_done:
            yield "data: [DONE]\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
