"""The survey that a model keeps from one generation to the next."""

import gc
import weakref

import pytest
import torch
from helpers.families import family_file
from helpers.generating import KINDS, load
from torch import nn

from torch_gguf.hf.decoding.survey import Survey


def surveyed(folder, family="llama"):
    model = load(family_file(folder, family), "fast")
    return model, Survey(model).as_idle()


@pytest.mark.parametrize("family", KINDS)
def test_an_unchanged_model_resumes_its_survey(tmp_path, family):
    model, idle = surveyed(tmp_path, family)
    resumed, new = idle.resume(model), Survey(model)
    assert resumed.description == new.description and resumed.storages == new.storages and resumed.is_current()
    model.get_input_embeddings().train()
    assert not resumed.is_current()


CHANGES = {
    "a new weight": lambda layer: setattr(layer.input_layernorm, "weight", nn.Parameter(layer.input_layernorm.weight)),
    "a view": lambda layer: setattr(weight := layer.input_layernorm.weight, "data", weight.data[:-1]),
    "a first buffer": lambda layer: layer.mlp.register_buffer("extra", torch.zeros(1)),
    "a removed module": lambda layer: delattr(layer, "mlp"),
    "another kind of module": lambda layer: setattr(layer, "mlp", nn.Identity()),
    "a hook without an id": lambda layer: layer._forward_hooks.update({-1: print}),
    "a forward": lambda layer: setattr(layer, "forward", print),
    "a setting": lambda layer: setattr(layer.self_attn.config, "attention_dropout", 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_does_not(tmp_path, change):
    model, idle = surveyed(tmp_path)
    CHANGES[change](model.model.layers[1])
    assert idle.resume(model) is None


def test_another_model_does_not(tmp_path):
    (_, idle), (other, _) = surveyed(tmp_path), surveyed(tmp_path)
    assert idle.resume(other) is None


def test_it_keeps_no_part_alive(tmp_path):
    model, idle = surveyed(tmp_path)
    layer = model.model.layers[1]
    parts = layer, layer.input_layernorm.weight.untyped_storage(), layer.mlp.up_proj.weight.blocks, model
    references = list(map(weakref.ref, parts))
    del model, layer, parts
    gc.collect()
    assert idle and [reference() for reference in references] == [None] * 4
