"""What users stored with each release opens and gives the same outputs, and what they called is still there."""

import importlib
import inspect
import io
import json
import operator
import pickle
import pickletools
import re
import shutil
import subprocess
import sys
from unittest import mock

import peft
import pytest
import torch
from helpers.families import family_file
from helpers.models import exact, random_ids
from helpers.support import relative_error
from helpers.tuning import tuned

import torch_gguf as tg
from torch_gguf import pickling
from torch_gguf.cli import main
from torch_gguf.hf.calibration import fisher
from torch_gguf.hf.export import calibrated

IDS = torch.arange(3, 15)[None]
PICKLED_MODELS = ["llama_rope_llama3.pt", "mixtral.pt", "qwen3_5.pt", "deepseek_v3.pt"]
FUSED_MODELS = ["fused_gemma3.pt", "fused_qwen3_5.pt"]


@pytest.fixture(params=["ad01dfb", "e516407"])
def release(request, reference_data):
    return reference_data / "released" / request.param


def logits(model):
    with torch.no_grad():
        return model(IDS).logits


def base_of(path):
    """The model that the adapters and the state were made over."""
    return exact(path.parents[2] / "zoo/llama_tied/model.gguf")


def with_state(path):
    model = base_of(path)
    for weight in model.parameters():
        getattr(weight, "blocks", weight.data).zero_()
    model.load_state_dict(torch.load(path, weights_only=True))
    return logits(model)


def network(path):
    with torch.no_grad():
        layers = torch.nn.Sequential(torch.nn.Linear(256, 8), torch.nn.GELU(), torch.nn.Linear(8, 2))
        return tg.load_into(layers, path, precision="exact")(torch.ones(2, 256))


def exported_model(path):
    importlib.import_module("transformers.modeling_outputs")  # which tells torch the type of the result
    return torch.export.load(path).module()(input_ids=IDS, use_cache=False).logits


OPENERS = {
    **dict.fromkeys(("model.gguf", "shards", "folder"), lambda path: logits(exact(path))),
    "state_dict.pt": with_state,
    "lora.gguf": lambda path: logits(tg.load_adapter(base_of(path), path)),
    "adapter": lambda path: logits(peft.PeftModel.from_pretrained(base_of(path), path)),
    "network.gguf": network,
    "layer.pt2": lambda path: torch.export.load(path).module()(torch.ones(2, 256)),
    "fused.pt2": exported_model,
    "compiled.pt": lambda path: torch.load(path, weights_only=False).generate(IDS, max_new_tokens=1).float(),
    **dict.fromkeys(PICKLED_MODELS + FUSED_MODELS, lambda path: logits(torch.load(path, weights_only=False))),
}


def test_every_stored_file_gives_the_same_output(release):
    expected = torch.load(release / "expected.pt")
    assert {path.name for path in release.iterdir()} <= {*expected, "expected.pt", "surface.json", "base.gguf"}
    for name in sorted(expected.keys() - {"statistics"}):
        bound = 0.05 if "fused" in name else 1e-5  # Those round their activations, differently on each processor.
        assert relative_error(OPENERS[name](release / name), expected[name]) < bound, name


def test_stored_statistics_serve_as_new_ones_do(reference_data, tmp_path, monkeypatch):
    def used(name, *left_out):
        """The curvatures that error feedback is given."""
        folder = shutil.copytree(release / "statistics", tmp_path / name, ignore=shutil.ignore_patterns(*left_out))
        with mock.patch.object(calibrated, "_with_admm", wraps=calibrated._with_admm) as rounding:
            tg.save_model(model, tmp_path / f"{name}.gguf", preset="Q4_0", effort="high", statistics=folder)
        return [call.args[2] for call in rounding.call_args_list]

    release = reference_data / "released/e516407"
    model = exact(release / "base.gguf")
    measured = used("measured", "[0-9].safetensors")  # again, on the stored chunks, with other random gradients
    monkeypatch.setattr(fisher, "collect", None)
    pairs = list(zip(used("stored"), measured, strict=True))
    errors = [relative_error(old.columns, new.columns) for old, new in pairs]
    errors += [relative_error(old.row_weights(), new.row_weights()) for old, new in pairs]
    assert len(pairs) > 7 and torch.tensor(errors).median() < 0.25  # Outliers count for less than they did.


@pytest.mark.slow
def test_a_stored_model_opens_before_the_package_is_imported(release):
    script = "import sys, torch; torch.load(sys.argv[1], weights_only=False)"
    subprocess.run([sys.executable, "-c", script, release / "deepseek_v3.pt"], check=True)


def test_every_argument_and_flag_remains(release, capsys):
    for name, arguments in json.loads((release / "surface.json").read_bytes()).items():
        if name.startswith("torch-gguf "):
            with pytest.raises(SystemExit):
                main([name.split()[1], "--help"])
            assert set(arguments) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))
        else:
            present = inspect.signature(operator.attrgetter(name)(tg)).parameters
            assert [each for each in present if each in arguments] == arguments


@pytest.mark.parametrize("key", pickling._HOMES)
def test_every_key_leads_somewhere(key):
    assert callable(pickling._find(key))


@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss"])
def test_a_new_pickle_names_three_things_of_ours(tmp_path, family):
    model = tg.compile(tuned(tg.from_pretrained(family_file(tmp_path, family)), target_modules=["q_proj"]))
    model.generate(input_ids=random_ids(1, 4), max_new_tokens=4)
    data = pickle.dumps(model, protocol=2)
    names = {name for code, name, _ in pickletools.genops(data) if code.name == "GLOBAL" and "torch_gguf" in name}
    assert names == {"torch_gguf.pickling restore", "torch_gguf.nn QuantLinear", "torch_gguf.tensor.packed rebuild"}
    twin = pickle.loads(data)
    assert torch.equal(logits(twin), logits(model))
    assert torch.equal(logits(twin.merge_and_unload()), logits(model.merge_and_unload()))


def test_a_layer_opens_with_weights_only():
    layer = tg.QuantLinear(64, 4)
    torch.save(layer, file := io.BytesIO())
    with torch.serialization.safe_globals([tg.QuantLinear]):
        twin = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert torch.equal(twin.weight.blocks, layer.weight.blocks)


@pytest.mark.filterwarnings("error:this generation is not compiled")
def test_a_model_that_was_stored_compiled_still_replays_its_step(release, eager_calls):
    model = pickle.loads(pickle.dumps(torch.load(release / "compiled.pt", weights_only=False)))
    options = {"max_new_tokens": 12, "eos_token_id": None}
    tokens = model.generate(IDS, **options)
    assert eager_calls.count(model.lm_head) < 5
    assert torch.equal(tokens, model.generate(IDS, disable_compile=True, **options))
