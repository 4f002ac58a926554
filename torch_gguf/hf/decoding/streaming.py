"""One prompt in and its answer out, piece by piece."""

import inspect
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerFast
from transformers.generation import BaseStreamer

from torch_gguf.hf.fused.kv_cache import CACHE_NAMES
from torch_gguf.hf.tokenizer.prompting import Prompt


class Answer(NamedTuple):
    ids: list[int]
    text: str
    cache: dict[str, Any]  # under the name of the argument that takes it
    first_token_seconds: float
    decoding_seconds: float  # from the first token to the last


def stream(
    model: Any,
    tokenizer: PreTrainedTokenizerFast,
    prompt: Prompt,
    write: Callable[[str], None],
    max_new_tokens: int,
    **settings: Any,
) -> Answer:
    """Passes the answer to `write` as it comes. It ends with the model's context at the latest."""
    if not model.can_generate():
        raise ValueError(f"this model is an encoder, {type(model).__name__}, which generates no text")
    context = getattr(
        model.config.get_text_config(), "max_position_embeddings", sys.maxsize
    )  # T5, BLOOM and Mamba have no limit
    if len(prompt.ids) >= context:
        raise ValueError(f"the prompt has {len(prompt.ids):,} tokens, but the model's context holds only {context:,}")
    ids = torch.tensor([prompt.ids], device=model.device)
    streamer = _Streamer(tokenizer, write)
    limit = min(max_new_tokens, context - len(prompt.ids))
    settings |= {"max_new_tokens": limit, "streamer": streamer, "return_dict_in_generate": True}
    for name, tensor in prompt.media.items():
        settings[name] = tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
    before_images = time.perf_counter()
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
    start, *arrivals = streamer.times
    start = before_images if prompt.media else start
    name = next(filter(CACHE_NAMES.__contains__, inspect.signature(model.forward).parameters), "past_key_values")
    held = next((value for key, value in output.items() if key in CACHE_NAMES), None)
    cache = {} if held is None else {name: held}
    new = output.sequences[0, -len(arrivals) :].tolist()
    return Answer(new, "".join(streamer.pieces), cache, arrivals[0] - start, arrivals[-1] - arrivals[0])


class _Streamer(BaseStreamer):
    """Unlike transformers' TextStreamer, it decodes each token once, and keeps the space that starts an answer."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, write: Callable[[str], None]) -> None:
        self.backend = tokenizer.backend_tokenizer
        self.decoder = DecodeStream(skip_special_tokens=True)
        self.write = write
        self.times: list[float] = []
        self.pieces: list[str] = []
        self.held: list[int] = []

    def put(self, value: torch.Tensor) -> None:
        ids = value.flatten().tolist()
        text = "".join(self.decoder.step(self.backend, id) or "" for id in ids)
        if self.times:  # the first call brings the prompt
            self.held = [] if text else self.held + ids
            self._emit(text)
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """Writes what was held back, except the bytes of an unfinished character."""
        self._emit(self.backend.decode(self.held).rstrip("\N{REPLACEMENT CHARACTER}"))

    def _emit(self, text: str) -> None:
        self.write(text)
        self.pieces.append(text)
