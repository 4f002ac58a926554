"""Opens what `torch-gguf convert` was given, without holding its weights in memory."""

import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from transformers import AutoConfig, PreTrainedModel, PreTrainedTokenizerFast

from torch_gguf.hf.architectures import ARCHITECTURES, architecture_of_config, model_class_of
from torch_gguf.hf.architectures.projectors import projector_of_config
from torch_gguf.hf.architectures.sisters import as_saved, is_sister
from torch_gguf.hf.export.side_files import add_pooling, image_settings, pooling_of, processor_template
from torch_gguf.hf.export.small_floats import open_small_floats
from torch_gguf.hf.tokenizer.export import checkpoint_tokenizer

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


@contextlib.contextmanager
def _unreported() -> Iterator[None]:
    """The libraries would log the offloading and the unused weights, which are judged here."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


@_unreported()
def open_checkpoint(source: str, scratch: Path) -> Checkpoint:
    """The weights that transformers joins go to `scratch`."""
    whole = AutoConfig.from_pretrained(source, trust_remote_code=False)
    # Only transformers' own loader knows where checkpoints keep the towers.
    has_towers = bool(projector_of_config(whole)) and (is_sister(whole) or not hasattr(whole, "quantization_config"))
    is_whole = has_towers or is_sister(whole) or _is_loaded_whole(whole)
    config: Any = whole if is_whole else getattr(whole, "text_config", None) or whole
    model_class: Any
    arguments: dict[str, Any]
    if has_towers:
        model_class, arguments = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(whole)], {}
    elif is_sister(whole):
        model_class, arguments = getattr(transformers, (whole.architectures or ["AutoModel"])[0]), {}
    else:
        architecture = architecture_of_config(config)
        model_class, arguments = model_class_of(architecture), dict(architecture.arguments)
    tokenizer, pooling = checkpoint_tokenizer(source), pooling_of(source)
    templates = [tokenizer.chat_template, processor_template(source)]  # Often only the second knows images.
    tokenizer.chat_template = next(filter(None, templates[:: -1 if has_towers else 1]), None)

    renames = {} if config is whole else _TEXT_MODEL
    if quantization := vars(whole).pop("quantization_config", None):
        model, missing, unused = open_small_floats(source, model_class, config, quantization, renames)
    else:
        model, report = model_class.from_pretrained(
            source,
            config=config,
            dtype="auto",
            device_map={"": "disk"},
            offload_folder=scratch,
            key_mapping=renames or None,
            use_kernels=False,
            output_loading_info=True,
            **arguments,
        )
        missing, unused = set(report["missing_keys"]), set(report["unexpected_keys"])
    if pooling and missing == {"lm_head.weight"}:  # An embedding model has no use for it.
        model.lm_head, missing = model.get_input_embeddings(), set()
    missing = {name for name in missing if not name.startswith("pooler.")}
    if has_towers and (absent := {name for name in missing if _part_of(name, model) in _TOWERS}):
        model, missing, has_towers = as_saved(model)[1], missing - absent, False
    parts = {name: _part_of(name, model) for name in unused}
    if unmatched := sorted({*missing, *(name for name, part in parts.items() if part is None)}):
        raise ValueError(f"the weights in {source} are not those of a {type(model).__name__}: {unmatched[:4]}")
    if pooling:
        add_pooling(model, source, pooling)
    towers = [_TOWERS[0]] * (hasattr(whole, "vision_config") and not has_towers)
    left_out = sorted(set(filter(None, [*parts.values(), *towers])))
    return Checkpoint(model, tokenizer, left_out, image_settings(source) if has_towers else {})


@_unreported()
def load_original(source: str, device: str) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
    """A causal checkpoint as transformers runs it in float32, and its tokenizer."""
    options = {"dtype": "float32", "device_map": device, "trust_remote_code": False, "use_kernels": False}
    return transformers.AutoModelForCausalLM.from_pretrained(source, **options), checkpoint_tokenizer(source)


def _is_loaded_whole(config: Any) -> bool:
    return any(each.other_configs and each.model_class in (config.architectures or ()) for each in ARCHITECTURES)


def _part_of(name: str, model: Any) -> str | None:
    layer = re.match(r"model\.layers\.(\d+)\.", name)
    if layer and int(layer[1]) >= model.config.get_text_config().num_hidden_layers:
        name = "mtp."  # DeepSeek and GLM number them with the rest.
    return next((part for part, pattern in _OTHER_PARTS.items() if re.search(pattern, name)), None)
