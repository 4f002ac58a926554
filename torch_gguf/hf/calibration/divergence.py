"""How far a model's predictions are from a reference's, on the positions that `llama-perplexity` scores."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from torch_gguf.hf.calibration.perplexity import scored_logits, whole_chunks


class Comparison(NamedTuple):
    divergence: float  # the mean KL, in nats
    standard_error: float
    agreement: float  # the share of positions with the same likeliest token
    tokens: int


def divergences(reference: Tensor, logits: Tensor) -> Tensor:
    """The KL of each position's distribution from the reference's, given the logits of both."""
    expected = reference.float().log_softmax(-1)
    terms = expected.exp() * (expected - logits.to(expected).log_softmax(-1))
    return terms.masked_fill_(expected.isneginf(), 0).sum(-1)


@torch.inference_mode()
def compare(
    model: Any, reference: Any, tokenizer: Any, text: str, context: int | None, chunks: int | None
) -> Comparison:
    found, agreeing = [], 0
    for chunk in tqdm(
        whole_chunks([model, reference], tokenizer, text, context)[:chunks], unit=" chunks", disable=None
    ):
        expected, logits = scored_logits(reference, chunk), scored_logits(model, chunk)
        if logits.shape != expected.shape:
            raise ValueError(f"the model has {logits.shape[1]:,} tokens, but the reference {expected.shape[1]:,}")
        found.append(divergences(expected, logits).cpu())
        agreeing += int((logits.argmax(-1).cpu() == expected.argmax(-1).cpu()).sum())
    each = torch.cat(found).double()
    return Comparison(float(each.mean()), float(each.std()) / math.sqrt(len(each)), agreeing / len(each), len(each))
