"""Weights that do not fit on the GPU visit it. No test here needs one."""

import copy
import math
import sys

import gguf
import peft
import pytest
import torch
from helpers import simulated_streams
from helpers.families import family_file, output
from helpers.models import exact, random_ids, tiny_file
from helpers.support import relative_error
from helpers.tuning import EXPERTS, tuned

import torch_gguf as tg
from torch_gguf.hf.loading import hosting
from torch_gguf.tensor import visiting
from torch_gguf.tensor.visiting import VisitingTensor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error:.*packed form")

IDS = random_ids(2, 20)
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


@pytest.fixture
def log(monkeypatch):
    monkeypatch.setattr(visiting, "STACK_ROWS", 32)
    return simulated_streams.install(monkeypatch, "cpu")


def all_but_the_norm(path, place="cpu"):
    """A map that leaves every matrix off the GPU."""
    names = [name for name, _ in exact(path).base_model.named_children()]
    prefix = exact(path).base_model_prefix
    return {f"{prefix}.{name}": 0 if name in ("norm", "ln_f") else place for name in names} | {"lm_head": place}


def gradients(model, ids=IDS):
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


@pytest.mark.parametrize("family", ["gemma", "qwen3_moe", "gpt2", "deepseek_v3"])
@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_a_model_computes_the_same_wherever_its_weights_lie(tmp_path, log, family, precision):
    path = family_file(tmp_path, family)
    maps = all_but_the_norm(path, "cpu" if precision == "fast" else "disk"), None
    hosted, whole = (tg.from_pretrained(path, precision=precision, device_map=each) for each in maps)
    assert isinstance(hosted.get_input_embeddings().weight, VisitingTensor)
    bound = 1e-5 if precision == "exact" else 0.02
    assert relative_error(output(hosted, IDS[:1, :3]), output(whole, IDS[:1, :3])) < bound and not log
    assert relative_error(output(hosted, IDS), output(whole, IDS)) < bound and log
    assert hosted.generate(IDS, max_new_tokens=2, min_new_tokens=2).shape == (2, 22)
    assert sum(what == "allocate" for what, _ in log) == sum(what == "free" for what, _ in log)
    assert torch.equal(output(copy.deepcopy(hosted), IDS[:1, :3]), output(hosted, IDS[:1, :3]))
    hosted.gradient_checkpointing_enable()
    hosted, whole = tuned(hosted), tuned(whole)
    for module in hosted.modules():
        module.training = hasattr(module, "gradient_checkpointing")  # without GPT-2's dropout
    assert relative_error(gradients(hosted), gradients(whole)) < 2 * bound
    assert relative_error(*(output(each.merge_and_unload(), IDS) for each in (hosted, whole))) < bound


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_the_order_of_copies_events_and_frees(tmp_path, log, is_checkpointed):
    places = {"model.embed_tokens": 0, "model.layers": "cpu", "model.norm": 0, "model.rotary_emb": 0, "lm_head": 0}
    base = tg.from_pretrained(tiny_file(tmp_path, num_hidden_layers=4), device_map=places)
    layer_of = {w.data_ptr(): i for i, layer in enumerate(base.model.layers) for w in layer.parameters()}
    if is_checkpointed:
        base.gradient_checkpointing_enable()
    gradients(tuned(base).train())

    def layers(kind):
        found = [layer_of[ticket[1]] for what, ticket in log if what == kind]
        return [layer for index, layer in enumerate(found) if found[index - 1 : index] != [layer]]

    assert layers("use") == layers("copy") == [0, 1, 2, 3, 2, 1, 0]
    assert sum(what == "copy" for what, _ in log) == 7 * 7  # A repeated layer's bytes serve its backward pass too.
    present = set()
    for index, (what, ticket) in enumerate(log):
        if what == "allocate":
            present.add(ticket)
            assert len({layer_of[address] for _, address in present}) <= 2
        elif what == "free":
            present.remove(ticket)
        elif what == "copy":  # It waits for the kernels that may still read that memory, and is over before any use.
            event = next(event for what, event in reversed(log[:index]) if what == "wait")
            assert log.index(("allocate", ticket)) < log.index(("record", event))
            done = log.index(("synchronize", "second"), index)
            assert not {("use", ticket), ("free", ticket)} & set(log[:done])
    first_use = next(index for index, (what, _) in enumerate(log) if what == "use")
    assert {layer_of[ticket[1]] for what, ticket in log[:first_use] if what == "allocate"} == {0, 1}


