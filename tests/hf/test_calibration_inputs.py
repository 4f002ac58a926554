"""What a calibration is given besides the model: a data set, an old importance matrix, a folder of statistics."""

import json
import shutil
import struct

import pytest
import torch
from helpers.families import family_model
from helpers.generating import cache_of
from helpers.models import TEXTS, byte_level_tokenizer, run_llama_cpp, tiny_model
from helpers.support import relative_error

import torch_gguf as tg
from torch_gguf.cli.arguments import read_text
from torch_gguf.hf.calibration import corpus, sampling
from torch_gguf.hf.calibration.statistics import Statistics

FIRST, SECOND = 'Say "naïve"\n\t{twice}', "中文\u2028🦙"
LAYOUTS = {
    "text": [{"id": "a", "text": FIRST, "meta": {"url": "b"}}, {"id": "b", "text": None}, {"text": SECOND}],
    "alpaca": [{"output": SECOND, "input": "", "instruction": FIRST}],
    "messages": [{"messages": [{"role": "user", "content": FIRST}, {"content": [{"type": "text", "text": SECOND}]}]}],
    "sharegpt": [{"conversations": [{"from": "human", "value": FIRST}, {"from": "gpt", "value": SECOND}]}],
    "any one field": [{"n": 1, "poem": FIRST}, {"poem": SECOND}],
    "wrapped": [{"data": [{"text": FIRST}, {"text": SECOND}]}],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_data_set_gives_its_text(tmp_path, layout):
    lines = "".join(json.dumps(record, ensure_ascii=layout == "text") + "\r\n\r\n" for record in LAYOUTS[layout])
    for name, contents in {"a.jsonl": lines, "a.txt": lines, "a.JSON": json.dumps(LAYOUTS[layout], indent=1)}.items():
        (tmp_path / name).write_bytes(contents.encode("utf-8-sig"))
        assert read_text(tmp_path / name) == f"{FIRST}\n\n{SECOND}"


@pytest.mark.parametrize("text", ['"Quoted."', "1984", '{"text": "a"} and prose', '{"a": 1}', "[]", "[1] A note"])
def test_plain_text_stays_as_it_is(tmp_path, text):
    (tmp_path / "a.txt").write_text(text, "utf-8")
    assert read_text(tmp_path / "a.txt") == text


@pytest.mark.parametrize(
    ("line", "cause"), [('{"text": "cut', "not JSON from line 2"), ('{"a": "b", "c": "d"}', "line 2")]
)
def test_a_faulty_record_is_named(tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "a"}}\n{line}', "utf-8")
    with pytest.raises(ValueError, match=cause):
        read_text(tmp_path / "a.jsonl")


def test_llama_imatrix_gives_the_same_in_its_old_form(tmp_path):
    model = tg.save_model(family_model("qwen3_moe"), tmp_path / "a.gguf", byte_level_tokenizer())
    (tmp_path / "text").write_text("\n".join(TEXTS) * 2, "utf-8")
    options = ["-m", model, "-f", tmp_path / "text", "-c", 64, "-b", 64, "--chunks", 2, "--no-ppl", "-t", 1]
    for form in "dat", "gguf":
        run_llama_cpp("llama-imatrix", *options, "-o", tmp_path / f"imatrix.{form}", "--output-format", form)
    shapes = {name: torch.Size(info.shape) for name, info in tg.GGUFFile(model).tensors.items()}
    old, new = (tg.Importance.load(tmp_path / f"imatrix.{form}").of_tensors(shapes) for form in ("dat", "gguf"))
    assert old.keys() == new.keys() and all(relative_error(old[name], new[name]) < 1e-6 for name in new)
    tg.Importance.load(tmp_path / "imatrix.dat").save(tmp_path / "copy.gguf")
    run_llama_cpp("llama-quantize", "--imatrix", tmp_path / "copy.gguf", model, tmp_path / "b.gguf", "Q4_0", 1)


def old_matrix(*entries):
    parts = (struct.pack(f"<i{len(n)}s2i{len(v)}f", len(n), n.encode(), calls, len(v), *v) for n, calls, v in entries)
    return struct.pack("<i", len(entries)) + b"".join(parts)


def test_the_oldest_matrices_have_no_count_and_an_entry_for_each_expert(tmp_path):
    entries = ("a", 0, [1, 2]), ("blk.0.ffn_up.1.weight", 2, [6, 8]), ("blk.0.ffn_up.0.weight", 4, [4, 8])
    (tmp_path / "a.dat").write_bytes(old_matrix(*entries))
    shapes = {"a": torch.Size([5, 2]), "blk.0.ffn_up_exps.weight": torch.Size([2, 5, 2])}
    found = tg.Importance.load(tmp_path / "a.dat").of_tensors(shapes)
    assert [each.tolist() for each in found.values()] == [[1, 2], [[1, 2], [3, 4]]]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not an importance matrix"),
        (b"Some text, given by mistake.", "not an importance matrix"),
        (old_matrix(("a", 1, [1, 2]))[:-1], "cut short"),
        (old_matrix(("a", 1, [1, float("nan")])), "not finite"),
        (old_matrix(("blk.0.ffn_up.1.weight", 1, [1])), "lacks an expert"),
    ],
    ids=range(5),
)
def test_a_damaged_old_matrix_is_refused(tmp_path, data, cause):
    (tmp_path / "a.dat").write_bytes(data)
    with pytest.raises(tg.GGUFError, match=rf"a\.dat: .*{cause}"):
        tg.Importance.load(tmp_path / "a.dat")


def test_statistics_are_refused_under_another_config(tmp_path):
    def save(**settings):
        model = tiny_model(max_position_embeddings=64, num_hidden_layers=1, **settings)
        tg.save_model(model, tmp_path / "a.gguf", None, "Q4_0", effort="high", statistics=tmp_path / "kept")

    save()
    with pytest.raises(ValueError, match=r"another config.*rope\.freq_base.*new folder"):
        save(rope_parameters={"rope_type": "default", "rope_theta": 10.0})


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_without_the_text_leaves_its_folder_as_good(tmp_path, monkeypatch, version):
    monkeypatch.setattr(corpus, "_MOST_TOKENS", 192)
    model, tokenizer, text = tiny_model(max_position_embeddings=64), byte_level_tokenizer(), "\n".join(TEXTS) * 3

    def chunks(folder, text, turn):
        return corpus.kept_corpus(Statistics(tmp_path / folder, "weights", text), model, tokenizer, text, turn)

    chunks("a", text, 0)
    if version == 1:
        (tmp_path / "a/excerpts.safetensors").unlink()
        (tmp_path / "a/manifest.json").write_text(json.dumps({"version": 1, "model": "weights", "text": text}))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    without, expected = chunks("a", None, 1), chunks("b", text, 1)
    assert torch.equal(chunks("a", text, 1), expected) and torch.equal(without, expected) == (version == 2)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox"])
@torch.no_grad()
def test_sampling_foresees_the_size_of_its_cache(family):
    model = family_model(family)
    (cache,) = cache_of(model(torch.tensor([[5]]), use_cache=True)).values()
    halves = sum(layer.keys.numel() + layer.values.numel() for layer in cache.layers)
    assert sampling._cache_bytes_per_token(model.config) == 2 * halves
