"""Sets up speculative decoding for the value of `--draft`."""

import functools
from collections.abc import Callable
from typing import Any

from torch_gguf.hf.decoding.batch import Runner
from torch_gguf.hf.decoding.drafters import NgramDrafter, PredictionDrafter, drafter_for, is_gemma_assistant
from torch_gguf.hf.decoding.drafting import Drafter, Drafting
from torch_gguf.hf.loading.opening import open_model_file
from torch_gguf.hf.loading.pipeline import load
from torch_gguf.hf.loading.prediction_layer import load_prediction_layer
from torch_gguf.hf.loading.request import LoadRequest
from torch_gguf.hf.source_file import source_file_of
from torch_gguf.sources.finding import find_file
from torch_gguf.tensor.packed import Precision

_TOKENS, _SPARE_TOKENS = "tokenizer.ggml.tokens", 512  # Models of one family differ in their last few.


def runner_with_drafts(
    model: Any, source: str, draft: str, precision: Precision, replays: bool
) -> tuple[Runner, Callable[[], Drafting] | None]:
    """A runner for a model that came from `source`, and a factory of each answer's `Drafting`, if there are drafts.

    Args:
        draft: "auto", "none", "ngram", "mtp", or the source of a smaller model, an assistant or prediction layers.
    """
    plain = Runner(model, replays)
    if draft == "none" or (draft == "auto" and (plain.is_encoder_decoder or plain.needs_single_tokens)):
        return plain, None
    if plain.is_encoder_decoder or plain.needs_single_tokens:
        raise ValueError(f"{type(model).__name__} cannot check a draft; leave --draft out")
    drafts = getattr(model.generate, "drafts", None)
    has_layer = drafts is not None and drafts.load_prediction_layer is not None
    if draft == "mtp" and not has_layer:
        raise ValueError("this file has no prediction layers that torch_gguf can run; try --draft auto")
    make: Callable[[], Drafter]
    if draft == "ngram" or (draft == "auto" and not has_layer):
        make, needs_hidden = NgramDrafter, False
    elif drafts and draft in ("auto", "mtp"):
        make, needs_hidden = functools.partial(PredictionDrafter, drafts.prediction_runner(replays)), True
    else:
        make, needs_hidden = _from_file(model, source, draft, precision, replays)
    runner = Runner(model, replays, needs_hidden) if needs_hidden else plain
    return runner, lambda: Drafting(make(), is_timed=draft == "auto")


def _from_file(
    model: Any, source: str, draft: str, precision: Precision, replays: bool
) -> tuple[Callable[[], Drafter], bool]:
    path = find_file(draft, None)
    if not any(name.startswith("blk.0.") for name in open_model_file(path).tensors):
        layer = load_prediction_layer(find_file(source, None), precision, model, path)
        return functools.partial(PredictionDrafter, Runner(layer, replays)), True
    other = load(LoadRequest(path, dtype=model.dtype, device_map=str(model.device), precision=precision)).model
    if not other.can_generate() or other.config.is_encoder_decoder:
        raise ValueError(f"{path.name} is no decoder, so it cannot draft")
    ours, theirs = (list(source_file_of(each).metadata.get(_TOKENS, ())) for each in (model, other))
    shared = min(len(ours), len(theirs))
    if sum(a != b for a, b in zip(ours, theirs, strict=False)) > min(_SPARE_TOKENS, shared // 8):
        raise ValueError(f"{path.name} has other tokens than the model, so it cannot draft for it")
    return drafter_for(model, other, Runner(other, replays)), is_gemma_assistant(other)
