"""Loads a file's multi-token-prediction layer, packed, when a draft first needs it."""

import functools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from torch_gguf.errors import GGUFError, naming
from torch_gguf.hf.architectures.prediction import OWN_ENDS, PREDICTING, one_layer_architecture, one_layer_config
from torch_gguf.hf.decoding.compile import CompiledGenerate
from torch_gguf.hf.decoding.prediction_layer import PredictionLayer
from torch_gguf.hf.fused import fuse
from torch_gguf.hf.loading.building import build
from torch_gguf.hf.loading.describing import Description, describe
from torch_gguf.hf.loading.dtype import keep_halves_mapped
from torch_gguf.hf.loading.opening import open_model_file
from torch_gguf.hf.loading.request import LoadRequest
from torch_gguf.nn import QuantLinear
from torch_gguf.nn.assembled import dense
from torch_gguf.tensor import GGUFTensor
from torch_gguf.tensor.packed import Precision


def offer_prediction_layer(model: Any, description: Description, precision: Precision) -> None:
    """Lets a model that generates draft with its file's prediction layer. It loads nothing yet."""
    has_layer = _first_prediction_layer(description.source_file.names) is not None
    if has_layer and description.architecture.name in PREDICTING:
        generate = vars(model).setdefault("generate", CompiledGenerate(model, warns=False, replays=False))
        path = description.path.absolute()
        generate.drafts.load_prediction_layer = functools.partial(load_prediction_layer, path, precision)


def load_prediction_layer(
    path: Path, precision: Precision, model: Any, own_file: Path | None = None
) -> PredictionLayer:
    """The first prediction layer for a model that came from `path`. It shares that model's embedding and head.

    Args:
        own_file: one that holds only the prediction layers, as llama.cpp's `mtp-*.gguf` do.
    """
    file = open_model_file(path, precision)
    source = file if own_file is None else open_model_file(own_file, precision)
    request = LoadRequest(path, dtype=model.dtype, precision=precision)
    description = describe(file, None, request)
    with naming(source.header.path):
        layer, name = _first_prediction_layer(source.tensors), file.architecture.name
        if layer is None or name not in PREDICTING or source.architecture.name != name:
            raise GGUFError(f"it has no prediction layers that torch_gguf can run for a {name} model")
        ends = {
            name: tensor for name, tensor in description.tensors.items() if name.startswith(("token_embd.", "output"))
        }
        tensors, inputs = _split(keep_halves_mapped(source.tensors, model.dtype, precision), layer)
        has_embedding, has_head = "token_embd.weight" in tensors, "output.weight" in tensors
        config = one_layer_config(file.architecture, description.config, f"blk.{layer}.ffn_gate_inp.weight" in tensors)
        config.tie_word_embeddings &= not has_head
        projection, *norms = _checked_inputs(inputs, config.hidden_size, getattr(config, "hc_count", 1), model)
    description = description._replace(
        architecture=one_layer_architecture(file.architecture, layer),
        config=config,
        tensors=ends | tensors,
        rotation=source.rotation._replace(is_tied=source.rotation.is_tied and not has_head),
        place=str(source.header.path),
    )
    own, _, is_packed = build(description, request)
    if precision == "fast" and is_packed:
        fuse(own)
    if not has_embedding:
        own.set_input_embeddings(model.get_input_embeddings())
    if not has_head:
        own.set_output_embeddings(model.get_output_embeddings())
    return PredictionLayer(own, projection, *norms).to(model.device)


def _first_prediction_layer(names: Iterable[str]) -> int | None:
    numbers = (name.split(".")[1] for name in names if name.endswith(".nextn.eh_proj.weight"))
    return min((int(number) for number in numbers if number.isdecimal()), default=None)


def _split(tensors: Mapping[str, Tensor], layer: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """A prediction layer's tensors in two groups: those of a one-layer model, and those that compute its input."""
    of_model, inputs, prefix = dict[str, Tensor](), dict[str, Tensor](), f"blk.{layer}."
    for name, tensor in tensors.items():
        stem, _, suffix = name.removeprefix(f"{prefix}nextn.").rpartition(".")
        if not name.startswith(f"{prefix}nextn."):
            of_model |= {name: tensor} if name.startswith(prefix) else {}
        elif stem in OWN_ENDS:
            of_model[f"{OWN_ENDS[stem]}.{suffix}"] = tensor
        else:
            inputs[f"{stem}.{suffix}"] = tensor
    return of_model, inputs


def _checked_inputs(
    inputs: dict[str, Tensor], width: int, streams: int, model: Any
) -> tuple[nn.Module, Tensor, Tensor]:
    sizes = {"eh_proj.weight": 2 * width * width, "enorm.weight": width, "hnorm.weight": streams * width}
    if wrong := [name for name, size in sizes.items() if name not in inputs or inputs[name].numel() != size]:
        raise GGUFError(f"its prediction layer's {wrong[0]!r} is missing, or does not fit a model of width {width}")
    weight, scale = inputs["eh_proj.weight"], inputs.get("eh_proj.scale")
    projection: nn.Module
    if isinstance(weight, GGUFTensor) and scale is None:
        projection = QuantLinear.from_weight(weight).to(model.dtype)
    else:
        projection = nn.Linear(2 * width, width, bias=False, device="meta")
        projection.load_state_dict({"weight": dense(weight, scale, model.dtype)}, assign=True)
    return (
        projection,
        dense(inputs["enorm.weight"], None, model.dtype),
        dense(inputs["hnorm.weight"], None, model.dtype),
    )
