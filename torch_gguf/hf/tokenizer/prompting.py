"""A user's message as token ids. A chat template is a program from the file, so it runs within limits."""

import contextlib
import copy
import functools
import multiprocessing
import re
import sys
import time
import uuid
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import psutil
from tokenizers import normalizers
from transformers import PreTrainedTokenizerFast

from torch_gguf.hf.tokenizer.images import Images
from torch_gguf.hf.tokenizer.message_forms import render_whole

TEMPLATE_SECONDS, TEMPLATE_BYTES = 5, 1 << 30
CHARACTERS_PER_TOKEN = 16  # four times that of English
_LONGEST_CONTEXT = 1 << 20  # that is believed


class Prompt(NamedTuple):
    ids: list[int]
    media: Mapping[str, Any] = {}  # the model's other arguments, for the images among the ids


def encode_prompt(
    tokenizer: PreTrainedTokenizerFast, prompt: str, system: str | None, raw: bool, images: Images | None = None
) -> Prompt:
    """Through the chat template, unless there is none or the prompt is to stay `raw`."""
    if tokenizer.chat_template and not raw:
        messages = [{"role": "system", "content": system}] if system is not None else []
        messages.append({"role": "user", "content": prompt})
        encoded = encode_chat(tokenizer, messages, images)
    elif system is not None:
        raise ValueError("a system message needs a chat template, and none is in use")
    elif images:
        encoded = _as_prompt(images.inputs(_within_context(prompt, tokenizer), tokenizer, is_raw=True))
    else:
        encoded = Prompt(tokenizer.encode(_within_context(prompt, tokenizer), verbose=False))
    if not encoded.ids:
        raise ValueError("the prompt is empty")
    return encoded


def encode_chat(
    tokenizer: PreTrainedTokenizerFast, messages: list[dict[str, str]], images: Images | None = None
) -> Prompt:
    """The prompt for the next answer. A control token that a message spells out stays text, and cannot end the turn.

    A marker breaks it up while the tokenizer looks for control tokens, and the normalizer then takes the marker out.
    """
    backend, marker = tokenizer.backend_tokenizer, uuid.uuid4().hex
    controls = [re.escape(token.content) for token in backend.get_added_tokens_decoder().values() if token.special]
    starts = re.compile(f"(?={'|'.join(controls)}).", re.DOTALL)
    if controls and any(starts.search(message["content"]) for message in messages):
        messages = [message | {"content": starts.sub(rf"\g<0>{marker}", message["content"])} for message in messages]
        backend = (tokenizer := copy.deepcopy(tokenizer)).backend_tokenizer
        steps = [normalizers.Replace(marker, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    if images:
        return _as_prompt(images.inputs(_render_apart(tokenizer, images.placed_in(messages)), tokenizer))
    return Prompt(backend.encode(_render_apart(tokenizer, messages), add_special_tokens=False).ids)


def _as_prompt(inputs: dict[str, Any]) -> Prompt:
    inputs.pop("attention_mask", None)
    return Prompt(inputs.pop("input_ids")[0].tolist(), inputs)


def _within_context(text: str, tokenizer: PreTrainedTokenizerFast) -> str:
    context = min(tokenizer.model_max_length, _LONGEST_CONTEXT)
    if len(text) > CHARACTERS_PER_TOKEN * context:
        raise ValueError(
            f"the prompt has {len(text):,} characters, far more than the model's context of {context:,} tokens holds"
        )
    return text


def _render_apart(tokenizer: PreTrainedTokenizerFast, messages: list[dict[str, Any]]) -> str:
    """Applies the template in a process of its own, which can be stopped. A fork spares it the imports."""
    processes: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    results, sender = processes.Pipe(duplex=False)
    child = processes.Process(target=_render, args=(sender, tokenizer, messages), daemon=True)
    child.start()
    sender.close()
    try:
        memory_at_start, deadline = results.recv(), time.monotonic() + TEMPLATE_SECONDS
        while not results.poll(0.01):
            if time.monotonic() > deadline:
                raise ValueError(f"the file's chat template was stopped after {TEMPLATE_SECONDS} s; try --raw")
            with contextlib.suppress(psutil.NoSuchProcess):
                if psutil.Process(child.pid).memory_info().rss > memory_at_start + TEMPLATE_BYTES:
                    raise ValueError(f"the file's chat template was stopped at {TEMPLATE_BYTES >> 30} GB; try --raw")
        text, problem = results.recv()
    except EOFError:
        raise ValueError("the file's chat template crashed; try --raw") from None
    finally:
        child.kill()
        child.join()
        results.close()
    if problem:
        raise ValueError(f"the file's chat template failed: {problem}")
    return text


def _render(results: Connection, tokenizer: PreTrainedTokenizerFast, messages: list[dict[str, Any]]) -> None:
    results.send(psutil.Process().memory_info().rss)
    try:
        apply: Any = functools.partial(tokenizer.apply_chat_template, add_generation_prompt=True, tokenize=False)
        results.send((render_whole(lambda each: _within_context(apply(each), tokenizer), messages), None))
    except Exception as error:
        results.send((None, str(error)[:500] or type(error).__name__))
