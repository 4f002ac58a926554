"""`chat`, `serve`, and the flags that shape an answer."""

import io
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from helpers.families import family_model
from helpers.models import byte_level_tokenizer, exact, tiny_file

import torch_gguf as tg
from torch_gguf.errors import printable
from torch_gguf.hf.decoding.conversation import Conversation

TURNS = ["Hello", "And then?", "Thanks"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_file(tmp_path_factory.mktemp("model"), tokenizer=byte_level_tokenizer())


def answer(model, tokenizer, messages, **settings):
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=6, **settings)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(ids, skip_special_tokens=True)


def user(text):
    return {"role": "user", "content": text}


def whole(text):
    """Without the bytes of a last character that was cut short."""
    return text.rstrip("\N{REPLACEMENT CHARACTER}")


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
def test_a_conversation_on_one_cache_gives_what_fresh_prompts_give(tmp_path, family, compiled):
    tokenizer = byte_level_tokenizer()
    file = tg.save_model(family_model(family), tmp_path / "m.gguf", tokenizer, "Q8_0", torch_only=True)
    conversation, messages = (
        Conversation(tg.compile(exact(file)) if compiled else exact(file), tokenizer, None, None),
        [],
    )
    for turn in TURNS:
        conversation.answer(turn, (pieces := []).append, max_new_tokens=6)
        assert "".join(pieces) == whole(answer(exact(file), tokenizer, [*messages, user(turn)]))
        messages += [user(turn), {"role": "assistant", "content": "".join(pieces)}]


def test_earlier_turns_are_not_read_again(path):
    model, read = exact(path), []
    model.register_forward_pre_hook(lambda _, __, inputs: read.append(inputs["input_ids"].shape[1]), with_kwargs=True)
    conversation = Conversation(model, tg.load_tokenizer(path), None, "A long system message. " * 9)
    for turn in TURNS[:2]:
        conversation.answer(turn, len, max_new_tokens=1)
    assert read[1] < read[0] / 2


def test_chat_answers_each_line(path, command, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfHello\r\n\r\nThanks")))
    out, first = command("chat", path, "-n", 6).out, command("generate", path, "Hello", "-n", 6).out
    assert out.startswith(first) and out.endswith("\n") and len(out) > len(first)


@pytest.mark.parametrize(
    "flags, settings",
    [
        (["--temperature", 5, "--top-k", 1], {}),
        (["--temperature", 5, "--min-p", 1], {}),
        (["--repetition-penalty", 0.05], {"repetition_penalty": 0.05}),
    ],
)
def test_sampling_flags(path, command, flags, settings):
    expected = answer(exact(path), tg.load_tokenizer(path), [user("Hello")], **settings)
    out = command("generate", path, "Hello", "-n", 6, "--precision", "exact", *flags).out
    assert out == printable(whole(expected), keep="\n\t") + "\n"


@pytest.mark.parametrize("save", [tg.save_adapter, peft.PeftModel.save_pretrained])
def test_lora(path, tmp_path, command, save):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False, lora_alpha=64)
    save(tuned := peft.get_peft_model(exact(path), config), tmp_path / "adapter")
    expected, plain = (answer(model, tg.load_tokenizer(path), [user("Hello")]) for model in (tuned, exact(path)))
    out = command("generate", path, "Hello", "-n", 6, "--precision", "exact", "--lora", tmp_path / "adapter").out
    assert out == printable(whole(expected), keep="\n\t") + "\n" and expected != plain


@pytest.mark.slow
def test_serve(path, tmp_path):
    import openai

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch_gguf", "serve", path, "--port", str(port), "--precision", "exact"]
    with (log := tmp_path / "log").open("w") as file:
        server = subprocess.Popen(command, stdout=file, stderr=file)
    try:
        while "Uvicorn running on http://127.0.0.1" not in log.read_text():
            assert server.poll() is None, log.read_text()[-3000:]
            time.sleep(0.2)
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        (name,) = [model.id for model in client.models.list()]

        def ask(text, model=name, **options):
            return client.chat.completions.create(
                model=model, messages=[user(text)], max_tokens=6, temperature=0, **options
            )

        expected = [whole(answer(exact(path), tg.load_tokenizer(path), [user(text)])) for text in TURNS]
        with ThreadPoolExecutor(3) as pool:
            assert [whole(each.choices[0].message.content) for each in pool.map(ask, TURNS)] == expected
        chunks = [chunk.choices[0].delta.content or "" for chunk in ask(TURNS[0], stream=True) if chunk.choices]
        assert whole("".join(chunks)) == expected[0] and len(chunks) > 2
        with pytest.raises(openai.BadRequestError):
            ask("Hello", model=str(tmp_path))
    finally:
        server.terminate()
        server.wait()
    assert "not compiled" not in log.read_text()
