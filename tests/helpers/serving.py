"""A server of the test's own, on a thread and on the loopback address, with OpenAI's client."""

import argparse
import contextlib
import http.client
import json
import threading

import openai

from helpers.families import require_transformers
from torch_gguf.cli import serve

HELLO = [{"role": "user", "content": "Hello"}]


class Server:
    def __init__(self, service, port, key):
        self.service, self.port = service, port
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key or "none", max_retries=0)

    def ask(self, messages=HELLO, **fields):
        fields = {"model": "tiny", "max_tokens": 6, "temperature": 0} | fields
        return self.client.chat.completions.create(messages=messages, **fields)

    def text(self, *messages, **fields):
        return self.ask(*messages, **fields).choices[0].message.content

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def post(self, body, route="/v1/chat/completions", **headers):
        """The status and the text of the response."""
        with contextlib.closing(self.connect()) as connection:
            connection.request("POST", route, json.dumps(body) if isinstance(body, dict) else body, headers)
            return (response := connection.getresponse()).status, response.read().decode()


@contextlib.contextmanager
def serving(path, *flags):
    require_transformers("5.27")
    from torch_gguf.server.app import listen, make_server

    serve.add_arguments(parser := argparse.ArgumentParser())
    options = parser.parse_args([str(path), "--alias", "tiny", *map(str, flags)])
    with contextlib.closing(serve.make_service(options)) as service, listen("127.0.0.1", 0) as listener:
        listener.listen()
        server, own = (
            make_server(service, listener, options.api_key),
            Server(service, listener.getsockname()[1], options.api_key),
        )
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            with own.client:
                yield own
        finally:
            server.should_exit = True
            thread.join()
