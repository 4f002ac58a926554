"""Opens what `torch-gguf convert` was given, without holding its weights in memory."""

import contextlib
import logging
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from accelerate.utils import has_offloaded_params
from safetensors import safe_open
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from torch_gguf.hf.architectures import ARCHITECTURES, architecture_of_config, model_class_of
from torch_gguf.hf.architectures.aliases import as_saved, is_alias
from torch_gguf.hf.architectures.projectors import projector_of_config
from torch_gguf.hf.export.checkpoint_config import read_config
from torch_gguf.hf.export.checkpoint_files import (
    Stored,
    files_of,
    find,
    image_settings,
    is_from_mlx,
    link_weights,
    processor_template,
    stored_tensors,
)
from torch_gguf.hf.export.quantized_checkpoint import Loaded, open_quantized, take_quantization
from torch_gguf.hf.export.sentences import add_sentence_setup, is_embedder
from torch_gguf.hf.tokenizer.export import checkpoint_tokenizer
from torch_gguf.internals.of_accelerate import hook_of

# Where multimodal checkpoints keep the text model.
_TEXT_MODEL = {r"^model\.language_model\.": "model.", r"^language_model\.": ""}
_TOWERS = "the tower for images", "the tower for sound"
# What llama.cpp's text models go without too.
_OTHER_PARTS = {
    _TOWERS[0]: r"vision|visual|multi_modal|connector",
    _TOWERS[1]: r"audio",
    "the layers that predict further tokens": r"(^|\.)mtp\.",
    "the head that predicts masked tokens": r"^(cls|head|decoder|lm_head)\.",
    "": r"(^|\.)pooler\.|position_ids",  # which nothing reads
}


class Checkpoint(NamedTuple):
    model: PreTrainedModel  # whose weights are read on each use
    tokenizer: PreTrainedTokenizerFast
    left_out: list[str]  # besides any towers that a projector can hold
    images: dict[str, Any]  # the settings of its image processor
    files: list[Path]


