"""Offloading, and two gloo processes on loopback against one process."""

import os
import socket
import subprocess
import sys

import accelerate
import peft
import pytest
import torch
from helpers import ranks
from helpers.families import family_file, output
from helpers.models import exact, random_ids, tiny_file
from helpers.support import relative_error
from helpers.tuning import is_packed, tuned

import torch_gguf as tg

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning", "error:.*packed form")]

IDS = random_ids(2, 12)
FAMILIES = ["gemma", "qwen3_next", "deepseek_v3", "gpt_oss", "gpt2", "t5"]  # Gemma's head is tied


def test_auto_budgets_packed_sizes(tmp_path):
    path = tiny_file(tmp_path, num_hidden_layers=8)
    size = exact(path).get_memory_footprint()
    roomy, tight = (exact(path, device_map="auto", max_memory={"cpu": int(share * size)}) for share in (1.3, 0.6))
    assert not any(weight.is_meta for weight in roomy.parameters())
    assert 0 < sum(layer.mlp.up_proj.weight.is_meta for layer in tight.model.layers) < 8
    assert torch.equal(output(tight, IDS), output(roomy, IDS))


@pytest.mark.parametrize("family", FAMILIES)
def test_offloading_gives_the_same_logits(tmp_path, family):
    path = family_file(tmp_path, family)
    expected, device_map = output(exact(path), IDS), {"": "disk"}
    on_disk = exact(path, device_map="auto", max_memory={"cpu": exact(path).get_memory_footprint() // 3})
    on_cpu = accelerate.cpu_offload(exact(path), execution_device="cpu")
    for model in (on_disk, exact(path, device_map=device_map), on_cpu):
        assert any(weight.is_meta and is_packed(weight) for weight in model.parameters())
        assert torch.equal(output(model, IDS), expected) and torch.equal(output(model, IDS), expected)
    assert device_map == {"": "disk"} and "disk" in on_disk.hf_device_map.values()


@pytest.mark.parametrize(("embedding", "head"), [("disk", "cpu"), ("cpu", "disk"), ("disk", "disk")])
def test_a_tied_weight_can_be_in_two_places(tmp_path, embedding, head):
    path = tiny_file(tmp_path, tie_word_embeddings=True)
    places = {"model.embed_tokens": embedding, "model.layers.0": "disk", "model.layers.1": "cpu", "lm_head": head}
    model = exact(path, device_map=places | {"model.norm": "cpu", "model.rotary_emb": "cpu"})
    assert torch.equal(output(model, IDS), output(exact(path), IDS))


def test_an_offloaded_model_takes_an_adapter_but_refuses_a_merge_that_it_would_forget(tmp_path):
    whole = tuned(exact(path := tiny_file(tmp_path, num_hidden_layers=4)))
    whole.save_pretrained(tmp_path / "adapter")
    base = exact(path, device_map="auto", max_memory={"cpu": exact(path).get_memory_footprint() // 2})
    model = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert relative_error(output(model, IDS), output(whole, IDS)) < 1e-5
    with pytest.raises(RuntimeError, match="offloaded"):
        accelerate.cpu_offload(whole, execution_device="cpu").merge_and_unload()


TRAINED = ["even", "odd", "experts"]
JOBS = [f"{how}:{model}" for how in ("data_parallel", "fully_sharded", "tensor_parallel") for model in TRAINED]
JOBS += ["inside_another_module:even"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One start of torchrun for all the jobs. Gives a model's path, and each rank's result."""
    folder = tmp_path_factory.mktemp("ranks")
    tiny_file(folder, intermediate_size=128, attention_bias=True, tie_word_embeddings=True).rename(folder / "even.gguf")
    tiny_file(folder, vocab_size=449).rename(folder / "odd.gguf")  # rows and blocks that two ranks cannot share evenly
    family_file(folder, "qwen3_next").rename(folder / "experts.gguf")
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    options = ["--nproc-per-node", "2", "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, "--local-addr", "127.0.0.1", ranks.__file__]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)  # for `helpers`
    result = subprocess.run([*command, folder, *JOBS], env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-6000:]
    results = [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]
    return lambda how, model: (folder / f"{model}.gguf", [each[f"{how}:{model}"] for each in results])


def test_two_processes(run):
    for model in TRAINED:
        path, losses = run("data_parallel", model)
        expected = ranks.train(tuned(exact(path)), ranks.BATCH)
        assert expected[-1] < expected[0] - 0.05
        assert relative_error(sum(losses) / 2, expected) < 1e-5

        losses, held = zip(*run("fully_sharded", model)[1], strict=True)
        assert relative_error(sum(losses) / 2, expected) < 1e-5
        assert held == pytest.approx([ranks.packed_bytes(exact(path)) / 2] * 2, rel=0.01)

    path, results = run("inside_another_module", "even")
    for logits, weight in results:
        assert relative_error(logits, output(tuned(exact(path)), ranks.BATCH)) < 1e-5
        assert torch.equal(weight.blocks, exact(path).lm_head.weight.blocks)

    path, results = run("tensor_parallel", "even")
    model = tg.from_pretrained(path, precision="exact")
    for inferred, with_grad, answer, held in results:
        assert max(relative_error(logits, output(model, ranks.BATCH)) for logits in (inferred, with_grad)) < 1e-5
        assert torch.equal(answer, model.generate(ranks.BATCH, max_new_tokens=3))
        assert held == ranks.packed_bytes(model) / 2
    assert all(
        "96 columns of model.layers.0.mlp.down_proj within a Q8_0" in e for e in run("tensor_parallel", "odd")[1]
    )
    assert all("cannot split model.layers.0" in error for error in run("tensor_parallel", "experts")[1])
