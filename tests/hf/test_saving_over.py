"""Saving over an earlier save leaves one whole model, or none that loads."""

import os

import pytest
import torch
from helpers.models import exact, run_llama_cpp, tiny_file

import torch_gguf as tg
from torch_gguf.cli import main
from torch_gguf.file import writer

WHOLE, FEW, MANY = None, 100_000, 20_000


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    path = tiny_file(tmp_path_factory.mktemp("model"))
    old, new = exact(path), exact(path)
    for name, parameter in new.named_parameters():
        if "norm" in name:
            parameter.data.mul_(1.5)
    return old, new


def holds(path, model):
    return all(torch.equal(a, b) for a, b in zip(norms(exact(path, dtype=torch.float32)), norms(model), strict=True))


def norms(model):
    return [parameter for name, parameter in model.named_parameters() if "norm" in name]


def failing_rename(monkeypatch, number, error):
    replace, calls = os.replace, []

    def counted(*paths):
        calls.append(paths)
        if len(calls) == number:
            raise error
        replace(*paths)

    monkeypatch.setattr(os, "replace", counted)


def test_ctrl_c_among_the_renames_lets_them_finish(models, tmp_path, monkeypatch):
    first = tg.save_model(models[0], tmp_path / "m.gguf", max_shard_size=MANY)
    failing_rename(monkeypatch, 3, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        tg.save_model(models[1], tmp_path / "m.gguf", max_shard_size=MANY)
    assert holds(first, models[1])


@pytest.mark.parametrize("old_has_digest", [True, False])
def test_a_mix_of_two_saves_does_not_load(models, tmp_path, monkeypatch, old_has_digest):
    with monkeypatch.context() as patch:
        if not old_has_digest:
            patch.setattr(writer, "DIGEST_KEY", "general.description")
        first = tg.save_model(models[0], tmp_path / "m.gguf", max_shard_size=MANY)
    failing_rename(monkeypatch, 3, PermissionError())
    with pytest.raises(PermissionError):
        tg.save_model(models[1], tmp_path / "m.gguf", max_shard_size=MANY)
    with pytest.raises(tg.GGUFError, match="from another save"):
        exact(first)
    assert not list(tmp_path.glob(".*"))


def test_the_same_model_gives_the_same_shards(models, tmp_path):
    a, b = (tg.save_model(models[0], tmp_path / name, max_shard_size=FEW) for name in ("a.gguf", "b.gguf"))
    assert a.read_bytes() == b.read_bytes()


def test_llama_cpp_may_merge_our_shards_and_split_them_again(models, tmp_path):
    first = tg.save_model(models[0], tmp_path / "m.gguf", max_shard_size=MANY)
    run_llama_cpp("llama-gguf-split", "--merge", first, tmp_path / "whole.gguf")
    run_llama_cpp("llama-gguf-split", "--split-max-tensors", 8, tmp_path / "whole.gguf", tmp_path / "again")
    assert holds(next(tmp_path.glob("again-*")), models[0])


@pytest.mark.parametrize("by_returned_path", [False, True])
@pytest.mark.parametrize("before, after", [(WHOLE, FEW), (FEW, WHOLE), (FEW, MANY), (MANY, FEW), (FEW, FEW)])
def test_no_stale_model_is_left(models, tmp_path, before, after, by_returned_path):
    others = {tmp_path / "m2.gguf", tmp_path / "m-Q4-00001-of-00002.gguf"}
    for other in others:
        other.write_text("not ours")
    first = tg.save_model(models[0], tmp_path / "m.gguf", max_shard_size=before)
    again = tg.save_model(models[1], first if by_returned_path else tmp_path / "m.gguf", max_shard_size=after)
    assert holds(again, models[1]) and (before != after or again == first)
    assert set(tmp_path.iterdir()) == others | {shard.path for shard in tg.GGUFFile(again)._shards}


def test_convert_keeps_the_shards_that_are_its_input(models, tmp_path):
    first = tg.save_model(models[0], tmp_path / "m.gguf", max_shard_size=FEW)
    assert main(["convert", str(first), str(tmp_path / "m.gguf"), "--preset", "F16"]) == 0
    assert holds(first, models[0]) and holds(tmp_path / "m.gguf", models[0])
