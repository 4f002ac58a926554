"""Whole models on the kernels of Triton or Metal, on a GPU or under an emulator."""

from unittest import mock

import peft
import pytest
import torch
from helpers import gpu, metal
from helpers.families import family_file, require_transformers
from helpers.generating import cache_of, generate, load
from helpers.gpu import DEVICE
from helpers.models import random_ids
from helpers.support import relative_error
from helpers.tuning import tuned
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import torch_gguf as tg
from torch_gguf.backends import selection
from torch_gguf.hf.architectures import architecture_of_file
from torch_gguf.hf.fused import logits as head_logits
from torch_gguf.ops import dispatch

gpu.skip_without_gpu()
pytestmark = [*gpu.marks, pytest.mark.filterwarnings("error:this generation is not compiled")]

MODELS = ["llama_untied", "qwen3_5", "gemma3", "qwen3_moe"]
MODELS += ["deepseek_v3", "gemma2", "gemma4", "gpt_oss", "lfm2", "llama_bias", "mixtral", "phi3", "qwen3", "qwen3_next"]
MODELS += ["mamba", "mamba2"]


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
    return load(path, precision).to(DEVICE), expected["input_ids"][:1], expected["logits"][:1]


@each_model(sample=4)
@pytest.mark.parametrize("precision", ["fast", pytest.param("exact", marks=pytest.mark.exhaustive)])
def test_a_prompt_gives_the_original_models_logits(reference_data, name, precision):
    model, ids, expected = from_zoo(reference_data, name, precision)
    with torch.no_grad():
        assert (model(ids).logits - expected).abs().max() <= TOLERANCE[precision] * expected.abs().max()


@gpu.needs_metal
@each_model(sample=4)
def test_eager_steps_decode_the_original_models_logits(reference_data, name):
    model, ids, expected = from_zoo(reference_data, name, "fast")
    logits = torch.cat(list(decode_eagerly(model, ids[:, :9], prompt=6)), 1)
    assert (logits - expected[:, :9]).abs().max() <= TOLERANCE["fast"] * expected.abs().max()


@torch.no_grad()
def decode_eagerly(model, ids, prompt):
    """The logits of a prompt, and then of each further token. On the CPU, `generate` would replay what MPS does not."""
    cache = {}
    for tokens in ids.tensor_split(list(range(prompt, ids.shape[1])), 1):
        out = model(tokens, use_cache=True, **cache)
        cache = cache_of(out)
        yield out.logits


@pytest.mark.skipif(gpu.EMULATOR != "metal", reason="only the emulator lists its dispatches")
@pytest.mark.parametrize(("prompt", "count"), [(2, 11), (150, 12)])
def test_the_dispatches_of_a_llama_layer(tmp_path, monkeypatch, prompt, count):
    """Ours, and those of torch's operators that neither make a view nor only allocate."""

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if not func.is_view and "empty" not in func.__name__:
                metal.dispatches.append(func.__name__)
            return func(*args, **(kwargs or {}))

    monkeypatch.setattr(dispatch, "is_traced", lambda *tensors: False)  # or the mode would keep layers apart
    steps = []
    for layers in (1, 2):
        model = load(family_file(tmp_path, "llama", num_hidden_layers=layers), "fast")
        logits = decode_eagerly(model, random_ids(1, prompt + 2), prompt)
        next(logits), next(logits), metal.dispatches.clear()
        with Listing():
            next(logits)
        steps.append(list(metal.dispatches))
    assert len(steps[1]) - len(steps[0]) == count, steps[1]


@gpu.needs_triton
@each_model(sample=2)
def test_a_graph_decodes_the_original_models_logits(reference_data, simulated_graphs, name):
    model, ids, expected = from_zoo(reference_data, name, "fast")
    follow = {"prefix_allowed_tokens_fn": lambda _, so_far: [int(ids[0, min(len(so_far), ids.shape[1] - 1)])]}
    logits = torch.stack(generate(tg.compile(model), ids[:, :6], tokens=4, **follow).logits, 1)
    assert (logits - expected[:, 5:9]).abs().max() <= TOLERANCE["fast"] * expected.abs().max()
    assert len(simulated_graphs) == 1


