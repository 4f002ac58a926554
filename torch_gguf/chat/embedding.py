"""A text's embedding, pooled as its model's file says."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_gguf.hf.architectures import projections
from torch_gguf.hf.loading.sentence_setup import read_setup
from torch_gguf.hf.source_file import source_file_of

_MEAN, _FIRST, _LAST, _RANK = 1, 2, 3, 4  # llama.cpp's pooling types


@torch.no_grad()
def embed(model: Any, ids: list[int], dimensions: int | None) -> Tensor:
    """Computes a normalized embedding. With no pooling named, a decoder gives its last token and an encoder its mean.

    Raises:
        ValueError: if the model gives no such embedding.
    """
    metadata, config = source_file_of(model).metadata, model.config.get_text_config()
    is_decoder = model.can_generate() and not model.config.is_encoder_decoder
    pooling = metadata.get(f"{metadata.get('general.architecture')}.pooling_type")
    setup = read_setup(metadata)
    if pooling == _RANK:
        raise ValueError("this model is a reranker, which gives no embeddings")
    if setup and (not pooling or any(module.weights for module in setup.modules)):
        raise ValueError("this model's pooling has steps that only sentence-transformers applies; load it there")
    if not 0 <= min(ids) <= max(ids) < config.vocab_size:
        raise ValueError(f"the input names a token that is not among the model's {config.vocab_size:,}")
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
    options = {"use_cache": False} if is_decoder else {}
    states = encoder(input_ids=torch.tensor([ids], device=model.device), **options)[0][0]
    pooling = pooling or (_LAST if is_decoder else _MEAN)
    vector = states.mean(0) if pooling == _MEAN else states[0 if pooling == _FIRST else -1]
    for name in projections.NAMES:
        vector = getattr(model, name)(vector) if hasattr(model, name) else vector
    if dimensions and dimensions > len(vector):
        raise ValueError(f"dimensions is {dimensions}, but the model's embeddings have only {len(vector)}")
    if not vector.isfinite().all():
        raise FloatingPointError("the model's embedding holds NaN or infinity; try --dtype float32")
    return F.normalize(vector[:dimensions].float(), dim=0).cpu()
