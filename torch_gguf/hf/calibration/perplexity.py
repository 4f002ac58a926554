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
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(f"perplexity needs a causal model, not a {type(model).__name__}")
    limit = getattr(model.config, "max_position_embeddings", sys.maxsize)
    if (context := context or min(_USUAL_CONTEXT, limit)) > limit:
        raise ValueError(f"a chunk of {context:,} tokens does not fit the model's context of {limit:,}")
    ids = _chunks(tokenizer, text, context)[:chunks].to(model.device)
    losses = torch.cat([_losses(model, chunk) for chunk in tqdm(ids, unit=" chunks", disable=None)]).double()
    value = float(losses.mean().exp())
    return Perplexity(value, value * float(losses.std()) / math.sqrt(len(losses)), len(losses))


def _chunks(tokenizer: Any, text: str, context: int) -> Tensor:
    start = [tokenizer.bos_token_id] if tokenizer.add_bos_token else []
    ids = start + tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
    if len(ids) < context:
        raise ValueError(f"the text has {len(ids):,} tokens, but a chunk takes {context:,}; lower --context")
    chunks = torch.tensor(ids).unfold(0, context, context)
    if start:  # in place of the chunk's first token, not before it
        chunks[:, 0] = start[0]
    return chunks


def _losses(model: Any, chunk: Tensor) -> Tensor:
    targets = chunk[len(chunk) // 2 + 1 :]
    logits = model(chunk[None, :-1], use_cache=False, logits_to_keep=len(targets)).logits[0, -len(targets) :]
    losses = F.cross_entropy(logits.float(), targets, reduction="none").cpu()
    if losses.isnan().any():
        raise ValueError("the model's output holds NaN; try --dtype float32, and `torch-gguf inspect --check`")
    return losses
