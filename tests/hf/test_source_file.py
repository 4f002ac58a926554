"""What a loaded model keeps of its file."""

import gc
import pickle

import pytest
from helpers.models import edited, tiny_file

import torch_gguf as tg
from torch_gguf.file.values import element_type_of, remember_type
from torch_gguf.hf.source_file import source_file_of

WORDS = [f"word {number}" for number in range(5001)] + ["\udcff"]  # The last is no valid UTF-8.
KEYS = {"general.tags": WORDS, "general.counts": remember_type(list(range(5003)), 2)}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return edited(tiny_file(tmp_path_factory.mktemp("model")), KEYS)


def test_a_model_holds_no_long_list_as_objects(path):
    model = tg.from_pretrained(path)
    gc.collect()
    held = [each for each in gc.get_objects() if issubclass(type(each), list) and len(each) == len(WORDS)]
    assert [each for each in held if each is not WORDS and each == WORDS] == []
    assert source_file_of(model).metadata["general.tags"] == WORDS


@pytest.mark.parametrize("is_pickled", [False, True])
def test_long_lists_are_saved_as_they_came(path, tmp_path, is_pickled):
    model = tg.from_pretrained(path)
    tg.save_model(pickle.loads(pickle.dumps(model)) if is_pickled else model, tmp_path / "again.gguf")
    saved = tg.GGUFFile(tmp_path / "again.gguf").metadata
    for key, value in KEYS.items():
        assert saved[key] == value and element_type_of(saved[key]) == element_type_of(value)
