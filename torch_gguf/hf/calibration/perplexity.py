"""Perplexity by llama.cpp's method, so that the figures can be compared.

The text is cut into whole chunks, and only the second half of each is scored. Every token then has some context.
"""

import math
import sys
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm

_USUAL_CONTEXT = 512


class Perplexity(NamedTuple):
    value: float
    standard_error: float
    tokens: int  # that were scored


@torch.inference_mode()
def measure_perplexity(model: Any, tokenizer: Any, text: str, context: int | None, chunks: int | None) -> Perplexity:
    losses = []
    for chunk in tqdm(whole_chunks([model], tokenizer, text, context)[:chunks], unit=" chunks", disable=None):
        logits = scored_logits(model, chunk)
        losses.append(F.cross_entropy(logits, chunk[-len(logits) :].to(logits.device), reduction="none").cpu())
    each = torch.cat(losses).double()
    value = float(each.mean().exp())
    return Perplexity(value, value * float(each.std()) / math.sqrt(len(each)), len(each))


def is_causal(model: Any) -> bool:
    return model.can_generate() and not model.config.is_encoder_decoder


def whole_chunks(models: list[Any], tokenizer: Any, text: str, context: int | None) -> Tensor:
    """A text as `[chunks, context]` ids, for these models to score."""
    for model in models:
        if not is_causal(model):
            raise ValueError(f"scoring a text needs a causal model, not a {type(model).__name__}")
    limit = min(getattr(model.config, "max_position_embeddings", sys.maxsize) for model in models)
    if (context := context or min(_USUAL_CONTEXT, limit)) > limit:
        raise ValueError(f"a chunk of {context:,} tokens does not fit the model's context of {limit:,}")
    start = [tokenizer.bos_token_id] if tokenizer.add_bos_token else []
    ids = start + tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
    if len(ids) < context:
        raise ValueError(f"the text has {len(ids):,} tokens, but a chunk takes {context:,}; lower --context")
    chunks = torch.tensor(ids).unfold(0, context, context)
    if start:  # in place of the chunk's first token, not before it
        chunks[:, 0] = start[0]
    return chunks


def scored_logits(model: Any, chunk: Tensor) -> Tensor:
    """The predictions of the tokens in a chunk's second half, as float32."""
    count = len(chunk) - len(chunk) // 2 - 1
    logits = model(chunk[None, :-1].to(model.device), use_cache=False, logits_to_keep=count).logits[0, -count:].float()
    if logits.isnan().any() or logits.isposinf().any():
        raise ValueError("the model's output holds NaN; try --dtype float32, and `torch-gguf inspect --check`")
    return logits
