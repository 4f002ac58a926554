"""One prompt in and its answer out, piece by piece."""

import copy
import re
import sys
import time
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from tokenizers import normalizers
from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerFast
from transformers.generation import BaseStreamer


class Timing(NamedTuple):
    tokens: int
    first_token_seconds: float
    decoding_seconds: float  # from the first token to the last


def encode_prompt(tokenizer: PreTrainedTokenizerFast, prompt: str, system: str | None, raw: bool) -> list[int]:
    """Through the chat template, unless there is none or the prompt is to stay `raw`."""
    if tokenizer.chat_template and not raw:
        messages = [{"role": "system", "content": system}] if system is not None else []
        messages.append({"role": "user", "content": prompt})
        ids = _encode_chat(tokenizer, messages)
    elif system is not None:
        raise ValueError("a system message needs a chat template, and none is in use")
    else:
        ids = tokenizer.encode(prompt)
    if not ids:
        raise ValueError("the prompt is empty")
    return ids


def _encode_chat(tokenizer: PreTrainedTokenizerFast, messages: list[dict[str, str]]) -> list[int]:
    """A control token that a message spells out stays text, so that it cannot end the turn.

    A marker breaks it up while the tokenizer looks for control tokens, and the normalizer then takes the marker out.
    """
    backend, marker = tokenizer.backend_tokenizer, uuid.uuid4().hex
    controls = [re.escape(token.content) for token in backend.get_added_tokens_decoder().values() if token.special]
    starts = re.compile(f"(?={'|'.join(controls)}).", re.DOTALL)
    if controls and any(starts.search(message["content"]) for message in messages):
        messages = [message | {"content": starts.sub(rf"\g<0>{marker}", message["content"])} for message in messages]
        backend = copy.deepcopy(backend)
        steps = [normalizers.Replace(marker, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return backend.encode(text, add_special_tokens=False).ids


def stream(
    model: Any,
    tokenizer: PreTrainedTokenizerFast,
    prompt: list[int],
    write: Callable[[str], None],
    max_new_tokens: int,
    **settings: Any,
) -> Timing:
    """Passes the answer to `write` as it comes. It ends with the model's context at the latest."""
    if not model.can_generate():
        raise ValueError(f"this model is an encoder, {type(model).__name__}, which generates no text")
    context = getattr(model.config, "max_position_embeddings", sys.maxsize)  # T5, BLOOM and Mamba have no limit
    if len(prompt) >= context:
        raise ValueError(f"the prompt has {len(prompt):,} tokens, but the model's context holds only {context:,}")
    ids = torch.tensor([prompt], device=model.device)
    streamer = _Streamer(tokenizer, write)
    limit = min(max_new_tokens, context - len(prompt))
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=limit, streamer=streamer, **settings)
    start, *arrivals = streamer.times
    return Timing(len(arrivals), arrivals[0] - start, arrivals[-1] - arrivals[0])


class _Streamer(BaseStreamer):
    """Unlike transformers' TextStreamer, it decodes each token once, and keeps the space that starts an answer."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, write: Callable[[str], None]) -> None:
        self.backend = tokenizer.backend_tokenizer
        self.decoder = DecodeStream(skip_special_tokens=True)
        self.write = write
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        text = "".join(self.decoder.step(self.backend, id) or "" for id in value.flatten().tolist())
        if self.times:  # the first call brings the prompt
            self.write(text)
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """Nothing is held back but the bytes of an unfinished character."""
