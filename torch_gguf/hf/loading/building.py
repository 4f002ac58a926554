"""The fourth step of a load: transformers builds the stock class, and takes the files' tensors as its weights."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.modeling_utils import local_torch_dtype

from torch_gguf.errors import GGUFError, naming
from torch_gguf.hf.architectures import model_class_of, projections
from torch_gguf.hf.loading.describing import Description
from torch_gguf.hf.loading.devices import check_tensor_parallel
from torch_gguf.hf.loading.dtype import is_quantized
from torch_gguf.hf.loading.parameters import Weights
from torch_gguf.hf.loading.registration import PackedConfig
from torch_gguf.hf.loading.request import LoadRequest
from torch_gguf.internals.of_transformers import mark_initialized, untie
from torch_gguf.nn.installing import install
from torch_gguf.nn.rotated import Rotated
from torch_gguf.tensor import GGUFTensor


class Built(NamedTuple):
    model: Any
    report: dict[str, Any]  # transformers' `output_loading_info`
    is_packed: bool  # whether any weight is


def build(description: Description, request: LoadRequest) -> Built:
    architecture, config = description.architecture, description.config
    chosen: Any = request.model_class or model_class_of(architecture)
    is_own_class = chosen.__name__ == architecture.model_class
    is_packed = not request.dequantize and is_quantized(_of_model(description))

    vars(config).pop("quantization_config", None)  # a config that was taken from another model brings its own
    if is_packed:
        config.quantization_config = vars(PackedConfig(formats=[], precision=request.precision))
    state: dict[str, Tensor] = {}
    with _filling(state, chosen, description, request) as loader:
        model, report = loader.from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=description.dtype,
            device_map=copy.copy(request.device_map),  # the quantizer may edit it
            output_loading_info=True,
            **{**(architecture.arguments if is_own_class else {}), **_options(description, request)},
        )
    if is_packed:
        formats = {weight.format.name for weight in state.values() if isinstance(weight, GGUFTensor)}
        model.config.quantization_config.formats = sorted(formats)

    with naming(description.place):
        lacking = sorted(name for name in report["missing_keys"] if is_own_class or not _is_of_new_head(model, name))
        if lacking:
            raise GGUFError(f"{chosen.__name__} needs weights that the file lacks: {lacking[:4]}")
        if is_own_class or architecture.adjusts_any_class:
            architecture.adjust(model)
        after_pooling = {name: description.tensors[name] for name in projections.TENSORS if name in description.tensors}
        projections.attach(model, after_pooling, request.dequantize)
    untie(model, state)
    if description.rotation.is_tied:
        _tie_rotated_ends(model)
    return Built(model, report, is_packed)


def weights_of(description: Description, request: LoadRequest, empty: PreTrainedModel | None = None) -> Weights:
    architecture, config, dtype = description.architecture, description.config, description.dtype
    with naming(description.place):
        tensors = _of_model(description)
        return Weights(architecture, config, tensors, dtype, request.dequantize, description.rotation, empty)


def _of_model(description: Description) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in description.tensors.items() if name not in projections.TENSORS}


@contextlib.contextmanager
def _filling(state: dict[str, Tensor], chosen: Any, description: Description, request: LoadRequest) -> Iterator[Any]:
    """A subclass whose `from_pretrained` builds a plain `chosen`, and then finds the file's weights in `state`.

    Matching the file's tensors needs the empty model, and transformers offers no hook between building and loading it.
    """
    architecture, usual_dtype = description.architecture, torch.get_default_dtype()
    # The file's table does not describe another class, and ZeRO-3 shards a dense model as it is built.
    is_described = chosen is model_class_of(architecture) and not is_deepspeed_zero3_enabled()
    early = None if is_described else weights_of(description, request)

    def weights_for(empty: PreTrainedModel | None) -> Weights:
        with torch.device("cpu"), local_torch_dtype(usual_dtype):  # transformers has set others, to build the model
            return early or weights_of(description, request, empty)

    def construct(cls: type, config: Any, **arguments: Any) -> PreTrainedModel:
        try:
            model = chosen(config, **arguments)
        except Exception:
            weights_for(None)  # which raises if the file is at fault, and not the caller's options
            raise
        weights = weights_for(model if arguments == architecture.arguments else None)
        state.update(weights.state)
        _prepare(model, weights)
        return model

    loader: Any = type(chosen.__name__, (chosen,), {"__new__": construct, "__module__": chosen.__module__})
    try:
        yield loader
    finally:
        del loader.__new__  # A class lives until a full collection, and would keep every tensor of the load.


def _prepare(model: PreTrainedModel, weights: Weights) -> None:
    """Gives an empty model the packed modules and parameters, so that transformers sizes and places them as such."""
    if not hasattr(model.config, "quantization_config"):
        return
    check_tensor_parallel(model, functools.partial(_find, model, named=weights.state), weights.replacements)
    untie(model, [*weights.state, *(f"{path}.weight" for path in weights.replacements)])
    for path, _ in list(model.named_modules()):
        if (module := _find(model, path, weights.replacements)) is not None:
            for part in module.modules():
                mark_initialized(part)
            model.set_submodule(path, module)
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        weight = _find(model, model.all_tied_weights_keys.get(name, name), weights.state)
        if isinstance(weight, GGUFTensor):
            install(model, name, nn.Parameter(weight.to("meta", parameter.dtype), requires_grad=False))


def _find(model: PreTrainedModel, name: str, named: Mapping[str, Any]) -> Any:
    """Looks a name up with or without the base model's prefix, since the caller may choose a class without a head."""
    prefix = f"{model.base_model_prefix}."
    return next((named[each] for each in (name, prefix + name, name.removeprefix(prefix)) if each in named), None)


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
