"""The token ids that a model is calibrated on: a text's, and the model's own."""

import itertools
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import GenerationConfig

from torch_gguf.hf.calibration.importance import chunks_of
from torch_gguf.hf.calibration.statistics import Statistics
from torch_gguf.hf.calibration.storage import load_tensors, save_tensors
from torch_gguf.hf.tokenizer.prompting import encode_prompt

_CONTEXT = 512
_TOKENS_PER_WIDTH = 32  # The sums over inputs are matrices a few times as wide as the model, and need more samples.
_MOST_TOKENS = 2**16
# Error feedback moves errors to wherever the chunks show no input. The model's own are of every kind, unlike a text.
_SHARE_OF_TEXT = 2 / 3
_CACHE_BYTES = 2**28  # bounds the number of chunks that are sampled at once


def chunk_count(config: Any) -> int:
    """How many chunks the statistics are taken on. Tuning takes as many others."""
    return max(2, min(_TOKENS_PER_WIDTH * config.hidden_size, _MOST_TOKENS) // _context(config))


def kept_corpus(statistics: Statistics, model: Any, tokenizer: Any, text: str | None, turn: int) -> Tensor:
    """The `corpus` of a folder of statistics, made on first use. The folder's text need not be given again."""
    path, picked = (statistics.folder / f"{name}.safetensors" for name in (f"chunks-{turn}", "excerpts"))
    if path.exists():
        return load_tensors(path)["ids"]
    if text is not None and not picked.exists():
        turns = enumerate(excerpts(model.config.get_text_config(), tokenizer, text))
        save_tensors(picked, {f"{n}/{i:06}": torch.tensor(ids) for n, own in turns for i, ids in enumerate(own)})
    if statistics.text is not None and not picked.exists():
        if turn == 0:
            raise ValueError(f"the statistics in {statistics.folder} are unfinished; give their calibration text again")
        return corpus(model, tokenizer, [], turn)  # Not kept, or a later run with the text would tune without it.
    tensors = load_tensors(picked) if picked.exists() else {}
    own = [tensors[name].tolist() for name in sorted(tensors) if name.startswith(f"{turn}/")]
    save_tensors(path, {"ids": (ids := corpus(model, tokenizer, own, turn))})
    return ids


def excerpts(config: Any, tokenizer: Any, text: str) -> list[list[list[int]]]:
    """A text's chunks for turns 0 and 1, which have none in common. Those of a long text are spread over it."""
    chunks, wanted = chunks_of(tokenizer, text, _context(config)), round(chunk_count(config) * _SHARE_OF_TEXT)
    if len(chunks) <= 2 * wanted:
        return [chunks[:wanted], chunks[wanted:]]
    spread = [chunks[index * (len(chunks) - 1) // (2 * wanted)] for index in range(2 * wanted)]
    return [spread[::2], spread[1::2]]


def corpus(model: Any, tokenizer: Any, own: list[list[int]], turn: int) -> Tensor:
    """Returns `[chunks, context]` ids: a text's `own` chunks, filled up with the model's samples."""
    config = model.config.get_text_config()
    count, context = chunk_count(config), _context(config)
    whole = [chunk for chunk in own if len(chunk) == context]
    starts = [chunk for chunk in own if len(chunk) < context]  # the end of the text, which the model carries on
    with (
        torch.random.fork_rng(),
        tqdm(desc="Sampling", total=count - len(whole), unit=" chunks", disable=None) as progress,
    ):
        torch.manual_seed(turn)
        batches = [torch.tensor([start]) for start in starts]
        for prompts in _prompts(config, tokenizer, count - len(own)):
            batches += prompts.split(max(1, _CACHE_BYTES // _cache_bytes(config)))
        for prompts in batches:
            whole += _continued(model, prompts[:, : context - 1], context).tolist()
            progress.update(len(prompts))
        return torch.tensor(whole)[torch.randperm(count)]


def _context(config: Any) -> int:
    return min(_CONTEXT, getattr(config, "max_position_embeddings", None) or _CONTEXT)


def _cache_bytes(config: Any) -> int:
    sizes = vars(config)  # Asking the config itself raises if its layers differ.
    shared = (sizes.get("num_key_value_heads") or 1) / (sizes.get("num_attention_heads") or 1)
    return int(4 * config.num_hidden_layers * config.hidden_size * min(shared, 1) * _context(config))


def _prompts(config: Any, tokenizer: Any, count: int) -> list[Tensor]:
    """Half are the start of a user's turn, if the model chats, so that it writes both sides of a conversation.

    The rest are a random token, which leads to any kind of text.
    """
    prompts = []
    if count > 1 and (opening := _opening_of_a_turn(tokenizer)):
        prompts.append(torch.tensor(opening).expand(count // 2, -1))
    count -= sum(map(len, prompts))
    start = [] if tokenizer is None else chunks_of(tokenizer, "a", 2)[0][:1]
    start = [id for id in start if id == tokenizer.bos_token_id]
    plain = torch.tensor(start, dtype=torch.long).expand(count, -1), torch.randint(config.vocab_size, (count, 1))
    return [each for each in (*prompts, torch.cat(plain, 1)) if len(each)]


def _opening_of_a_turn(tokenizer: Any) -> list[int]:
    """The ids before a user's message. There are none without a chat template that works."""
    if tokenizer is None or not tokenizer.chat_template:
        return []
    try:
        pairs = zip(*(encode_prompt(tokenizer, message, None, raw=False).ids for message in "AB"), strict=False)
    except ValueError:
        return []
    return [id for id, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]


def _continued(model: Any, prompts: Tensor, length: int) -> Tensor:
    """Samples at temperature 1, and past the end of a text, whatever the file recommends."""
    ids = prompts.to(model.device)
    if not model(ids[:1], use_cache=False, logits_to_keep=1).logits.softmax(-1).isfinite().all():
        raise ValueError("the model's output holds NaN or infinity")
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, max_length=length, pad_token_id=0)
    return model.generate(ids, attention_mask=torch.ones_like(ids)).cpu()