@contextlib.contextmanager
def _unreported() -> Iterator[None]:
    """Silences the libraries' warnings about offloading and unused weights, which this module checks itself."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


@_unreported()
def open_checkpoint(source: str, scratch: Path) -> Checkpoint:
    """Loads a checkpoint with its weights left on disk. Those that transformers merges are written to `scratch`."""
    whole = read_config(source)
    is_quantized = hasattr(whole, "quantization_config")
    _choose_class(whole, not is_quantized)  # which refuses a family before its weights are downloaded
    tokenizer, tensors = checkpoint_tokenizer(source), stored_tensors(source)
    quantization = take_quantization(source, whole, tensors)
    model_class, config, arguments, has_towers = _choose_class(whole, quantization is None)
    templates = [tokenizer.chat_template, processor_template(source)]  # Often only the second knows images.
    tokenizer.chat_template = next(filter(None, templates[:: -1 if has_towers else 1]), None)

    renames = {} if config is whole else _TEXT_MODEL
    _check_experts_agree(source, tensors)
    if quantization is not None:
        loaded = open_quantized(source, tensors, model_class, config, quantization, renames)
    else:
        loaded = _open_dense(source, tensors, model_class, scratch, config=config, key_mapping=renames, **arguments)
    model, missing, unused, misshapen = loaded
    if is_embedder(source) and missing == {"lm_head.weight"}:  # An embedding model has no use for it.
        model.lm_head, missing = model.get_input_embeddings(), set()
    missing = {name for name in missing if not name.startswith("pooler.")}
    if has_towers and (absent := {name for name in missing if _part_of(name, model, tensors) in _TOWERS}):
        model, missing, has_towers = as_saved(model)[1], missing - absent, False
    parts = {name: _part_of(name, model, tensors) for name in unused}
    unmatched = sorted({*missing, *(name for name, part in parts.items() if part is None)})
    _check_fit(source, tensors, model, unmatched, misshapen)

    if find(source, "adapter_config.json"):
        warnings.warn(
            f"the weights in {source} are taken to hold the adapter that lies beside them (adapter_config.json). "
            f"If it was never merged, add --lora {source}",
            stacklevel=1,
        )
    add_sentence_setup(model, source, tokenizer)
    towers = [_TOWERS[0]] * (hasattr(whole, "vision_config") and not has_towers)
    left_out = sorted(set(filter(None, [*parts.values(), *towers])))
    files = files_of(Path(str(find(source, "config.json"))).parent)
    return Checkpoint(model, tokenizer, left_out, image_settings(source) if has_towers else {}, files)


@_unreported()
def load_original(source: str, device: str) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
    """Loads a causal checkpoint in float32 with stock transformers, and its tokenizer."""
    config, tensors = read_config(source), stored_tensors(source)
    if quantization := take_quantization(source, config, tensors):
        config.quantization_config = quantization
    options = {"dtype": "float32", "device_map": device, "trust_remote_code": False, "use_kernels": False}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        link_weights(source, tensors, Path(folder))
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, config=config, **options)
    return model, checkpoint_tokenizer(source)


def _choose_class(whole: Any, is_dense: bool) -> tuple[Any, Any, dict[str, Any], bool]:
    """The class to load, its config, its other arguments, and whether it has towers."""
    # Only transformers' own loader knows where checkpoints keep the towers.
    if projector_of_config(whole) and (is_alias(whole) or is_dense):
        return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(whole)], whole, {}, True
    if is_alias(whole):
        return getattr(transformers, (whole.architectures or ["AutoModel"])[0]), whole, {}, False
    config = whole if _is_loaded_whole(whole) else getattr(whole, "text_config", None) or whole
    architecture = architecture_of_config(config)
    return model_class_of(architecture), config, dict(architecture.arguments), False


def _open_dense(source: str, tensors: dict[str, Stored], model_class: Any, scratch: Path, **options: Any) -> Loaded:
    (folder := scratch / "checkpoint").mkdir()
    link_weights(source, tensors, folder)
    model, report = model_class.from_pretrained(
        folder,
        dtype="auto",
        device_map={"": "disk"},
        offload_folder=scratch,
        use_kernels=False,
        ignore_mismatched_sizes=True,  # or its error would point to a report that is not shown
        output_loading_info=True,
        **options | {"key_mapping": options["key_mapping"] or None},
    )
    model.name_or_path = model.config.name_or_path = source
    # transformers checks no shape of a weight that stays on disk, and finds a tied one under only one of its names.
    index: dict[str, Any] = next(
        (hook_of(each).weights_map.dataset.index for each in model.modules() if has_offloaded_params(each)), {}
    )
    for pair in model.all_tied_weights_keys.items():
        if present := [name for name in pair if name in index]:
            index.update({name: index[present[0]] for name in pair if name not in index})
    misshapen = {name: (tuple(found), tuple(wanted)) for name, found, wanted in report["mismatched_keys"]}
    for name, like in model.state_dict().items():
        if entry := index.get(name):
            shape = _offloaded_shape(entry)
            misshapen |= {name: (shape, tuple(like.shape))} if shape != like.shape else {}
    return Loaded(model, set(report["missing_keys"]), set(report["unexpected_keys"]), misshapen)


def _offloaded_shape(entry: Mapping[str, Any]) -> tuple[int, ...]:
    if "shape" in entry:
        return tuple(entry["shape"])
    with safe_open(entry["safetensors_file"], "pt") as file:
        return tuple(file.get_slice(entry["weight_name"]).get_shape())


def _check_experts_agree(source: str, tensors: Mapping[str, Stored]) -> None:
    """Raises if a layer's experts differ in shape. transformers would fail to stack them, without naming one."""
    first: dict[str, str] = {}
    for name, stored in tensors.items():
        other = first.setdefault(re.sub(r"\.experts\.\d+\.", ".experts.N.", name), name)
        if stored.shape != tensors[other].shape:
            shapes = f"{name} is {list(stored.shape)}, but {other} is {list(tensors[other].shape)}"
            raise ValueError(f"the experts in {source} differ in shape: {shapes}")


def _check_fit(
    source: str, tensors: dict[str, Stored], model: Any, unmatched: list[str], misshapen: Mapping[str, tuple]
) -> None:
    if not (unmatched or misshapen):
        return
    if unmatched:
        problem = f"the weights in {source} are not those of a {type(model).__name__}: {unmatched[:4]}"
        problem += "; only one of config.json and the weights has these"
    else:
        name, (found, wanted) = min(misshapen.items())
        problem = f"{name} in {source} has the shape {list(found)}, but config.json calls for {list(wanted)}"
        problem += "; correct the config, or save the model again"
    if is_from_mlx(tensors):
        problem += ". MLX wrote them, in its own layout, so convert the checkpoint that they were made from"
    raise ValueError(problem)


def _is_loaded_whole(config: Any) -> bool:
    return any(each.other_configs and each.model_class in (config.architectures or ()) for each in ARCHITECTURES)


def _part_of(name: str, model: Any, tensors: Mapping[str, Stored]) -> str | None:
    config = model.config.get_text_config()
    layer = re.match(r"model\.(?:language_model\.)?layers\.(\d+)\.", name)
    if layer and (further := int(layer[1]) - config.num_hidden_layers) >= 0:  # DeepSeek and GLM number those on.
        is_declared = further < (getattr(config, "num_nextn_predict_layers", None) or 0)
        name = "mtp." if is_declared or f"{layer[0]}eh_proj.weight" in tensors else name
    return next((part for part, pattern in _OTHER_PARTS.items() if re.search(pattern, name)), None)
