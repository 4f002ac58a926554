"""Has a model write calibration text of every kind, for want of a real text or besides one."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from torch_gguf.hf.calibration import openings
from torch_gguf.hf.tokenizer.prompting import Prompter

_CACHE_BYTES = 2**28  # bounds the number of texts that are sampled at once
_STATE_SIZES = "state_size", "d_state", "linear_key_head_dim", "linear_head_dim"  # in a recurrent model's config
_RANDOM = (None,)  # a random token, which leads to whatever the model knows best
# Each text is of the next of these kinds.
_TURNS: tuple[tuple[str | None, ...], ...] = (
    *(openings.PROSE, openings.CODE, openings.LANGUAGES, openings.QUESTIONS, openings.MATHEMATICS, _RANDOM),
    *(openings.PROSE, openings.CODE, openings.LANGUAGES, openings.QUESTIONS, openings.PROSE, openings.TOOL_CALLS),
)


def prompts(tokenizer: Any, vocabulary: int, count: int, skipped: int = 0) -> list[list[int]]:
    """The ids of `count` openings, of all kinds in turn. Without a tokenizer, each is a random token."""
    tokens = torch.randint(vocabulary, (count, 1)).tolist()
    if tokenizer is None:
        return tokens
    start = [id for id in tokenizer.encode("a")[:1] if id == tokenizer.bos_token_id]
    found = []
    with contextlib.closing(Prompter(tokenizer)) as prompter:
        for token, (kind, text) in zip(tokens, itertools.islice(_openings(), skipped, None), strict=False):
            if kind is openings.QUESTIONS:
                if ids := _in_template(prompter, text):
                    found.append(ids)
                    continue
                text = f"User: {text}\nAssistant:" if text else "User:"
            found.append(start + (token if text is None else tokenizer.encode(text, add_special_tokens=False)))
    return found


def _openings() -> Iterator[tuple[Any, Any]]:
    texts = {kind: itertools.cycle(kind) for kind in _TURNS}
    return ((kind, next(texts[kind])) for kind in itertools.cycle(_TURNS))


def _in_template(prompter: Prompter, question: str) -> list[int]:
    """The ids before the answer, or before the question if that is empty. Empty without a chat template that works."""
    if not prompter.tokenizer.chat_template:
        return []
    try:
        if question:
            return prompter.message(question, None, raw=False).ids
        pairs = zip(*(prompter.message(each, None, raw=False).ids for each in "AB"), strict=False)
    except ValueError:
        return []
    return [id for id, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]


def continued(model: Any, starts: list[list[int]], length: int) -> list[list[int]]:
    """Continues each start to `length` ids: at temperature 1, and past the end of a text, whatever the file says."""
    if not starts:
        return []
    room = length * 3 // 4  # A long system prompt loses its middle.
    starts = [start if len(start) <= room else start[:1] + start[len(start) - room + 1 :] for start in starts]
    first = torch.tensor(starts[:1], device=model.device)
    if not model(first, use_cache=False, logits_to_keep=1).logits.softmax(-1).isfinite().all():
        raise ValueError("the model's output holds NaN or infinity")
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, max_length=length, pad_token_id=0)
    batches = -(-len(starts) * length * _cache_bytes_per_token(model.config.get_text_config()) // _CACHE_BYTES)
    size, texts = -(-len(starts) // max(1, batches)), []
    for index in tqdm(range(0, len(starts), size), desc="Sampling", unit=" batches", disable=None):
        own = starts[index : index + size]
        shared = min(map(len, own))
        ids = torch.tensor([start[:shared] for start in own], device=model.device)
        forcing = LogitsProcessorList([_Forcing(own)])
        texts += model.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=forcing).tolist()
    return texts


class _Forcing(LogitsProcessor):
    """Makes each row follow its start to the end, so that starts of any lengths share a batch without padding."""

    def __init__(self, starts: list[list[int]]) -> None:
        self._starts = starts

    def __call__(self, ids: Tensor, scores: Any) -> Any:
        for row, start in enumerate(self._starts):
            if ids.shape[1] < len(start):
                scores[row].fill_(-torch.inf)[start[ids.shape[1]]] = 0
        return scores


def _cache_bytes_per_token(config: Any) -> int:
    sizes = vars(config)  # Asking the config itself raises if its layers differ.
    heads, width = sizes.get("num_attention_heads") or 1, config.hidden_size
    if any(name.endswith(_STATE_SIZES) for name in sizes):
        keys = 2 * width  # A recurrent layer's state is about twice the keys and values of a short sample.
    else:
        keys = (sizes.get("num_key_value_heads") or heads) * (sizes.get("head_dim") or width // heads)
    return 4 * config.num_hidden_layers * keys
