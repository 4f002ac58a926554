"""What saves time and memory while a model trains changes neither its output nor its gradients."""

import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers.families import family_file, output
from helpers.models import exact, random_ids
from helpers.support import relative_error
from helpers.tuning import EXPERTS, tuned

import torch_gguf as tg
from torch_gguf.backends import allocation, heap, panels
from torch_gguf.nn import recomputing
from torch_gguf.ops import layers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error:.*packed form")

IDS = random_ids(2, 24)


@pytest.fixture
def as_if_long(monkeypatch):
    def lower():
        monkeypatch.setattr(recomputing, "CPU_PIECE", 512)
        monkeypatch.setattr(layers, "MANY_VALUES", 0)

    return lower


def step(model):
    """The logits, the gradients, and the names of autograd's steps."""
    torch.manual_seed(0)
    result = model.train()(input_ids=IDS, labels=IDS, use_cache=False)
    grads = torch.autograd.grad(result.loss, [weight for weight in model.parameters() if weight.requires_grad])
    nodes, waiting = set(), [result.loss.grad_fn]
    while waiting:
        new = {node for node, _ in waiting.pop().next_functions if node is not None} - nodes
        nodes, waiting = nodes | new, [*waiting, *new]
    return result.logits, torch.cat([each.flatten() for each in grads]), {node.name() for node in nodes}


def checkpointed(path, load=tg.from_pretrained, **settings):
    (model := load(path)).gradient_checkpointing_enable()
    return tuned(model, **settings)


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_moe", "qwen3_5"])
def test_long_inputs_keep_the_bits_of_inference_and_the_dense_gradients(tmp_path, as_if_long, family):
    path = family_file(tmp_path, family)
    model, dense = checkpointed(path, lora_alpha=6), tuned(exact(path, dequantize=True), lora_alpha=6)
    expected, (_, before, _), (_, exactly, _) = output(model, IDS), step(model), step(dense)
    as_if_long()
    logits, grads, names = step(model)
    assert torch.equal(logits, expected) and {"_RecomputingBackward", "_LoraBackward"} <= names
    assert (
        relative_error(grads, before) < 0.02 and relative_error(grads, exactly) < relative_error(before, exactly) + 0.01
    )


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4"])
def test_experts_in_pieces_are_exact(tmp_path, as_if_long, family):
    path, settings = family_file(tmp_path, family), {"target_modules": ["q_proj"], "target_parameters": EXPERTS}
    as_if_long()
    _, grads, names = step(checkpointed(path, exact, **settings))
    assert "_RecomputingBackward" in names
    assert relative_error(grads, step(tuned(exact(path, dequantize=True), **settings))[1]) < 1e-4


def test_dropout_draws_the_same_numbers_in_both_passes(as_if_long):
    x, weight = torch.randn(12, 8, requires_grad=True), torch.randn(8, requires_grad=True)

    def block(rows, weight):
        return torch.nn.functional.dropout(rows.square() * weight)

    def whole(x, weight):
        return torch.cat([block(rows, weight) for rows in x.split(5)])

    found, pieces = [], [recomputing.Piece(run, block) for run in torch.arange(12).split(5)]
    for function in (whole, lambda *tensors: recomputing.recomputed(whole, pieces, *tensors)):
        torch.manual_seed(0)
        first = torch.autograd.grad(function(x, weight).sum(), (x, weight), create_graph=True)
        found.append((*first, *torch.autograd.grad(first[0].sum(), (x, weight)), torch.rand(3)))
    torch.testing.assert_close(*found)


def test_reentrant_checkpointing_drops_the_same_values_in_a_long_mlp(tmp_path, as_if_long):
    model, found = checkpointed(family_file(tmp_path, "llama"), lora_dropout=0.3).train(), []
    as_if_long()
    for is_reentrant in (False, True):
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        torch.manual_seed(0)
        found.append(model(input_ids=IDS, use_cache=False).logits)
    assert torch.equal(*found)


def test_a_hook_sees_whole_calls_under_autocast(tmp_path, as_if_long):
    model, seen = checkpointed(family_file(tmp_path, "llama")), []
    layer = model.get_base_model().model.layers[0].mlp.up_proj.lora_B.default
    layer.register_forward_hook(lambda module, inputs, out: seen.append((out.shape[:2], out.dtype)))
    as_if_long()
    with torch.autocast("cpu"):
        step(model)
    assert set(seen) == {(IDS.shape, torch.bfloat16)}


