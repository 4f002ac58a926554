"""Writes a dense transformers model as a GGUF file that llama.cpp runs."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast

from torch_gguf.encoders import encode
from torch_gguf.encoders.presets import FILE_TYPES, choose_format
from torch_gguf.file import PendingTensor, write_file
from torch_gguf.file.writer import check_target
from torch_gguf.formats import Format, PlainType
from torch_gguf.hf.architectures import architecture_of_model, model_class_of
from torch_gguf.hf.architectures.table import Layout
from torch_gguf.hf.config import write_config
from torch_gguf.hf.parameters import weights_of
from torch_gguf.hf.tokenizer.export import write_tokenizer

_QUANTIZATION_VERSION = 2  # of ggml's block layouts


def convert(source: str, target: str | os.PathLike[str], preset: str) -> None:
    """Converts the transformers checkpoint in a folder or a Hub repository, with its tokenizer."""
    check_target(Path(target))
    if os.path.isfile(source):
        raise ValueError(f"{source} is a file; give the folder or Hub repository of a transformers checkpoint")
    config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{source} is quantized already; convert the dense checkpoint")
    model_class = model_class_of(architecture_of_model(config))
    # AutoTokenizer would rebuild the tokenizer from its class's defaults, which can drop steps of the saved one.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(source)
    model, report = model_class.from_pretrained(source, dtype="auto", use_kernels=False, output_loading_info=True)
    if unmatched := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
        raise ValueError(f"the weights in {source} are not those of a {model_class.__name__}: {unmatched[:4]}")
    write_model(model, target, tokenizer, preset)


def write_model(
    model: PreTrainedModel, path: str | os.PathLike[str], tokenizer: PreTrainedTokenizerFast | None, preset: str
) -> None:
    architecture = architecture_of_model(model.config, type(model).__name__)
    config, head = model.config, model.get_output_embeddings()
    own_head = head is not None and head.weight is not model.get_input_embeddings().weight
    sources: dict[str, Callable[[], Tensor]] = {}
    shapes: dict[str, Tensor] = {}
    for name, weight in weights_of(architecture, model, own_head).items():
        layout = architecture.locate(name)
        for target, like in layout.to_file(weight.to("meta"), config).items() if weight.numel() else ():
            sources[target], shapes[target] = functools.partial(_part, layout, weight, config, target), like
    model_keys, extra_tensors = write_config(architecture, config, shapes)
    sources |= {name: tensor.clone for name, tensor in extra_tensors.items()}
    shapes |= extra_tensors
    metadata = {
        "general.architecture": architecture.name,
        "general.type": "model",
        "general.name": Path(model.name_or_path or "").name or architecture.name,
        "general.file_type": FILE_TYPES[preset],
        "general.quantization_version": _QUANTIZATION_VERSION,
        **model_keys,
        **_tokenizer_keys(model, tokenizer),
    }
    last = "output.weight" if "output.weight" in sources else "token_embd.weight"

    def pack(name: str, format: Format | PlainType) -> Tensor:
        try:
            packed = _store_as(sources[name](), format)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        progress.update(shapes[name].numel())
        return packed

    pending = {}
    for name, like in shapes.items():
        format = choose_format(preset, name, like.shape, is_head=name == last)
        pending[name] = PendingTensor(format, tuple(like.shape), functools.partial(pack, name, format))
    total = sum(like.numel() for like in shapes.values())
    with tqdm(desc=f"Writing {preset}", total=total, unit=" weights", unit_scale=True) as progress:
        write_file(path, metadata, pending)


def _part(layout: Layout, weight: Tensor, config: PreTrainedConfig, name: str) -> Tensor:
    return layout.to_file(weight, config)[name].contiguous()


def _tokenizer_keys(model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast | None) -> dict[str, Any]:
    if tokenizer is None:
        return {"tokenizer.ggml.model": "none"}
    ends = model.generation_config.eos_token_id if model.can_generate() else None
    return write_tokenizer(tokenizer, model.config.vocab_size, [ends] if isinstance(ends, int) else ends or [])


def _store_as(tensor: Tensor, format: Format | PlainType) -> Tensor:
    if isinstance(format, Format):
        return encode(tensor, format)
    tensor = tensor.to(format.dtype)
    if not torch.isfinite(tensor).all():
        raise ValueError(f"holds NaN, infinity or a value too large for {format.name}")
    return tensor
