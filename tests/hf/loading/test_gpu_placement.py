"""What the loader decides for a GPU: the dtype, where layers run, and how bytes get there. None needs one."""

from unittest import mock

import peft
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from helpers.families import family_file, output
from helpers.models import exact, random_ids, tiny_file
from helpers.support import relative_error
from helpers.tuning import tuned

import torch_gguf as tg
from torch_gguf.backends import staging
from torch_gguf.hf.architectures import architecture_of_file
from torch_gguf.hf.loading.devices import separate_ties
from torch_gguf.hf.loading.dtype import choose_dtype

IDS = random_ids(2, 12)
T4, A100 = (7, 5), (8, 0)


@pytest.mark.parametrize(
    ("family", "device_map", "expected"),
    [
        ("llama", None, torch.float32),
        ("llama", "cuda:0", torch.bfloat16),
        ("llama", 1, torch.float16),
        ("llama", torch.device("cuda", 1), torch.float16),
        ("llama", "auto", torch.float16),
        ("llama", {"model": 0, "lm_head": "cpu"}, torch.bfloat16),
        ("llama", {"model": 0, "lm_head": "cuda:1"}, torch.float16),
        ("gemma3", 0, torch.bfloat16),
        ("gemma3", 1, torch.float32),
        ("qwen3_5_moe", 1, torch.float32),
    ],
)
def test_the_default_dtype_suits_every_card_in_use(tmp_path, family, device_map, expected):
    path = family_file(tmp_path, family)
    tensors = tg.load_file(path)
    architecture = architecture_of_file(tg.GGUFFile(path).metadata, tensors)
    with mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: 2,
        get_device_capability=lambda device: [A100, T4][device if isinstance(device, int) else int(str(device)[-1])],
    ):
        assert choose_dtype(None, device_map, None, architecture) == expected
        assert choose_dtype("bfloat16", device_map, None, architecture) == torch.bfloat16


def spread(path, rest):
    """To accelerate, "cpu:0" is a device like a GPU, and plain "cpu" is where weights wait to be sent to one."""
    first = "cuda:0" if torch.cuda.is_available() else "cpu:0"
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], first)
    places |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], rest)
    with mock.patch("accelerate.utils.modeling.check_device_same", lambda a, b: a.type == b.type):
        return tg.from_pretrained(path, dtype=torch.float32, device_map=places)


@pytest.mark.parametrize("rest", ["cpu", "disk"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_layers_that_are_left_on_the_cpu_run_there(tmp_path, rest, is_tied):
    path = tiny_file(tmp_path, tie_word_embeddings=is_tied)
    model, whole = spread(path, rest), tg.from_pretrained(path)
    assert not any(weight.is_meta for weight in model.parameters())
    assert model.model.layers[1].mlp.up_proj.weight.blocks.is_cpu and (is_tied or model.lm_head.weight.blocks.is_cpu)
    ids = IDS.to(model.device)
    with torch.profiler.profile() as profile:
        logits = output(model, ids)
    assert relative_error(logits, output(whole, IDS)) < 0.02
    assert sum(event.name == "torch_gguf::rms_norm" for event in profile.events()) == 5  # Hooks keep layers fused.
    assert model.generate(ids, max_new_tokens=3, min_new_tokens=3).shape == (2, 15)


def test_loading_an_adapter_leaves_them_there(tmp_path):
    whole = tuned(exact(path := tiny_file(tmp_path)))
    whole.save_pretrained(tmp_path / "adapter")
    model = peft.PeftModel.from_pretrained(spread(path, "cpu"), tmp_path / "adapter")
    assert not any(weight.is_meta for weight in model.parameters())
    assert relative_error(output(model, IDS.to(model.device)), output(whole, IDS)) < 0.05


def test_a_tied_head_on_another_device_gets_its_own_copy(tmp_path):
    model = exact(tiny_file(tmp_path, tie_word_embeddings=True))
    add_hook_to_module(model.lm_head, hook := AlignDevicesHook())
    hook.execution_device = "meta"
    assert list(separate_ties(model)) == ["lm_head.weight"]
    assert isinstance(model.lm_head.weight, tg.GGUFTensor) and model.lm_head.weight.is_meta
    assert model.model.embed_tokens.weight.is_cpu


@pytest.mark.parametrize("shape", [(3,), (5, 40), (4, 25)])
def test_a_copy_is_staged_in_chunks_of_which_one_is_on_the_bus(monkeypatch, shape):
    source, target, events = torch.randn(shape), torch.empty(shape), mock.Mock()
    monkeypatch.setattr(staging, "CHUNK_BYTES", 96)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda chunk: events.pin(chunk.nbytes) and chunk.clone())
    staging.copy_in_chunks(target, source, events)
    assert torch.equal(target, source)
    assert max(call.args[0] for call in events.pin.mock_calls) <= 96
    names = [name for name, *_ in events.mock_calls if not name.endswith("__")]
    assert names == ["pin", "synchronize"] * -(-source.nbytes // 96) + ["synchronize"]


def test_large_packed_weights_go_through_staging(monkeypatch):
    weight, staged = tg.quantize(torch.randn(1024, 1024), "Q8_0"), []
    monkeypatch.setattr(staging, "to_device", lambda blocks, device: staged.append(device) or blocks.to("meta"))
    assert torch.ops.aten._to_copy(weight, device=torch.device("cuda:1")).is_meta
    assert staged == [torch.device("cuda:1")]