def test_auto_leaves_out_experts_first_and_decodes_them_on_the_cpu(tmp_path, log, monkeypatch):
    monkeypatch.setattr(hosting, "_FREE_BYTES_BESIDE_EXPERTS", 0)
    path = family_file(tmp_path, "qwen3_moe")
    whole = tg.from_pretrained(path)
    size = whole.get_memory_footprint()
    assert hosting.make_room(whole, {0: 2 * size}) == ({0: 2 * size}, [])
    model = tg.from_pretrained(path, device_map="auto", max_memory={0: size, "cpu": size})
    visitors = [name for name, weight in model.named_parameters() if isinstance(weight, VisitingTensor)]
    assert visitors and all(".experts." in name for name in visitors)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(IDS[:1, :3], **options), whole.generate(IDS[:1, :3], **options)) and not log


def hollow_qwen3_30b(path):
    """Qwen3-30B-A3B's Q4_K_M with its header alone on disk, since nothing reads the weights."""
    q4, q6, f32 = (gguf.GGMLQuantizationType[name] for name in ("Q4_K", "Q6_K", "F32"))
    tensors = {"token_embd": (q4, 151936, 2048), "output": (q6, 151936, 2048), "output_norm": (f32, 2048)}
    layer = {"attn_q": (q4, 4096, 2048), "attn_k": (q4, 512, 2048), "attn_v": (q6, 512, 2048)}
    layer |= {"attn_output": (q4, 2048, 4096), "attn_q_norm": (f32, 128), "attn_k_norm": (f32, 128)}
    layer |= {"attn_norm": (f32, 2048), "ffn_norm": (f32, 2048), "ffn_gate_inp": (f32, 128, 2048)}
    layer |= {"ffn_gate_exps": (q4, 128, 768, 2048), "ffn_up_exps": (q4, 128, 768, 2048)}
    for index in range(48):
        down = {"ffn_down_exps": (q4 if index % 2 else q6, 128, 2048, 768)}
        tensors |= {f"blk.{index}.{name}": each for name, each in (layer | down).items()}
    keys = {"block_count": 48, "context_length": 40960, "embedding_length": 2048, "feed_forward_length": 6144}
    keys |= {"attention.head_count": 32, "attention.head_count_kv": 4, "attention.key_length": 128}
    keys |= {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768, "vocab_size": 151936}
    writer, size = gguf.GGUFWriter(path, "qwen3moe"), 0
    for key, value in keys.items():
        writer.add_uint32(f"qwen3moe.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    for name, (kind, *shape) in tensors.items():
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        writer.add_tensor_info(
            f"{name}.weight", shape, "f", length := math.prod(shape) // block_size * block_bytes, kind
        )
        size += length
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_ti_data_to_file(), writer.close()
    with open(path, "r+b") as file:
        file.truncate(-(-path.stat().st_size // 32) * 32 + size)
    return path


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a sparse file of 18 GB")
@pytest.mark.parametrize(
    ("settings", "is_widened"),
    [
        ({"r": 8, "target_modules": "all-linear"}, False),
        pytest.param({"r": 4, "target_modules": "all-linear"}, True, marks=pytest.mark.exhaustive),
        pytest.param(
            {"r": 8, "target_modules": ATTENTION, "target_parameters": EXPERTS}, True, marks=pytest.mark.exhaustive
        ),
    ],
)
def test_qwen3_30b_trains_within_8_gb(tmp_path, monkeypatch, settings, is_widened):
    """LoRA on all its layers and experts, with AdamW, on 2,048 tokens. Widened adapters are float32."""
    log = simulated_streams.install(monkeypatch, "meta")
    path, budgets = hollow_qwen3_30b(tmp_path / "hollow.gguf"), {0: 8 * 10**9, "cpu": 32 * 10**9}
    base = tg.from_pretrained(path, dtype=torch.bfloat16, device_map="auto", max_memory=budgets)
    base.gradient_checkpointing_enable()
    model = peft.get_peft_model(base, peft.LoraConfig(**settings), autocast_adapter_dtype=is_widened).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    assert all(weight.is_meta for weight in model.parameters()) and sum(map(torch.numel, trained)) > 2e8
    moments = [torch.zeros_like(weight) for weight in 2 * trained]
    ids = torch.zeros(1, 2048, dtype=torch.long, device="meta")
    with simulated_streams.MetaMemory([*model.parameters(), *moments]) as memory:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    print(f"peak {memory.peak / 1e6:,.0f} MB, of which {sum(each.nbytes for each in trained) / 1e6:,.0f} are adapters")
    assert all(weight.grad is not None for weight in trained) and memory.peak < 8e9
    assert sum(what == "allocate" for what, _ in log) == 3 * (2 * 48 - 1)
