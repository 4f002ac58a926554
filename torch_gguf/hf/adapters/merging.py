"""Merges an adapter into a model that is too large to hold dense."""

import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn

from torch_gguf.hf.adapters.peft_folder import untie
from torch_gguf.nn.assembled import Assembled
from torch_gguf.tensor import GGUFTensor


def merged(tuned: Any, scratch: Path) -> Any:
    """Merges a `PeftModel` layer by layer, and returns its base. Merged weights move to mapped files in `scratch`."""
    model = tuned.get_base_model()
    ends = [getattr(end, "token_adapter", end) for end in (model.get_output_embeddings(), model.get_input_embeddings())]
    if any(isinstance(end, BaseTunerLayer) for end in ends):  # In training, each end had only its own update.
        untie(*(end.get_base_layer() if isinstance(end, BaseTunerLayer) else end for end in ends))
    for layer in _tuner_layers(model):
        layer.merge()
        _move_to_disk(layer.get_base_layer(), scratch)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(already merged|tie_word_embeddings)", module="peft")
        model = tuned.merge_and_unload()  # for the modules and the tokens that were trained whole
    _tie_if_equal(model)
    return model


def _tuner_layers(module: nn.Module) -> Iterator[Any]:
    if isinstance(module, BaseTunerLayer):
        yield module
    if not isinstance(module, AuxiliaryTrainingWrapper):
        for child in module.children():
            yield from _tuner_layers(child)


def _move_to_disk(layer: nn.Module, scratch: Path) -> None:
    for weight in layer.parameters():
        if weight.dim() > 1 and weight.numel() and not isinstance(weight, GGUFTensor):
            with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as file:
                pass
            mapped = torch.from_file(file.name, shared=True, size=weight.numel(), dtype=weight.dtype)
            weight.data = mapped.view(weight.shape).copy_(weight.detach())


def _tie_if_equal(model: Any) -> None:
    """Ties the head to the embedding again if merging left them equal, so that a file holds the matrix once."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if head is None or any(
        isinstance(end, Assembled) or isinstance(end.weight, GGUFTensor) for end in (head, embedding)
    ):
        return
    if "lm_head.weight" in model.all_tied_weights_keys and torch.equal(head.weight, embedding.weight):
        head.weight, model.config.tie_word_embeddings = embedding.weight, True
