"""`chat`, and the flags that shape an answer."""

import argparse
import contextlib
import io

import peft
import pytest
import torch
from helpers.engines import engine_for
from helpers.families import family_model
from helpers.models import byte_level_tokenizer, exact, tiny_file

import torch_gguf as tg
from torch_gguf.chat.choosing import Sampling
from torch_gguf.chat.conversation import Conversation
from torch_gguf.chat.prefix_cache import PrefixCache
from torch_gguf.cli.arguments import add_model_arguments
from torch_gguf.errors import printable
from torch_gguf.hf.tokenizer.prompting import Prompter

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


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
def test_a_conversation_reads_each_turn_once_and_gives_what_fresh_prompts_give(tmp_path, family):
    tokenizer, messages, read = byte_level_tokenizer(), [], 0
    file = tg.save_model(family_model(family), tmp_path / "m.gguf", tokenizer, "Q8_0", torch_only=True)
    engine, fresh = engine_for(exact(file), prefixes=PrefixCache(1 << 30, 1)), exact(file)
    with contextlib.closing(Prompter(tokenizer)) as prompter:
        conversation = Conversation(engine, prompter, None, None)
        for turn in TURNS:
            job = conversation.answer(turn, (pieces := []).append, Sampling(), 6)
            assert "".join(pieces) == whole(answer(fresh, tokenizer, [*messages, user(turn)])) and job.cached >= read
            messages += [user(turn), {"role": "assistant", "content": "".join(pieces)}]
            read = len(tokenizer.apply_chat_template(messages[:-1])["input_ids"])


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


def test_a_mac_runs_on_its_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    add_model_arguments(parser := argparse.ArgumentParser())
    assert parser.parse_args(["model.gguf"]).device == "mps"