@gpu.needs_triton
@pytest.mark.skipif(DEVICE == "cuda", reason="only a simulated graph lists its launches")
@pytest.mark.parametrize(
    ("family", "prompt"), [("llama", 2), ("gemma3", 2), pytest.param("llama", 300, marks=pytest.mark.exhaustive)]
)
def test_the_launches_of_a_layer(tmp_path, simulated_graphs, family, prompt):
    """Gemma 3's four further norms take none of their own."""
    for layers in (1, 2):
        kinds = {"layer_types": ["full_attention"] * layers} if family == "gemma3" else {}
        model = load(family_file(tmp_path, family, num_hidden_layers=layers, **kinds), "fast", torch.bfloat16)
        generate(tg.compile(model), random_ids(1, prompt), tokens=4)
    one, two = (graph.launches() for graph in simulated_graphs)
    assert len(two) - len(one) == 8, two


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.exhaustive)], ids=str)
def test_an_adapter_gets_the_dense_models_gradients(tmp_path, dtype):
    path, ids, gradients = family_file(tmp_path, "llama", num_hidden_layers=1), random_ids(1, 9).to(DEVICE), []
    for base in (load(path, "fast", dtype), load(path, dequantize=True)):
        torch.manual_seed(0)
        model = peft.get_peft_model(base.to(DEVICE), peft.LoraConfig(target_modules="all-linear"))
        model(input_ids=ids, labels=ids).loss.backward()
        gradients.append(torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]))
    assert relative_error(*gradients) < (0.003 if dtype == torch.float32 else 0.05)


@gpu.needs_triton
@pytest.mark.filterwarnings("ignore:Model has `tie_word")
@pytest.mark.parametrize(
    ("family", "targets"),
    [("gemma2", ["lm_head", "down_proj"]), pytest.param("llama", ["down_proj"], marks=pytest.mark.exhaustive)],
)
def test_the_head_and_the_loss_run_in_chunks(tmp_path, monkeypatch, family, targets):
    """With a soft cap and an adapter on the head; and under a frozen head, whose gradient is taken at once."""
    path, ids = family_file(tmp_path, family, num_hidden_layers=1), random_ids(1, 9).to(DEVICE)
    ours, dense = (
        tuned(base.to(DEVICE), target_modules=targets) for base in (load(path, "fast"), load(path, dequantize=True))
    )
    for name in ("CPU_CHUNK", "GPU_CHUNK"):
        monkeypatch.setattr(head_logits, name, 5 * ours.config.vocab_size)
    kernels, results = selection.layer_kernels("triton"), []
    with mock.patch.object(kernels, "cross_entropy_backward", wraps=kernels.cross_entropy_backward) as backward:
        for model in (ours, dense):
            loss = model(input_ids=ids, labels=ids, num_items_in_batch=20).loss
            found = torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad])
            results.append((loss, torch.cat([each.flatten() for each in found])))
    assert max(map(relative_error, *results)) < 0.003
    assert [len(call.args[1]) for call in backward.call_args_list] == [5, 3]


@gpu.needs_triton
@pytest.mark.exhaustive
def test_trls_head_runs_in_chunks(tmp_path, monkeypatch):
    trl_utils = pytest.importorskip("trl.trainer.utils")
    path, ids = family_file(tmp_path, "gemma2", num_hidden_layers=1), random_ids(1, 9).to(DEVICE)
    models = [tuned(base.to(DEVICE)) for base in (load(path, "fast"), load(path, dequantize=True))]
    for name in ("CPU_CHUNK", "GPU_CHUNK"):
        monkeypatch.setattr(head_logits, name, 5 * models[0].config.vocab_size)
    kernels, results = selection.layer_kernels("triton"), []
    with mock.patch.object(kernels, "cross_entropy_backward", wraps=kernels.cross_entropy_backward) as backward:
        for model in models:
            trl_utils.add_fused_lm_head(model.get_base_model(), temperature=0.8, outputs=("log_probs", "entropy"))
            out = model(input_ids=ids, labels=ids, fused_lm_head=True)
            found = torch.autograd.grad(out.log_probs.sum(), [w for w in model.parameters() if w.requires_grad])
            results.append((out.log_probs, out.entropy, torch.cat([each.flatten() for each in found])))
    assert max(map(relative_error, *results)) < 0.003
    assert [len(call.args[1]) for call in backward.call_args_list] == [5, 3]


@gpu.needs_triton
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "kernel"), [("mamba2", "scan_backward"), ("mamba", "scan_backward"), ("qwen3_5", "delta_rule_backward")]
)
def test_a_recurrent_model_trains_on_backward_kernels(reference_data, name, kernel):
    (ours, ids, _), kernels, results = from_zoo(reference_data, name, "fast"), selection.layer_kernels("triton"), []
    with mock.patch.object(kernels, kernel, wraps=getattr(kernels, kernel)) as backward:
        for model in (ours, load(reference_data / "zoo" / name / "model.gguf", dequantize=True).to(DEVICE)):
            x = model.get_input_embeddings()(ids[:, :4]).detach().requires_grad_()
            results += torch.autograd.grad(model(inputs_embeds=x, use_cache=False).logits.square().sum(), x)
    assert backward.called and relative_error(*results) < 0.003