@pytest.mark.parametrize(
    ("family", "operators"),
    [("llama", ["attention"]), ("qwen3_5", ["delta_rule", "causal_conv"]), ("mamba", ["scan"]), ("mamba2", ["scan"])],
)
def test_autocast_keeps_the_kernels_in_both_passes(tmp_path, monkeypatch, family, operators):
    targets = ["in_proj"] if "mamba" in family else "all-linear"
    path = family_file(tmp_path, family)
    _, expected, _ = step(tuned(exact(path, dequantize=True), target_modules=targets))
    model = checkpointed(path, target_modules=targets)
    monkeypatch.setattr(layers, "_gradients", None)  # the way through the references
    _, plain, _ = step(model)
    with torch.autocast("cpu"):
        _, grads, names = step(model)
    assert all(any(f"torch_gguf_{operator}" in name for name in names) for operator in operators)
    assert relative_error(grads, plain) < 0.03 and torch.cosine_similarity(grads, expected, 0) > 0.99


def test_a_gpus_way_through_an_adapters_experts():
    x, stack = torch.randn(9, 1, 8, requires_grad=True), torch.randn(5, 3, 8, requires_grad=True)
    ids = torch.randint(4, (9, 2))
    found = panels.dense_in_tiles(x, stack, ids), (stack[ids] @ x[..., None])[..., 0]
    torch.testing.assert_close(*((each, *torch.autograd.grad(each.sin().sum(), (x, stack))) for each in found))


HOLES = """
import sys, torch
from torch_gguf.backends import heap
torch.empty(31 << 20, dtype=torch.uint8)  # Smaller blocks now come from the heap.
heap.set_thrifty(sys.argv[1] == "True")
heap.release_holes(torch.ones(1 << 20))
before = heap._anonymous_bytes()
for share in (0.7, 1.3):  # of what the process held before
    blocks = [torch.ones(1 << 20) for _ in range(int(share * before) >> 22)]
    del blocks[:-1]
    heap.release_holes(blocks[0])
    print((heap._anonymous_bytes() - before) / before)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the holes are glibc's")
@pytest.mark.parametrize("is_thrifty", [True, False])
def test_holes_in_the_heap_are_given_back(is_thrifty):
    few, many = map(float, subprocess.check_output([sys.executable, "-c", HOLES, str(is_thrifty)]).split())
    assert (few < 0.2 if is_thrifty else few > 0.6) and many < 0.2


def test_checkpointing_decides_how_soon_holes_are_given_back(tmp_path, monkeypatch):
    monkeypatch.setattr(heap, "_is_thrifty", True)
    model = tuned(tg.from_pretrained(family_file(tmp_path, "llama")))
    step(model)
    assert not heap._is_thrifty
    model.gradient_checkpointing_enable()
    step(model)
    assert heap._is_thrifty


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages")
def test_a_large_output_asks_for_huge_pages():
    out = tg.QuantLinear(256, 1 << 16).weight.dequantize()
    middle = out.data_ptr() + out.nbytes // 2
    areas = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    assert "hg" in next(flags for start, end, flags in areas if int(start, 16) <= middle < int(end, 16)).split()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the holes are glibc's")
def test_only_activations_that_no_hook_sees_give_up_resizing(tmp_path, monkeypatch):
    monkeypatch.setattr(allocation, "LARGE_BYTES", 1)
    model, made, new_gradient = tuned(tg.from_pretrained(family_file(tmp_path, "llama"))), [], allocation.new_gradient
    monkeypatch.setattr(allocation, "new_gradient", lambda *args: made.append(new_gradient(*args)) or made[-1])
    private = step(model)[1]
    assert made and all(each.data_ptr() % 64 == 0 and not each.untyped_storage().resizable() for each in made)

    seen = []
    for module in model.modules():
        if isinstance(module, tg.QuantLinear) and module is not model.get_output_embeddings():
            module.register_forward_hook(lambda module, args, out: seen.append(out))
    assert relative_error(step(model)[1], private) < 0.02
    assert seen and all(each.untyped_storage().resizable() for each in seen)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the pages are glibc's")
def test_a_loop_recycles_only_outputs_that_were_freed():
    def new(rows=9):
        return allocation.new_output(torch.ones(1), (rows, 1 << 20))

    with allocation.recycling():
        first, second = new(), new().fill_(2)
        address, held = first.data_ptr(), second[4]
        del first, second
        assert (third := new(8).fill_(3)).data_ptr() == address
        assert new().fill_(4).data_ptr() != address and (held == 2).all() and (third == 3).all()
    assert new().untyped_storage().resizable()
