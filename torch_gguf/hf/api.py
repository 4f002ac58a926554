"""`from_pretrained`, and the `save_pretrained` that it gives to a packed model."""

import copy
import os
import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from torch_gguf.hf.loading.methods import has_own_adapter
from torch_gguf.hf.loading.pipeline import load
from torch_gguf.hf.loading.request import LoadRequest
from torch_gguf.hf.source_file import has_outgrown_tokenizer, set_source_file, source_file_of
from torch_gguf.pickling import Bound
from torch_gguf.sources.finding import take_hub_options
from torch_gguf.tensor.packed import Precision

FILE_NAME = "model.gguf"


def from_pretrained(
    source: str | os.PathLike[str],
    gguf_file: str | None = None,
    *,
    dtype: torch.dtype | str | None = None,
    device_map: Any = None,
    attn_implementation: str | None = None,
    config: PreTrainedConfig | None = None,
    model_class: type[PreTrainedModel] | None = None,
    precision: Precision = "fast",
    dequantize: bool = False,
    mmproj: bool | str | os.PathLike[str] = False,
    ple: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Any:
    """Loads a GGUF model as a stock transformers class, without unpacking its weights.

    Args:
        source: a file, any shard, a folder, a Hub repository or a link to one. A tag picks among several models,
            as in `"org/repo:Q4_K_M"`.
        gguf_file: the name of the file in the folder or repository, instead of a tag.
        dtype: of the activations. For a quantized file, by default float32 on the CPU and bfloat16 on a GPU.
        device_map: as in transformers, except that weights which are left off a CUDA GPU stay in the file.
        attn_implementation: as in transformers.
        config: replaces the config that the file describes.
        model_class: replaces the class that the file calls for, such as with `LlamaModel`. A new head starts fresh.
        precision: "fast" lets kernels round activations to int8 and the KV cache to float16, as llama.cpp does, fuses
            packed layers, and has `generate` replay its step. "exact" computes what the stock model does with the
            dequantized weights.
        dequantize: unpacks every weight, which gives an ordinary dense model.
        mmproj: gives the multimodal class. True finds the projector beside the model, in its repository or inside its
            blob. A path, a link or a file's name names one.
        ple: the file with the per-layer embedding of Qwen4 or Gemma, which replaces the model's own. If the model has
            none, it is found beside it or in its repository.
        options: the Hub's `revision`, `token`, `cache_dir`, `subfolder`, `local_files_only` and `force_download`;
            attributes of the config to override; and other arguments of transformers' `from_pretrained`.

    Returns:
        The model, in evaluation mode. With `output_loading_info=True`, a pair of it and transformers' report.

    Raises:
        GGUFError: if the file is damaged, lacks a tensor, or holds a tensor or a setting that would go unused, or if
            the projector is of another model.
        OSError: if there is no such file or repository.

    Example:
        >>> model = tg.from_pretrained("org/Model-GGUF:Q4_K_M")
        >>> ids = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4)
    """
    wants_report, older_dtype = options.pop("output_loading_info", False), options.pop("torch_dtype", None)
    request = LoadRequest(
        source,
        gguf_file,
        hub=take_hub_options(options),
        dtype=older_dtype if dtype is None else dtype,
        device_map=device_map,
        attn_implementation=attn_implementation,
        config=config,
        model_class=model_class,
        precision=precision,
        dequantize=dequantize,
        mmproj=mmproj,
        ple=ple,
        options=options,
    )
    model, report, is_packed = load(request)
    if is_packed:
        vars(model)["save_pretrained"] = Bound(save_pretrained, model)
    return (model, report) if wants_report else model


def save_pretrained(
    model: Any, save_directory: str | os.PathLike[str], is_main_process: bool = True, *args: Any, **options: Any
) -> None:
    """Writes the model into a folder as a GGUF file. If it holds an adapter, transformers writes only that."""
    from torch_gguf.hf.export import save_model  # here, since it would slow every load

    if has_own_adapter(model):
        return type(model).save_pretrained(model, save_directory, is_main_process, *args, **options)
    if not is_main_process:
        return None
    folder, limit = Path(save_directory), options.get("max_shard_size") or "50GB"
    if others := [
        path.name for pattern in ("model*.safetensors", "pytorch_model*.bin") for path in folder.glob(pattern)
    ]:
        raise FileExistsError(f"{folder} holds {others[0]}, which would be loaded instead; save to another folder")
    folder.mkdir(parents=True, exist_ok=True)
    limit = _in_bytes(limit) if isinstance(limit, str) else limit
    saved, tokenizer = model, options.get("tokenizer")
    if tokenizer is None and has_outgrown_tokenizer(model):  # To raise would end a training at its first checkpoint.
        saved = _without_tokenizer(model)
        warnings.warn(
            f"{FILE_NAME} gets no tokenizer, since the old one lacks the new tokens. Pass tokenizer=, or save yours "
            "in this folder and run `torch-gguf convert` on it.",
            stacklevel=2,
        )
    save_model(saved, folder / FILE_NAME, tokenizer, max_shard_size=limit, torch_only=options.get("torch_only", False))
    if options.get("push_to_hub"):
        hub = {name: options[name] for name in ("commit_message", "private", "token") if name in options}
        model.push_to_hub(options.get("repo_id", folder.name), max_shard_size=limit, **hub)
    return None


def _in_bytes(size: str) -> int:
    if not (found := re.fullmatch(r"(\d*\.?\d+) *([KMGT])B", size.strip().upper())):
        raise ValueError(f"max_shard_size must be a number of bytes, or a size such as '500MB' or '5GB', not {size!r}")
    return int(float(found[1]) * 1000 ** " KMGT".index(found[2]))


def _without_tokenizer(model: Any) -> Any:
    """A shallow copy of the model whose file's metadata has no tokenizer, except for the special tokens' ids."""
    source_file = source_file_of(model)
    kept = [key for key in source_file.metadata if not key.startswith("tokenizer.") or key.endswith("_token_id")]
    metadata = {key: source_file.metadata[key] for key in kept}
    set_source_file(twin := copy.copy(model), replace(source_file, metadata=metadata))
    return twin
