"""The routes, and the HTTP server that runs them."""

import ipaddress
import socket
import sys
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import fastapi
import uvicorn
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from torch_gguf.errors import printable
from torch_gguf.server.chat_completions import complete_chat
from torch_gguf.server.completions import complete, embed_texts
from torch_gguf.server.errors import Refusal
from torch_gguf.server.fields import Addressed
from torch_gguf.server.guards import Guard
from torch_gguf.server.responses import respond
from torch_gguf.server.service import Service
from torch_gguf.server.streams import event_stream

Handler = Callable[[Service, fastapi.Request], Awaitable[Any]]


async def _models(service: Service, http: fastapi.Request) -> Any:
    model = {"id": service.names[0], "object": "model", "created": service.started, "owned_by": "torch-gguf"}
    if (name := http.path_params.get("name")) not in (None, *service.names):
        raise Refusal(f"this server has only {service.names[0]!r}", "model", 404)
    return model if name else {"object": "list", "data": [model]}


async def _health(service: Service, http: fastapi.Request) -> Any:
    return {"status": "ok"}


async def _reset(service: Service, http: fastapi.Request) -> Any:
    await service.with_model(service.clear_prefixes)
    return {"status": "ok"}


async def _load_model(service: Service, http: fastapi.Request) -> Any:
    """Says that the model is ready. `transformers chat` asks before its first message."""

    async def events() -> AsyncIterator[dict[str, Any]]:
        yield {"status": "ready", "model": service.names[0], "cached": True}

    with service.admitting(Addressed.model_validate_json(await http.body()), 0):
        return event_stream(events(), ends_with_done=False)


_ROUTES: dict[str, tuple[str, Handler]] = {
    "/v1/chat/completions": ("POST", complete_chat),
    "/v1/completions": ("POST", complete),
    "/v1/responses": ("POST", respond),
    "/v1/embeddings": ("POST", embed_texts),
    "/v1/models": ("GET", _models),
    "/v1/models/{name:path}": ("GET", _models),
    "/health": ("GET", _health),
    "/reset": ("POST", _reset),
    "/load_model": ("POST", _load_model),
}


def make_app(service: Service) -> fastapi.FastAPI:
    def route(handler: Handler) -> Any:
        async def answer(http: fastapi.Request) -> fastapi.Response:
            try:
                result = await handler(service, http)
                return result if isinstance(result, fastapi.Response) else JSONResponse(result)
            except ClientDisconnect:
                return Refusal("the body was cut short").response()
            except Exception as error:
                if (refusal := Refusal.of(error)).status == 500:
                    print(printable(traceback.format_exc(), keep="\n"), file=sys.stderr)
                return refusal.response()

        return answer

    async def refuse(http: fastapi.Request, error: Any) -> fastapi.Response:
        return Refusal(error.detail, status=error.status_code).response()

    app = fastapi.FastAPI(openapi_url=None, exception_handlers={HTTPException: refuse})
    for path, (method, handler) in _ROUTES.items():
        app.add_route(path, route(handler), [method])
    return app


def listen(host: str, port: int) -> socket.socket:
    """Takes the port before the model loads, so that one in use is told at once. It accepts nobody yet."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform != "win32")
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}; see --host and --port") from None
    return listener


def make_server(service: Service, listener: socket.socket, key: str | None) -> uvicorn.Server:
    app = Guard(make_app(service), ipaddress.ip_address(listener.getsockname()[0]).is_loopback, key)
    options: dict[str, Any] = {"lifespan": "off", "ws": "none", "timeout_graceful_shutdown": 0.2}
    return uvicorn.Server(uvicorn.Config(app, log_level="critical", **options))


def serve(service: Service, listener: socket.socket, key: str | None) -> None:
    """Runs until a signal, which it then raises again."""
    host, port = listener.getsockname()[:2]
    listener.listen()
    address = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
    print(f"serving {printable(service.names[0])} at {address}", file=sys.stderr, flush=True)
    make_server(service, listener, key).run([listener])
