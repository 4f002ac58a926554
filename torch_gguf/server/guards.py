"""What a request must pass before any route sees it."""

import hmac
import ipaddress
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from torch_gguf.server.errors import Refusal

MOST_BODY_BYTES = 16 << 20


class Guard:
    """Keeps out web pages, clients without the key, and large bodies.

    Args:
        is_local: whether the server listens on the loopback address. A page can reach that under its own name.
    """

    def __init__(self, app: ASGIApp, is_local: bool, key: str | None) -> None:
        self._app, self._is_local, self._key = app, is_local, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def counting() -> Any:
            nonlocal received
            message = await receive()
            _check_size(received := received + len(message.get("body", b"")))
            return message

        try:
            self._check(Headers(scope=scope), scope["path"])
        except Refusal as refusal:
            return await refusal.response()(scope, receive, send)
        return await self._app(scope, counting, send)

    def _check(self, headers: Mapping[str, str], path: str) -> None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if self._is_local and not _is_loopback(f"//{host}"):
            raise Refusal("this server answers only to localhost; see --host", "Host", 403)
        if origin is not None and not (_is_loopback(origin) if self._is_local else origin.partition("://")[2] == host):
            raise Refusal("a page from elsewhere may not use this server", "Origin", 403)
        scheme, _, given = headers.get("authorization", "").partition(" ")
        has_key = scheme.lower() == "bearer" and hmac.compare_digest(
            given.encode("latin-1"), (self._key or "").encode()
        )
        if self._key and path != "/health" and not has_key:
            raise Refusal("must be `Bearer` and the server's --api-key", "Authorization", 401)
        _check_size(int(headers.get("content-length", 0)))


def _check_size(size: int) -> None:
    if size > MOST_BODY_BYTES:
        raise Refusal(f"a body may have at most {MOST_BODY_BYTES >> 20} MiB", status=413)


def _is_loopback(url: str) -> bool:
    try:
        name = urlsplit(url).hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
