"""The oldest releases that the code accepts are those that pip is told of."""

import tomllib
from pathlib import Path

import peft
import pytest
from helpers.models import exact, tiny_file

from torch_gguf.versions import OLDEST


def test_each_extra_names_the_oldest_release():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
    for package, version in OLDEST.items():
        assert project["optional-dependencies"][package] == [f"{package}>={version}"]


def test_an_old_peft_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(peft, "__version__", "0.18.1")
    with pytest.raises(ImportError, match=r"needs peft \S+ or later, but 0\.18\.1 is installed"):
        peft.get_peft_model(exact(tiny_file(tmp_path)), peft.LoraConfig(target_modules=["q_proj"]))
