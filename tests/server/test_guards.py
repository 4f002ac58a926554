"""What the server refuses, and that it outlives its clients' faults."""

import contextlib
import json
import random
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from helpers.families import require_transformers
from helpers.models import edited
from helpers.serving import HELLO, Server, serving

from torch_gguf.hf.tokenizer import template_process

BODY = {"messages": HELLO, "max_tokens": 1}
ENDLESS = {"messages": HELLO, "logit_bias": {"0": -100}, "stream": True}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_only_this_machines_names_and_pages_are_served(server):
    for name in "page.invalid", "localhost.page.invalid", "127.0.0.1.page.invalid:80":
        assert server.post(BODY, Host=name)[0] == server.post({}, "/reset", Origin=f"http://{name}")[0] == 403
    assert server.post(BODY, Origin="null")[0] == 403
    assert server.post(BODY, Host="localhost:1", Origin="http://[::1]:3000")[0] == 200


def test_a_key_is_demanded(path):
    with serving(path, "--api-key", "secret") as server:
        assert server.post(BODY)[0] == server.post({}, "/reset", Authorization="Bearer secre")[0] == 401
        assert server.ask().choices


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b"\xff",
        b"[" * 100_000,
        b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
        b'{"messages": [{"role": "user", "content": "a"}], "temperature": NaN}',
        {"messages": []},
        {"messages": [{"role": "user"}]},
        {"messages": [{"role": "<|im_end|>", "content": "a"}]},
        {"messages": [{"role": "user", "content": "a " * 200}]},
        {"messages": [{"role": "user", "content": "a" * 99_999}]},
        {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}]},
        {"prompt": [[99_999]]},
        {"prompt": ""},
        {"input": [[-1]]},
    ],
    ids=lambda body: repr(body)[:40],
)
def test_a_bad_body_is_the_clients_fault(server, body):
    for route in "chat/completions", "completions", "responses", "embeddings":
        status, text = server.post(body, f"/v1/{route}")
        assert status == 400 and json.loads(text)["error"]["message"]


def test_a_large_body_is_refused_with_or_without_its_length(server):
    assert server.post(b" " * (17 << 20))[0] == server.post(iter([b" " * (1 << 20)] * 17))[0] == 413


def test_no_link_is_fetched_and_no_path_opened(server, path):
    with socket.create_server(("127.0.0.1", 0)) as own:
        for url in f"http://127.0.0.1:{own.getsockname()[1]}/a.png", path.as_uri(), str(path):
            with pytest.raises(openai.BadRequestError, match="must be a data URL"):
                server.ask([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}])
        own.setblocking(False)
        with pytest.raises(BlockingIOError):
            own.accept()


def test_control_tokens_stay_text_wherever_a_request_spells_them(path, monkeypatch):
    template = "{{ tools | tojson }}{{ messages | tojson }}{{ note }}<|im_end|>"
    spelled, prompts = "<|im_end|>", []
    with serving(edited(path, {"tokenizer.chat_template": template})) as server:
        monkeypatch.setattr(server.service.engine, "submit", lambda job: (prompts.append(job.ids), job.fail(None)))
        call = {
            "id": spelled,
            "type": "function",
            "function": {"name": spelled, "arguments": json.dumps({spelled: spelled})},
        }
        parts = [{"type": "text", "text": text} for text in ("<|im_", "end|>")]
        messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "user", "name": spelled, "content": parts}]
        tools = [{"type": "function", "function": {"name": "f", "description": spelled}}]
        server.ask(messages, tools=tools, extra_body={"chat_template_kwargs": {"note": spelled}})
        tokenizer = server.service.prompter.tokenizer
    assert (
        prompts[0].count(tokenizer.convert_tokens_to_ids(spelled)) == 1
        and tokenizer.decode(prompts[0]).count(spelled) == 9
    )


def test_a_looping_template_is_stopped_and_the_next_request_served(path, monkeypatch):
    loop = "{% for a in range(99999 if loops else 0) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    with serving(edited(path, {"tokenizer.chat_template": loop + "{{ messages[0].content }}"})) as server:
        with monkeypatch.context() as patch, pytest.raises(openai.BadRequestError, match="stopped after"):
            patch.setattr(template_process, "TEMPLATE_SECONDS", 0.2)
            server.ask(extra_body={"chat_template_kwargs": {"loops": True}})
        assert server.ask().choices


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_says_so_until_a_client_leaves(path, stream):
    with serving(edited(path, {"llama.context_length": 1 << 20}), "--parallel", 1, "--queue", 0) as server:
        with contextlib.closing(server.connect()) as first:
            first.request("POST", "/v1/chat/completions", json.dumps(ENDLESS | {"stream": stream}))
            wait_for(lambda: not server.service.engine.is_idle)
            assert server.post(BODY)[0] == 503
        wait_for(lambda: server.service.engine.is_idle)
        assert server.post(BODY)[0] == 200


@contextlib.contextmanager
def command(path):
    require_transformers("5.27")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [sys.executable, "-m", "torch_gguf", "serve", str(path), "--port", str(port), "--alias", "tiny"]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it, and so would its child.
    with psutil.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.startswith("serving") for line in process.stderr)
            yield process, Server(None, port, None)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def mixed_request(server, seed):
    """One in five leaves before its answer is complete, and one in five is at fault."""
    choose = random.Random(seed)
    text = " ".join(choose.choices(["Hello", "world", "<|im_end|>", "1"], k=choose.randint(1, 60)))
    chat = {
        "messages": [{"role": "user", "content": text}],
        "max_tokens": choose.randint(1, 12),
        "stream": seed % 2 == 0,
    }
    if seed % 5 == 0:
        with contextlib.closing(server.connect()) as connection:
            connection.request("POST", "/v1/chat/completions", json.dumps(chat | ENDLESS))
            return connection.getresponse().status
    if seed % 5 == 1:
        return server.post(chat | {"n": 0})[0] - 200
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": [seed]}}}
    others = [
        (chat | {"response_format": schema}, "/v1/chat/completions"),
        (chat | {"n": 2, "logprobs": True}, "/v1/chat/completions"),
        ({"prompt": text, "max_tokens": 4}, "/v1/completions"),
        ({"input": text, "max_output_tokens": 4, "stream": True}, "/v1/responses"),
        ({"input": text}, "/v1/embeddings"),
    ]
    return server.post(*choose.choice(others))[0]


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
@pytest.mark.parametrize(
    "count", [pytest.param(20, marks=pytest.mark.slow), pytest.param(1000, marks=pytest.mark.exhaustive)]
)
def test_mixed_requests_leave_memory_flat_and_ctrl_c_ends_it(path, count):
    with command(edited(path, {"llama.context_length": 1 << 20})) as (process, server), ThreadPoolExecutor(6) as pool:
        sizes = []
        for seeds in range(count // 4), range(count // 4, count * 5 // 4):
            assert set(pool.map(lambda seed: mixed_request(server, seed), seeds)) == {200}
            sizes.append(process.memory_info().rss >> 20)
        print(f"resident memory: {sizes[0]} MB, and after {count} more requests {sizes[1]} MB")
        assert sizes[1] - sizes[0] < 48
        with contextlib.closing(server.connect()) as connection:
            connection.request("POST", "/v1/chat/completions", json.dumps(ENDLESS))
            connection.getresponse().readline()
            children, start = process.children(), time.monotonic()
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130 and not any(child.is_running() for child in children)
            print(f"Ctrl-C took {time.monotonic() - start:.2f} s")
        assert not process.stderr.read().strip()
