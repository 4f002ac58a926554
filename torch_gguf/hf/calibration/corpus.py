"""The token ids that a model is calibrated on: a text's, and the model's own."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from torch_gguf.hf.calibration.importance import chunks_of
from torch_gguf.hf.calibration.sampling import continued, prompts
from torch_gguf.hf.calibration.statistics import Statistics
from torch_gguf.hf.calibration.storage import load_tensors, save_tensors

CONTEXT = 512
# The statistics are taken on turn 0, and the highest effort adds turn 1. Turn 0 has few tokens, so its samples must be
# short to be of every kind. Long ones are more like real text.
_SAMPLE_TOKENS = 128, 256
# The sums over inputs are matrices a few times as wide as the model, and need more tokens than that. Turn 1's
# corrections gain from far more.
_TOKENS_PER_WIDTH = 20, 150
_MOST_TOKENS = 2**15
# In turn 1, a model narrower than this may take more, up to so many times. Its hidden states fill no more memory.
_WIDE, _MOST_TIMES = 4096, 3
# The rounding moves errors to wherever the chunks show no input. The model's own are of every kind, unlike a text.
_SHARE_OF_TEXT = 2 / 3


def token_count(config: Any, turn: int) -> int:
    return chunk_count(config, turn) * _context(config)


def chunk_count(config: Any, turn: int) -> int:
    most = _MOST_TOKENS * min(max(1, turn * _WIDE // config.hidden_size), _MOST_TIMES)
    return max(2, min(_TOKENS_PER_WIDTH[turn] * config.hidden_size, most) // _context(config))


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
    left, turns = dict(enumerate(chunks_of(tokenizer, text, _context(config)))), []
    for turn in (0, 1):
        places, count = list(left), min(len(left), round(chunk_count(config, turn) * _SHARE_OF_TEXT))
        turns.append([left.pop(places[index * len(places) // count]) for index in range(count)])
    return turns


def corpus(model: Any, tokenizer: Any, own: list[list[int]], turn: int) -> Tensor:
    """Returns `[chunks, context]` ids: a text's `own` chunks, filled up with the model's samples."""
    config = model.config.get_text_config()
    count, context = chunk_count(config, turn), _context(config)
    chunks, length = [*own[:count], *[[]] * (count - len(own))], min(_SAMPLE_TOKENS[turn], context)
    lacking = [math.ceil((context - len(chunk)) / length) for chunk in chunks]
    with torch.random.fork_rng():
        torch.manual_seed(turn)
        starts = prompts(tokenizer, config.vocab_size, sum(lacking), skipped=turn * sum(lacking))
        samples = itertools.chain.from_iterable(continued(model, starts, length))
        filled = [[*chunk, *itertools.islice(samples, n * length)] for chunk, n in zip(chunks, lacking, strict=True)]
        return torch.tensor([chunk[:context] for chunk in filled])[torch.randperm(count)]


def _context(config: Any) -> int:
    return min(CONTEXT, getattr(config, "max_position_embeddings", None) or CONTEXT)
