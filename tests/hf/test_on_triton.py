"""Whole models on the Triton kernels: on a GPU, or on CPU tensors with TRITON_INTERPRET=1."""

import peft
import pytest
import torch
from helpers import gpu
from helpers.families import family_file, require_transformers
from helpers.generating import generate, load
from helpers.gpu import DEVICE
from helpers.models import random_ids
from helpers.support import relative_error
from safetensors.torch import load_file

import torch_gguf as tg
from torch_gguf.hf.architectures import architecture_of_file

gpu.skip_without_triton()
pytestmark = [*gpu.marks, pytest.mark.filterwarnings("error:this generation is not compiled")]

MODELS = ["llama_untied", "qwen3_5", "gemma3", "qwen3_moe"]
MODELS += ["deepseek_v3", "gemma2", "gemma4", "gpt_oss", "lfm2", "llama_bias", "mixtral", "phi3", "qwen3", "qwen3_next"]


def each_model(sample):
    """All but the first `sample` are exhaustive."""
    others = (pytest.param(name, marks=pytest.mark.exhaustive) for name in MODELS[sample:])
    return pytest.mark.parametrize("name", [*MODELS[:sample], *others])


# Of the largest logit. With `fast`, a float32 model's keys and values are float16.
TOLERANCE = {"exact": 1e-3, "fast": 3e-3}


@pytest.fixture(autouse=True)
def large_tiles():
    with gpu.with_large_tiles():
        yield


def from_zoo(reference_data, name, precision):
    """The model, a prompt, and the original model's logits."""
    path = reference_data / "zoo" / name / "model.gguf"
    require_transformers(architecture_of_file(tg.GGUFFile(path).metadata, tg.load_file(path)).since)
    expected = load_file(path.with_name("expected.safetensors"), DEVICE)
    return load(path, precision), expected["input_ids"][:1], expected["logits"][:1]


@each_model(sample=4)
@pytest.mark.parametrize("precision", ["fast", pytest.param("exact", marks=pytest.mark.exhaustive)])
def test_a_prompt_gives_the_original_models_logits(reference_data, name, precision):
    model, ids, expected = from_zoo(reference_data, name, precision)
    with torch.no_grad():
        assert (model(ids).logits - expected).abs().max() <= TOLERANCE[precision] * expected.abs().max()


@each_model(sample=2)
def test_a_graph_decodes_the_original_models_logits(reference_data, simulated_graphs, name):
    model, ids, expected = from_zoo(reference_data, name, "fast")
    follow = {"prefix_allowed_tokens_fn": lambda _, so_far: [int(ids[0, min(len(so_far), ids.shape[1] - 1)])]}
    logits = torch.stack(generate(tg.compile(model), ids[:, :6], tokens=4, **follow).logits, 1)
    assert (logits - expected[:, 5:9]).abs().max() <= TOLERANCE["fast"] * expected.abs().max()
    assert len(simulated_graphs) == 1


@pytest.mark.skipif(DEVICE == "cuda", reason="only a simulated graph lists its launches")
@pytest.mark.parametrize("prompt", [2, pytest.param(300, marks=pytest.mark.exhaustive)])
def test_the_launches_of_a_llama_layer(tmp_path, simulated_graphs, prompt):
    for layers in (1, 2):
        model = load(family_file(tmp_path, "llama", num_hidden_layers=layers), "fast", torch.bfloat16)
        generate(tg.compile(model), random_ids(1, prompt), tokens=4)
    one, two = (graph.launches() for graph in simulated_graphs)
    assert len(two) - len(one) == 8, two


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.exhaustive)], ids=str)
def test_an_adapter_gets_the_dense_models_gradients(tmp_path, dtype):
    path, ids, gradients = family_file(tmp_path, "llama", num_hidden_layers=1), random_ids(1, 9).to(DEVICE), []
    for base in (load(path, "fast", dtype), load(path, dequantize=True)):
        torch.manual_seed(0)
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))
        model(input_ids=ids, labels=ids).loss.backward()
        gradients.append(torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]))
    assert relative_error(*gradients) < (0.003 if dtype == torch.float32 else 0.05)
