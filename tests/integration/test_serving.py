"""What a long-lived program does: it shares a model among threads, forks workers, and loads model after model."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers.families import family_file
from helpers.models import byte_level_tokenizer, random_ids, tiny_file

import torch_gguf as tg

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="forks, or reads /proc")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_file(tmp_path_factory.mktemp("model"), tokenizer=byte_level_tokenizer(), hidden_size=256)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_threads_share_one_model_from_its_first_call(tmp_path, family):
    model, together = tg.from_pretrained(family_file(tmp_path, family)), threading.Barrier(4)

    def logits(length):
        options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
        return torch.stack(model.generate(random_ids(2, length), **options).logits)

    lengths = [1, 3, 20, 40] * 3
    with ThreadPoolExecutor(4, initializer=together.wait) as pool:
        results = list(pool.map(logits, lengths))
    assert all(map(torch.equal, results, map(logits, lengths)))


@on_linux
def test_a_data_loader_forks_after_a_product(path):
    source = f"""
import torch, torch_gguf as tg
torch.set_num_threads(2)
blocks = tg.load_file({str(path)!r})["output.weight"].blocks
layers = [tg.QuantLinear.from_weight(tg.GGUFTensor.from_blocks(blocks, "Q8_0", precision=p)) for p in ("fast", "exact")]
products = lambda x: torch.stack([layer(x) for layer in layers])
inputs = [torch.randn(tokens, 256) for tokens in (1, 8, 64, 200)]
expected = [products(x) for x in inputs]
loader = torch.utils.data.DataLoader(
    inputs, batch_size=None, collate_fn=products, num_workers=2, multiprocessing_context="fork", timeout=60
)
torch.testing.assert_close(list(loader), expected)
torch.testing.assert_close([products(x) for x in inputs], expected)
"""
    subprocess.run([sys.executable, "-c", source], check=True, timeout=120)


@on_linux
@pytest.mark.slow
def test_a_hundred_loads_leave_nothing_behind(path):
    def use():
        model = tg.from_pretrained(path)
        model.generate(**tg.load_tokenizer(path)("Hello", return_tensors="pt"), max_new_tokens=1)
        return weakref.ref(model)

    def held():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), len(gc.get_objects())

    use()
    descriptors, objects = held()
    models = [use() for _ in range(100)]
    descriptors_after, objects_after = held()
    assert not any(model() for model in models) and str(path) not in Path("/proc/self/maps").read_text()
    assert descriptors_after <= descriptors and objects_after - objects < 2 * len(models)  # one is the weak reference
