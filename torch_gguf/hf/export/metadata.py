"""The keys of a file that is being written: the source's, with whatever has changed since."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from torch_gguf.checkpoint.tensors import format_of
from torch_gguf.errors import GGUFError
from torch_gguf.formats import Format, PlainType
from torch_gguf.hf.architectures import architecture_of_source_file
from torch_gguf.hf.architectures.classifier import POOLING
from torch_gguf.hf.architectures.listing import take_listed
from torch_gguf.hf.architectures.table import Architecture
from torch_gguf.hf.export.limits import NEED_A_HEAD
from torch_gguf.hf.export.rotating import with_rotation
from torch_gguf.hf.export.tensors import Source, fuse_as, leftovers, unchanged
from torch_gguf.hf.loading.config import write_config
from torch_gguf.hf.loading.sampling import with_sampling
from torch_gguf.hf.source_file import source_file_of
from torch_gguf.hf.tokenizer import read_tokenizer
from torch_gguf.hf.tokenizer.export import with_end_ids, write_tokenizer
from torch_gguf.quantization.presets import FILE_TYPES, PRESETS

QUANTIZATION_VERSION = 2  # of ggml's block layouts
_BESIDE_THE_CONFIG = ("pooling_type", "rope.dimension_sections", "n_deepstack_layers")
_PHI3_NAME, _PHI3_TOKENS = re.compile(r"(phi)-?3", re.IGNORECASE), {"<unk>", "<s>", "</s>", "<|endoftext|>"}

Formats = Mapping[str, Format | PlainType]


def file_contents(
    architecture: Architecture,
    model: PreTrainedModel,
    weights: dict[str, Source],
    tokenizer: PreTrainedTokenizerFast | None,
    rotate: bool | None = None,
) -> tuple[dict[str, Any], dict[str, Source]]:
    """Returns the new file's metadata, and `weights` plus the tensors that hold settings, such as RoPE's."""
    source_file, weights = source_file_of(model), dict(weights)
    listed = take_listed(architecture, weights, lambda source: source.read())
    if architecture.name in NEED_A_HEAD and "output.weight" not in weights:
        weights = weights | {"output.weight": weights["token_embd.weight"]}
    likes = {name: source.like for name, source in weights.items()}
    keys, extra = write_config(architecture, model.config.get_text_config(), likes)
    metadata = ({} if source_file.names else _first_keys(architecture, model)) | dict(source_file.metadata)
    sources = weights if rotate else fuse_as(weights, source_file)  # Some fused tensors cannot be rotated.
    if (
        architecture is architecture_of_source_file(model)
        and source_file.config
        and _is_same(source_file.config, model.config)
    ):
        sources |= leftovers(sources, source_file)
        order = {name: index for index, name in enumerate(source_file.tensors)}
        sources = dict(sorted(sources.items(), key=lambda item: order.get(item[0], len(order))))
    else:
        metadata = _without_config(metadata, architecture.name) | keys
        sources = {name: unchanged(tensor) for name, tensor in extra.items()} | sources
    metadata, sources = with_rotation(metadata, sources, source_file, rotate)
    metadata = _with_tokenizer(metadata | listed, model, tokenizer)
    if _generates(model):
        metadata = with_sampling(metadata, model.generation_config)
    return _with_fitting_name(metadata, is_new=not source_file.names), sources


def with_file_type(
    metadata: dict[str, Any],
    model: PreTrainedModel,
    shapes: Mapping[str, torch.Size],
    formats: Formats,
    preset: str | None,
    of_preset: Formats | None,
) -> dict[str, Any]:
    """Sets `general.file_type` to the preset's or the source file's, if that describes most weights."""

    def commonest(formats: Formats) -> str:
        weights: Counter[str] = Counter()
        for name in formats.keys() & shapes.keys():
            weights[formats[name].name] += shapes[name].numel()
        return max(sorted(weights), key=weights.__getitem__, default="")

    usual, of_file = commonest(formats), {name: format_of(each) for name, each in source_file_of(model).tensors.items()}
    if not preset and usual == commonest(of_file):
        return metadata
    file_type = PRESETS[preset].file_type if preset and usual == commonest(of_preset or {}) else FILE_TYPES.get(usual)
    metadata = metadata | {"general.file_type": file_type, "general.quantization_version": QUANTIZATION_VERSION}
    return {key: value for key, value in metadata.items() if value is not None}


def _generates(model: Any) -> bool:
    """Whether the model can generate text. A base model is wrapped in a causal class, but has no head."""
    return bool(model.can_generate()) and model.get_output_embeddings() is not None


def _first_keys(architecture: Architecture, model: Any) -> dict[str, Any]:
    return {
        "general.architecture": architecture.name,
        "general.type": "model",
        "general.name": Path(os.path.abspath(model.name_or_path)).name if model.name_or_path else architecture.name,
        "general.quantization_version": QUANTIZATION_VERSION,
    }


def _without_config(metadata: dict[str, Any], name: str) -> dict[str, Any]:
    """Drops the keys that a config determines, and moves the others to the architecture `name`."""
    prefix = f"{metadata['general.architecture']}."
    beside = {f"{name}.{key}": metadata[prefix + key] for key in _BESIDE_THE_CONFIG if prefix + key in metadata}
    if beside.get(f"{name}.pooling_type") == POOLING["rank"]:  # A classifier's settings write it again.
        del beside[f"{name}.pooling_type"]
    others = {key: value for key, value in metadata.items() if not key.startswith(prefix)}
    return others | beside | {"general.architecture": name}


def _with_fitting_name(metadata: dict[str, Any], is_new: bool) -> dict[str, Any]:
    """Keeps `general.name` from triggering llama.cpp's special case for Phi-3, unless the tokenizer is Phi-3's."""
    name, kind = metadata.get("general.name"), metadata["tokenizer.ggml.model"]
    if not isinstance(name, str) or kind == "none":
        return metadata
    if kind != "llama" or not _PHI3_TOKENS.issubset(metadata.get("tokenizer.ggml.tokens", ())):
        name = _PHI3_NAME.sub(r"\1 3", name)
    elif is_new and metadata["general.architecture"] == "phi3" and not _PHI3_NAME.search(name):
        name += " (Phi-3)"
    return metadata | {"general.name": name}


def _is_same(loaded: Any, current: Any) -> bool:
    """Whether two configs are equal in what a file records. Loading and training set other attributes."""
    ours, theirs = loaded.get_text_config().to_dict(), current.get_text_config().to_dict()
    unrecorded = {"dtype", "use_cache", "tie_word_embeddings", "architectures", "is_encoder_decoder"}
    if theirs.get("use_bidirectional_attention") == "vision":  # which the projector's file records
        unrecorded.add("use_bidirectional_attention")
    return all(
        theirs.get(key) == value
        for key, value in ours.items()
        if key not in unrecorded and "token_id" not in key and not key.startswith("_")
    )


def _with_tokenizer(metadata: dict[str, Any], model: Any, tokenizer: PreTrainedTokenizerFast | None) -> dict[str, Any]:
    size = model.config.get_text_config().vocab_size
    ends, was = _end_ids(model.generation_config) if _generates(model) else [], source_file_of(model).config
    is_resized = was is not None and size != was.get_text_config().vocab_size
    if tokenizer is not None and (is_resized or not _holds(metadata, tokenizer)):
        tokens = getattr(model.config, "unpadded_vocab_size", None) or size  # llama.cpp wants no more for Inkling.
        own = write_tokenizer(tokenizer, tokens, ends)
        metadata = {key: value for key, value in metadata.items() if not key.startswith("tokenizer.")} | own
    elif "tokenizer.ggml.tokens" in metadata:
        metadata = with_end_ids(metadata, ends, size)
    metadata.setdefault("tokenizer.ggml.model", "none")
    if type(model).__name__.endswith("Classification") and model.config.pad_token_id is not None:
        metadata.setdefault(
            "tokenizer.ggml.padding_token_id", model.config.pad_token_id
        )  # It finds a text's end by it.
    if segments := getattr(model.config, "type_vocab_size", None):
        metadata.setdefault("tokenizer.ggml.token_type_count", segments)
    return metadata


def _end_ids(settings: Any) -> list[int]:
    return [] if settings.eos_token_id is None else torch.as_tensor(settings.eos_token_id).flatten().tolist()


def _holds(metadata: dict[str, Any], tokenizer: PreTrainedTokenizerFast) -> bool:
    """Whether the metadata already describes this tokenizer. If so it is kept, since rewriting it loses details."""

    def state(each: PreTrainedTokenizerFast) -> tuple:
        texts = each.encode("a", "b"), each.backend_tokenizer.model.__getstate__(), each.get_added_vocab()
        return *texts, each.special_tokens_map, each.chat_template

    try:
        return state(read_tokenizer(metadata)) == state(tokenizer)
    except GGUFError:
        return False
