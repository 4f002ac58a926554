"""`from_pretrained`: a stock transformers model whose weights stay packed, in the file's memory map."""

import copy
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from torch_gguf.checkpoint.tensors import map_tensors
from torch_gguf.errors import GGUFError, naming
from torch_gguf.file import GGUFFile
from torch_gguf.hf.architectures import architecture_of_file, architectures_named_by, model_class_of
from torch_gguf.hf.architectures.settings import Contents, Settings
from torch_gguf.hf.dialects import translate
from torch_gguf.hf.fused import fuse
from torch_gguf.hf.generation.compile import replay_by_default
from torch_gguf.hf.loading import projections
from torch_gguf.hf.loading.config import read_config, skip_config
from torch_gguf.hf.loading.dtype import (
    UNSAID,
    OverflowGuard,
    choose_dtype,
    commonest_dtype,
    is_quantized,
    keep_halves_mapped,
)
from torch_gguf.hf.loading.origin import Origin, name_of, remember
from torch_gguf.hf.loading.parameters import Weights
from torch_gguf.hf.loading.projector import ProjectorFile
from torch_gguf.hf.loading.projector_source import find_projector
from torch_gguf.hf.loading.registration import PackedConfig, untie
from torch_gguf.hf.loading.sampling import read_end_tokens, read_sampling
from torch_gguf.hf.loading.source import HUB_OPTIONS, find_file
from torch_gguf.hf.tokenizer.vocabulary import PREFIX
from torch_gguf.tensor import GGUFTensor
from torch_gguf.tensor.packed import Precision, check_precision

_IMAGE_TOKEN = ("image_token_id", "image_token_index")  # with which a caller vouches for a vocabulary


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
    **options: Any,
) -> Any:
    """Loads a GGUF model as a stock transformers class, without unpacking its weights.

    Args:
        source: a file, any shard, a folder, a Hub repository or a link to one. A tag picks among several models,
            as in `"org/repo:Q4_K_M"`.
        gguf_file: the name of the file in the folder or repository, instead of a tag.
        dtype: of the activations. By default float32 on the CPU and bfloat16 on a GPU, and float16 on one without
            bfloat16. An F16 or BF16 file without a projector keeps its own. A family that overflows float16 never gets
            that by default.
        device_map: as in transformers, except that layers which are left on the CPU run there.
        attn_implementation: as in transformers.
        config: replaces the config that the file describes.
        model_class: replaces the class that the file calls for, say with the base model that has no head. A
            classifier's head starts fresh, as in transformers.
        precision: "fast" lets kernels round activations to int8 and the KV cache to float16, as llama.cpp does, and
            runs fused layers, which `generate` replays. "exact" computes what the stock model does with the
            dequantized weights.
        dequantize: unpacks every weight, which gives an ordinary dense model.
        mmproj: gives the multimodal class. True finds the projector beside the model, in its repository or inside its
            blob. A path, a link or a file's name names one.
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
    _check_arguments(config, model_class, precision, options)
    hub = {name: options.pop(name) for name in HUB_OPTIONS & options.keys()}
    file = GGUFFile(find_file(source, gguf_file, check=_check_support, **hub))
    asked, maps_halves = options.pop("torch_dtype", dtype), options.pop("_maps_halves", False)
    with naming(file.path):
        metadata, tensors = translate(file.metadata, map_tensors(file, precision=precision))
        architecture = architecture_of_file(metadata, tensors)
        # A tower's long inputs are slow in 16 bits on most processors.
        own_dtype = None if mmproj or is_quantized(tensors) else commonest_dtype(tensors)
        dtype = choose_dtype(asked, device_map, own_dtype, architecture)
        contents = Contents(metadata, architecture.name, tensors)
        is_foreign = config is not None and name_of(config.name_or_path or "") != name_of(source)
        if is_foreign:
            skip_config(architecture, contents)
        recorded = None if is_foreign else read_config(architecture, metadata, contents)
        origin = Origin(metadata, frozenset(tensors), recorded, translate(file.metadata, map_tensors(file))[1])
        suppressed = Settings(metadata, PREFIX).list_of("suppress_tokens", int, [])
    config, place = copy.deepcopy(config or recorded), str(file.path)
    assert config is not None
    if mmproj:
        projector = ProjectorFile(find_projector(source, file, metadata, mmproj, hub), metadata, precision)
        if not hasattr(config, "vision_config"):
            config = projector.config(config, reads_tokens=options.keys().isdisjoint(_IMAGE_TOKEN))
        architecture = projector.table.joined(architecture, config)
        contents.tensors |= projector.contents.tensors
        origin, place = replace(origin, projector=projector.origin()), f"{place} with {projector.path.name}"
    _override(config, options)
    with naming(place):
        if not dequantize and (maps_halves or asked in UNSAID or is_quantized(contents.tensors)):
            contents.tensors = keep_halves_mapped(contents.tensors, dtype, precision)
        after_pooling = contents.take(projections.TENSORS)
        weights = Weights(architecture, config, contents.tensors, dtype, dequantize)

    config.__dict__.pop("quantization_config", None)  # a config that was taken from another model brings its own
    if is_packed := any(isinstance(tensor, GGUFTensor) for tensor in weights.state.values()):
        config.quantization_config = vars(PackedConfig.of(weights.state, weights.replacements, precision))
    if attn_implementation or getattr(config, "attn_logit_softcapping", None):  # which sdpa would leave out
        options["attn_implementation"] = attn_implementation or "eager"
    options.setdefault("use_kernels", False)  # loading a local file should fetch no code from the Hub

    chosen: Any = model_class or model_class_of(architecture)
    if chosen.__name__ == architecture.model_class:
        options = {**architecture.arguments, **options}
    wants_report = options.pop("output_loading_info", False)
    model, report = chosen.from_pretrained(
        None,
        config=config,
        state_dict=weights.state,
        dtype=dtype,
        device_map=copy.copy(device_map),  # the quantizer may edit it
        output_loading_info=True,
        **options,
    )
    is_own_class = chosen.__name__ == architecture.model_class
    if missing := sorted(name for name in report["missing_keys"] if is_own_class or not _is_of_new_head(model, name)):
        raise GGUFError(f"{file.path}: {chosen.__name__} needs weights that the file lacks: {missing[:4]}")
    if is_own_class or architecture.adjusts_any_class:
        architecture.adjust(model)
    with naming(file.path):
        projections.attach(model, after_pooling, dequantize)
    untie(model, weights.state)
    remember(model, origin)
    if precision == "fast" and is_packed and "distributed_config" not in options:  # the kernels take no DTensor
        fuse(model)
        if model.can_generate():
            replay_by_default(model)
    if dtype == torch.float16 and asked in UNSAID:
        model.register_forward_hook(OverflowGuard())
    if model.can_generate():
        with naming(file.path):
            read_sampling(metadata, model.generation_config)
            read_end_tokens(metadata, model)
        model.generation_config.suppress_tokens = suppressed or None
    model.name_or_path = model.config.name_or_path = name_of(source)
    return (model, report) if wants_report else model


def open_in_float32(source: str | os.PathLike[str], device: torch.device | str = "cpu", mmproj: bool = False) -> Any:
    """A frozen model that computes in float32, and whose 16-bit matrices stay in the map. A GPU takes what fits."""
    device_map = None if torch.device(device).type == "cpu" else "auto"
    model = from_pretrained(source, dtype=torch.float32, device_map=device_map, mmproj=mmproj, _maps_halves=True)
    return model.requires_grad_(False)


def load_config(source: str | os.PathLike[str], gguf_file: str | None = None, **hub: Any) -> PreTrainedConfig:
    """The config that a file describes."""
    config = _read_text_model(source, gguf_file, **hub)[2]
    config.name_or_path = name_of(source)
    return config


def open_projector(
    source: str | os.PathLike[str], gguf_file: str | None, mmproj: bool | str | os.PathLike[str], hub: Mapping[str, Any]
) -> tuple[ProjectorFile, PreTrainedConfig]:
    """A model's projector, and the config of its text model."""
    file, metadata, config = _read_text_model(source, gguf_file, **hub)
    return ProjectorFile(find_projector(source, file, metadata, mmproj, hub), metadata), config


