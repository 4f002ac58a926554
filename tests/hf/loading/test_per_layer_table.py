"""A per-layer embedding in a file of its own, or in FP8, and Qwen4's other class."""

import copy
import shutil

import pytest
import torch
import transformers
from helpers import generating
from helpers.families import QWEN4_EXP, family_file, family_model, output
from helpers.hub import mock_hub
from helpers.llama_cpp import llama_output
from helpers.models import byte_level_tokenizer, edited, exact, random_ids, randomized
from helpers.released import released_model
from helpers.support import relative_error

import torch_gguf as tg
from torch_gguf.cli import main
from torch_gguf.hf.architectures import architecture_of_config
from torch_gguf.hf.loading.config import write_config
from torch_gguf.hf.loading.parameters import plan
from torch_gguf.hf.loading.pipeline import load_config
from torch_gguf.nn.assembled import dense

TABLE, IDS = "per_layer_token_embd.weight", random_ids(1, 12)


def apart(path, folder, model="no-ple-m-Q8_0.gguf", table="ple-m-Q8_0.gguf"):
    """The two files that llama.cpp's converter writes with `--no-ple` and `--ple-only`."""
    tensors, metadata = tg.load_file(path), tg.GGUFFile(path).metadata
    folder.mkdir(exist_ok=True)
    keys = {key: value for key, value in metadata.items() if not key.startswith("tokenizer.")}
    tg.save_file({TABLE: tensors.pop(TABLE)}, folder / table, keys)
    tg.save_file(tensors, folder / model, metadata)
    return folder / model, folder / table


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return family_file(tmp_path_factory.mktemp("whole"), "qwen4_exp")


def assert_same_model(model, path):
    assert torch.equal(output(model, IDS), output(exact(path), IDS))


@pytest.mark.parametrize(
    ("family", "names"),
    [("qwen4_exp", ()), ("gemma4", ("m-no-ple.gguf", "m-ple.gguf"))],
)
def test_it_is_found_beside_the_model_and_saved_with_it(family, names, tmp_path):
    model, table = apart(whole := family_file(tmp_path, family), tmp_path / "apart", *names)
    assert_same_model(loaded := exact(model.parent), whole)
    assert load_config(model).to_dict() | {"_name_or_path": ""} == load_config(whole).to_dict() | {"_name_or_path": ""}
    assert_same_model(exact(tg.save_model(loaded, tmp_path / "again.gguf", torch_only=True)), whole)
    assert main(["convert", str(model), str(table), "--torch-only"]) == 1 and [*tg.GGUFFile(table).tensors] == [TABLE]


@pytest.mark.slow
def test_on_the_hub_it_is_checked_and_then_downloaded(whole, tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in apart(whole, tmp_path / "apart")}
    with mock_hub({"main": files, "alone": dict([*files.items()][:1])}, tmp_path, monkeypatch) as hub:
        with pytest.raises(tg.GGUFError, match="org/repo holds none"):
            exact("org/repo", revision="alone")
        assert not hub.downloads
        assert_same_model(exact("org/repo:Q8_0"), whole)
        assert hub.downloads == [*files]
    assert_same_model(exact("org/repo:Q8_0", local_files_only=True), whole)


def test_naming_one_settles_a_doubt_or_replaces_the_models_own(whole, tmp_path):
    model, table = apart(whole, tmp_path, "m.gguf", "ple-a.gguf")
    other = edited(table, tensors={TABLE: -tg.load_file(table)[TABLE].dequantize()}, name="ple-b.gguf")
    with pytest.raises(tg.GGUFError, match=r"several: ple-a\.gguf, ple-b\.gguf"):
        exact(model)
    assert_same_model(exact(model, ple="ple-a.gguf"), whole)
    assert relative_error(output(exact(whole, ple=other), IDS), output(exact(whole), IDS)) > 0.01
    with pytest.raises(tg.GGUFError, match="this is no per-layer embedding"):
        exact(model, ple=shutil.copy(whole, tmp_path / "whole.gguf"))


def with_scale(path, format):
    """The file with a scale beside its table, and a twin with the product."""
    values = 1000 * dense(tg.load_file(path)[TABLE], None, torch.float32)
    table = values.to(torch.float8_e4m3fn) if format == "F8_E4M3" else tg.quantize(values, format)
    scaled = edited(path, tensors={TABLE: table, "per_layer_token_embd.scale": torch.tensor([1e-3])})
    return scaled, edited(path, tensors={TABLE: dense(table, None, torch.float32) * 1e-3}, name="dense.gguf")


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*packed form")
@pytest.mark.parametrize("format", ["F8_E4M3", "Q4_0"])
def test_a_scaled_table_stays_as_small_as_in_the_file(whole, format, tmp_path, eager_calls):
    scaled, product = with_scale(whole, format)
    model, expected = exact(scaled), output(exact(product), IDS)
    assert relative_error(output(model, IDS), expected) < 1e-5
    table = model.to(torch.float64).model.layers[0].ple.ple_embedding.ngram_embedding
    assert table.parts[0].weight.nbytes == tg.GGUFFile(scaled).tensors[TABLE].nbytes
    again = tg.save_model(exact(scaled), tmp_path / "a.gguf", torch_only=True)
    assert tg.GGUFFile(again).tensors[TABLE].format.name == format
    assert_same_model(exact(again), scaled)
    assert relative_error(output(exact(scaled).dequantize(), IDS), expected) < 1e-4
    generating.assert_replays_like_eager(generating.load(scaled, "fast"), eager_calls, "fast")


@pytest.mark.slow
def test_llama_cpp_scales_the_table_alike(tmp_path):
    whole = tg.save_model(released_model("Qwen4"), tmp_path / "a.gguf", byte_level_tokenizer(), "F32")
    path = with_scale(whole, "F8_E4M3")[0]
    assert relative_error(llama_output(path, IDS), output(exact(path), IDS)) < 0.002


def test_the_class_for_qwen4s_experts_is_saved_as_the_experimental_one(tmp_path):
    vocabulary = {"vocab_size": family_model("qwen4_exp").config.vocab_size}  # which skips on an older transformers
    model = randomized(transformers.Qwen4MoeForCausalLM(transformers.Qwen4MoeTextConfig(**QWEN4_EXP | vocabulary)))
    path = tg.save_model(model, tmp_path / "a.gguf", preset="F32", torch_only=True)
    assert relative_error(output(exact(path), IDS), output(model, IDS)) < 1e-4


def test_the_released_tables_keys_are_written_without_its_memory():
    sizes = {"vocab_size": 248_320, "ngram_vocab_size_base": 20_000_000, "heads_per_ngram": 8, "ple_embed_dim": 2560}
    config = copy.deepcopy(family_model("qwen4_exp").config)
    config.update(sizes | {"seed": 1234})
    tensors = plan(architecture := architecture_of_config(config), config, ()).wanted
    keys = write_config(architecture, config, tensors)[0]
    # As other readers of Qwen3.8-Flash-Next's files report them.
    assert tensors[TABLE].shape == (320_001_536, 160) and keys["qwen4exp.ple.head_offsets"][-1] == 300_001_275
    assert keys["qwen4exp.ple.layer_multipliers"] == [23703573157769, 20109073645365, 8052911324071]
