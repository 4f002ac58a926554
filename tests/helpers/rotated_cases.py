"""The kinds of rotated models that the tests go through."""

import pytest
import torch

import torch_gguf as tg
from helpers.families import output
from helpers.models import random_ids
from helpers.support import relative_error

IDS = random_ids(1, 12)
KEY = "prism.hadamard."
TIED = {"tie_word_embeddings": True}
is_new = pytest.mark.filterwarnings("ignore:the file is rotated", "ignore:.*quantized already")
exhaustive = pytest.mark.exhaustive

# A family, the changes to its config, and how its file is rotated.
CASES = {
    "llama": ("llama", {}, {"embedding": True}),
    "tied": ("qwen3", TIED, {"embedding": True}),
    "experts": ("qwen3_moe", {}, {"signs": False}),
    "grouped": ("qwen3_5", {}, {"grouped": True}),
    "tiled": ("qwen3_5_moe", {}, {"block": 16}),
    "in parts": ("qwen3_next", {}, {}),
    "some": ("qwen3_next", {}, {"only": "attn_(qkv|k)\\b|up_exps|shexp"}),
    "mixtral": ("mixtral", {}, {"block": 4}),
}


def each_case(*quick):
    return pytest.mark.parametrize("case", [pytest.param(c, marks=() if c in quick else exhaustive) for c in CASES])


def distance(model, other):
    return relative_error(output(model, IDS), output(other, IDS))


def assert_same_file(path, other):
    assert tg.GGUFFile(path).metadata == tg.GGUFFile(other).metadata
    ours, theirs = tg.load_file(path), tg.load_file(other)
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert torch.equal(*(getattr(each, "blocks", each) for each in (tensor, theirs[name]))), name