def _read_text_model(
    source: str | os.PathLike[str], gguf_file: str | None, **hub: Any
) -> tuple[GGUFFile, dict[str, Any], PreTrainedConfig]:
    """A model's file, its metadata and its config."""
    file = GGUFFile(find_file(source, gguf_file, check=_check_support, **hub))
    with naming(file.path):
        metadata, tensors = translate(file.metadata, map_tensors(file))
        architecture = architecture_of_file(metadata, tensors)
        return file, metadata, read_config(architecture, metadata, Contents(metadata, architecture.name, tensors))


def _override(config: PreTrainedConfig, options: dict[str, Any]) -> None:
    """Moves the options that are attributes of a config, or of its text model's, into it."""
    parts = config, getattr(config, "text_config", config)
    for name in [name for name in options if any(hasattr(part, name) for part in parts)]:
        value = options.pop(name)
        for part in parts:
            part.update({name: value} if hasattr(part, name) else {})


def _is_of_new_head(model: PreTrainedModel, name: str) -> bool:
    """Whether a parameter is of a head that is meant to be trained, such as a classifier. A language model's is not."""
    inner = f"{model.base_model_prefix}."
    is_outside = not name.startswith(inner) or name.startswith(f"{inner}pooler.")
    return is_outside and model.base_model is not model and model.get_output_embeddings() is None


def _check_support(metadata: Mapping[str, Any]) -> None:
    """Refuses an architecture by the first shard's header, before the others are downloaded."""
    model_class_of(architectures_named_by(translate(metadata, {})[0])[-1])


def _check_arguments(config: Any, model_class: Any, precision: str, options: dict[str, Any]) -> None:
    """Checks the arguments of `from_pretrained` before the download, which may take an hour."""
    check_precision(precision)
    if config is not None and not isinstance(config, PreTrainedConfig):
        raise TypeError(f"config must be a transformers config, not a {type(config).__name__}")
    if model_class is not None and not (isinstance(model_class, type) and issubclass(model_class, PreTrainedModel)):
        raise TypeError(f"model_class must be a concrete transformers class such as LlamaModel, not {model_class!r}")
    if options.get("quantization_config") is not None:
        raise ValueError("a GGUF model is quantized already, and takes no quantization_config")
