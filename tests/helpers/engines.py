"""The engine of `generate`, `chat` and `serve`, on token ids."""

import functools

import torch

from helpers.models import byte_level_tokenizer
from torch_gguf.chat.choosing import Sampling
from torch_gguf.chat.engine import Engine
from torch_gguf.chat.job import Request
from torch_gguf.hf.decoding.batch import Runner
from torch_gguf.hf.tokenizer.prompting import Prompt

tokenizer = functools.cache(byte_level_tokenizer)


def engine_for(model, replays=True, returns_hidden=False, **options):
    return Engine(Runner(model, replays, returns_hidden), tokenizer(), **options)


def request(ids, tokens=8, turn_ends=(), **sampling):
    return Request(Prompt(list(ids), turn_ends=turn_ends), Sampling(**sampling), tokens)


def answer(engine, ids, tokens=8, **options):
    return engine.answer(request(ids, tokens, **options), len)


def some_ids(length, seed=0):
    return torch.randint(3, 90, (length,), generator=torch.Generator().manual_seed(length + seed)).tolist()


def stock_ids(model, ids, tokens=8):
    """By transformers' own loop."""
    ids = torch.tensor([ids], device=model.device)
    return type(model).generate(model, ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens)[0].tolist()
