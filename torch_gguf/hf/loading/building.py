"""The fourth step of a load: transformers builds the stock class, and takes the files' tensors as its weights."""

import copy
from typing import Any, NamedTuple

from transformers import PreTrainedModel

from torch_gguf.errors import GGUFError, naming
from torch_gguf.hf.architectures import model_class_of, projections
from torch_gguf.hf.loading.describing import Description
from torch_gguf.hf.loading.parameters import Weights
from torch_gguf.hf.loading.registration import PackedConfig
from torch_gguf.hf.loading.request import LoadRequest
from torch_gguf.internals.of_transformers import untie
from torch_gguf.nn.rotated import Rotated
from torch_gguf.tensor import GGUFTensor


class Built(NamedTuple):
    model: Any
    report: dict[str, Any]  # transformers' `output_loading_info`
    is_packed: bool  # whether any weight is


def build(description: Description, request: LoadRequest) -> Built:
    architecture, config, weights = description.architecture, description.config, weights_of(description, request)

    vars(config).pop("quantization_config", None)  # a config that was taken from another model brings its own
    if is_packed := any(isinstance(tensor, GGUFTensor) for tensor in weights.state.values()):
        config.quantization_config = vars(PackedConfig.of(weights.state, weights.replacements, request.precision))
    chosen: Any = request.model_class or model_class_of(architecture)
    is_own_class = chosen.__name__ == architecture.model_class
    model, report = chosen.from_pretrained(
        None,
        config=config,
        state_dict=weights.state,
        dtype=description.dtype,
        device_map=copy.copy(request.device_map),  # the quantizer may edit it
        output_loading_info=True,
        **{**(architecture.arguments if is_own_class else {}), **_options(description, request)},
    )

    with naming(description.place):
        lacking = sorted(name for name in report["missing_keys"] if is_own_class or not _is_of_new_head(model, name))
        if lacking:
            raise GGUFError(f"{chosen.__name__} needs weights that the file lacks: {lacking[:4]}")
        if is_own_class or architecture.adjusts_any_class:
            architecture.adjust(model)
        after_pooling = {name: description.tensors[name] for name in projections.TENSORS if name in description.tensors}
        projections.attach(model, after_pooling, request.dequantize)
    untie(model, weights.state)
    if description.rotation.is_tied:
        _tie_rotated_ends(model)
    return Built(model, report, is_packed)


def weights_of(description: Description, request: LoadRequest) -> Weights:
    architecture, config, dtype = description.architecture, description.config, description.dtype
    tensors = {name: tensor for name, tensor in description.tensors.items() if name not in projections.TENSORS}
    with naming(description.place):
        return Weights(architecture, config, tensors, dtype, request.dequantize, description.rotation)


def _tie_rotated_ends(model: PreTrainedModel) -> None:
    """transformers ties only parameters named `weight`, so it has placed the head and the embedding apart."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if isinstance(head, Rotated) and isinstance(embedding, Rotated) and head.weight.device == embedding.weight.device:
        head.parts[0].weight = embedding.parts[0].weight
        table = next(path for path, module in model.named_modules() if module is embedding)
        model.all_tied_weights_keys["lm_head.weight"] = f"{table}.weight"


def _options(description: Description, request: LoadRequest) -> dict[str, Any]:
    options = {"use_kernels": False} | description.options  # loading a local file should fetch no code from the Hub
    has_soft_cap = getattr(description.config, "attn_logit_softcapping", None)  # which sdpa would leave out
    if request.attn_implementation or has_soft_cap:
        options["attn_implementation"] = request.attn_implementation or "eager"
    return options


def _is_of_new_head(model: PreTrainedModel, name: str) -> bool:
    """Whether a parameter is of a head that is meant to be trained, such as a classifier. A language model's is not."""
    inner = f"{model.base_model_prefix}."
    is_outside = not name.startswith(inner) or name.startswith(f"{inner}pooler.")
    return is_outside and model.base_model is not model and model.get_output_embeddings() is None
