"""Stock PEFT, Trainer and TRL over a packed model, against the same on its dense twin."""

import copy
import pickle
import warnings

import datasets
import peft
import pytest
import torch
import transformers
import trl
from helpers.families import family_file, output
from helpers.models import byte_level_tokenizer, edited, exact, random_ids, tiny_file
from helpers.support import random_blocks, relative_error
from helpers.tuning import EXPERTS, is_packed, tuned

import torch_gguf as tg

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error:.*packed form")

IDS = random_ids(2, 12)
TIED = {"tie_word_embeddings": True}
DORA = {"use_dora": True}
CASES = {
    "lora": ("llama", {}, {}),
    "dora": ("llama", {}, DORA),
    "embedding_and_head": ("llama", {}, {"target_modules": ["embed_tokens", "lm_head", "k_proj"]}),
    "tied_embedding_and_head": ("gemma", {}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "modules_to_save": ("llama", TIED, {"modules_to_save": ["lm_head", "embed_tokens", "norm"]}),
    "trainable_tokens": ("llama", TIED, {"trainable_token_indices": IDS[0, :3].tolist()}),
    "conv1d": ("gpt2", {}, {}),
    "reordered_columns": ("qwen3_5", {}, {}),
    "reordered_columns_dora": ("qwen3_5", {}, DORA),
    "joined_rows": ("deepseek_v3", {}, {}),
    "experts": ("qwen3_moe", {}, {}),
    "named_experts": ("qwen2_moe", {}, {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
    "fused_experts": ("gemma4", {}, {"target_modules": [], "target_parameters": EXPERTS}),
    "transposed_experts": ("gpt_oss", {}, {"target_parameters": EXPERTS}),
    "ungated_experts": ("nemotron_h_moe", {}, {"target_modules": ["q_proj"], "target_parameters": ["experts.up_proj"]}),
    "experts_of_scaled_inputs": ("llama4", {}, {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
    "encoder_decoder": ("t5", {}, {}),
}


@pytest.fixture(params=CASES)
def case(request, tmp_path):
    """A file, and the settings of an adapter for it."""
    family, changes, settings = CASES[request.param]
    if settings.get("use_dora"):  # PEFT adds the update to the whole weight for its norms, and keeps none of it
        warnings.simplefilter("ignore")
    return family_file(tmp_path, family, **changes), settings


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_file(tmp_path_factory.mktemp("model"), tokenizer=byte_level_tokenizer())


def gradients(model):
    decoder = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    model(input_ids=IDS, labels=IDS, **decoder).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


def assert_same_gradients(ours, theirs, bound=1e-4):
    assert list(ours) == list(theirs) and ours
    assert max(relative_error(ours[name], theirs[name]) for name in ours) < bound


def test_gradients_match_a_dense_twins(case):
    path, settings = case
    assert_same_gradients(*(gradients(tuned(exact(path, dequantize=twin), **settings)) for twin in (False, True)))


def test_pefts_own_files_pass_between_packed_and_dense_models(case, tmp_path):
    path, settings = case
    for saver, loaders in ((False, (False, True)), (True, (False,))):
        model = tuned(exact(path, dequantize=saver), **settings)
        model.save_pretrained(tmp_path / "adapter")
        expected = output(model, IDS)
        for base in (exact(path, dequantize=loader) for loader in loaders):
            packed = sum(map(is_packed, base.parameters()))
            loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
            assert relative_error(output(loaded, IDS), expected) < 1e-4
            unpacked = packed and "trainable_token_indices" in settings
            assert sum(map(is_packed, loaded.parameters())) == packed - unpacked


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_transformers_own_methods_for_adapters(tmp_path, family):
    path, model = family_file(tmp_path, family), tuned(exact(tmp_path / f"{family}.gguf", dequantize=True))
    model.save_pretrained(tmp_path / "dense")
    first, second = exact(path), exact(path)
    first.load_adapter(str(tmp_path / "dense"))
    first.save_pretrained(tmp_path / "packed")
    second.load_adapter(str(tmp_path / "packed"))
    assert all(relative_error(output(each, IDS), output(model, IDS)) < 1e-4 for each in (first, second))


@pytest.mark.parametrize("safe_merge", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_merged_model_behaves_like_the_tuned_one(case, safe_merge):
    path, settings = case
    before, untuned = path.read_bytes(), output(base := exact(path), IDS)
    expected = output(model := tuned(base, **settings), IDS)
    merged = model.merge_and_unload(safe_merge=safe_merge)
    assert relative_error(output(merged, IDS), expected) < 1e-4 < 0.01 < relative_error(untuned, expected)
    assert relative_error(output(pickle.loads(pickle.dumps(merged)), IDS), expected) < 1e-4
    assert path.read_bytes() == before
    assert relative_error(output(exact(tg.save_model(merged, path, torch_only=True)), IDS), expected) < 1e-4


def test_merging_can_be_undone_and_a_copy_merges_alone(case):
    path, settings = case
    untuned = output(base := exact(path), IDS)
    model = tuned(base, **settings)
    expected, twin = output(model, IDS), copy.deepcopy(model)
    packed = list(map(is_packed, model.parameters()))
    twin.merge_adapter()
    assert list(map(is_packed, twin.parameters())) != packed == list(map(is_packed, model.parameters()))
    twin.unmerge_adapter()
    assert relative_error(output(twin, IDS), expected) < 1e-4
    with twin.disable_adapter():
        assert relative_error(output(twin, IDS), untuned) < 1e-4


def test_a_tiny_update_survives_merging_and_other_layers_stay_packed(path):
    model = tuned(exact(path), deviation=2e-3, target_modules=["v_proj"])
    base, expected = output(exact(path), IDS), output(model, IDS)
    merged = model.merge_and_unload()
    assert relative_error(output(merged, IDS) - base, expected - base) < 0.05
    assert all(
        is_packed(weight) != ("v_proj" in name) for name, weight in merged.named_parameters() if weight.dim() > 1
    )


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "gpt2", "gpt_oss"])
def test_requantizing_is_a_choice(tmp_path, family):
    path = family_file(tmp_path, family)
    model = tuned(exact(path), target_parameters=EXPERTS if family == "gpt_oss" else None)
    expected, untuned = output(model, IDS), output(exact(path), IDS)
    merged = model.merge_and_unload()
    assert merged.get_memory_footprint() > exact(path).get_memory_footprint()
    assert tg.requantize(merged) is merged and merged.get_memory_footprint() == exact(path).get_memory_footprint()
    assert relative_error(output(merged, IDS), expected) < 0.3 * relative_error(untuned, expected)


def test_merging_into_a_layer_with_a_per_tensor_scale(path):
    weight = tg.GGUFTensor.from_blocks(random_blocks("NVFP4", 96, 64), "NVFP4")
    scaled = edited(path, tensors={"blk.0.ffn_up.weight": weight, "blk.0.ffn_up.scale": torch.tensor([0.03])})
    model = tuned(exact(scaled))
    assert relative_error(output(model, IDS), output(model.merge_and_unload(), IDS)) < 1e-4


def test_other_kinds_of_adapter_merge_too(path):
    config = peft.IA3Config(
        target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"], init_ia3_weights=False
    )
    model = peft.get_peft_model(exact(path), config)
    assert relative_error(output(model, IDS), output(model.merge_and_unload(), IDS)) < 1e-4


def test_a_layer_that_is_built_by_hand_merges():
    layer = tg.QuantLinear.from_weight(tg.GGUFTensor.from_blocks(random_blocks("Q4_K", 8, 256), "Q4_K"))
    model, x = tuned(torch.nn.Sequential(layer), target_modules=["0"]), torch.randn(3, 256)
    assert relative_error(model(x), model.merge_and_unload()(x)) < 1e-5


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_no_dense_weight_is_kept_for_backward(tmp_path, family):
    model, saved = tuned(exact(family_file(tmp_path, family)), r=2), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        model(input_ids=IDS[:1, :2]).logits.sum().backward()
    assert any(tensor.dtype == torch.uint8 for tensor in saved)
    assert max(tensor.numel() for tensor in saved if tensor.is_floating_point()) < 32 * 64  # the smallest matrix


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("how", ["checkpointing", "reentrant", "autocast", "compile"])
@pytest.mark.slow
def test_ways_of_training(tmp_path, family, how):
    path = family_file(tmp_path, family)
    # PEFT's wrapper for a router, which "all-linear" takes in, breaks the graph on any model.
    targets = {"target_modules": ["q_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]}
    expected = gradients(tuned(exact(path, dequantize=True), **targets))
    base = peft.prepare_model_for_kbit_training(exact(path, dtype=torch.float32))
    if how in ("checkpointing", "reentrant"):
        base.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    model = tuned(base, **targets).train()
    if how == "compile":
        model.compile(fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", enabled=how == "autocast"):
        ours = gradients(model)
    if how == "autocast":
        assert (
            torch.cosine_similarity(*(torch.cat([g.flatten() for g in each.values()]) for each in (ours, expected)), 0)
            > 0.95
        )
    else:
        assert_same_gradients(ours, expected)


def test_preparing_for_kbit_training_only_relabels_packed_weights(path):
    model = exact(path, dtype=torch.bfloat16)
    addresses = [weight.data_ptr() for weight in model.parameters() if is_packed(weight)]
    peft.prepare_model_for_kbit_training(model)
    assert [weight.data_ptr() for weight in model.parameters() if is_packed(weight)] == addresses
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}


def test_asking_to_train_a_packed_weight_raises(path):
    model = exact(path)
    with pytest.raises(RuntimeError, match="cannot be trained"):
        model.requires_grad_(True)
    with pytest.raises(RuntimeError, match="cannot be trained"):
        model.lm_head.weight.requires_grad = True
    weight = torch.nn.Parameter(model.lm_head.weight.detach())
    with pytest.raises(RuntimeError, match="cannot be trained"):
        (torch.randn(2, 64) @ weight.T).sum().backward()


def trainer_of(path, folder):
    rows = [{"input_ids": ids, "labels": ids} for ids in random_ids(8, 10)]
    return transformers.Trainer(
        tuned(exact(path)), arguments(transformers.TrainingArguments, folder), train_dataset=rows
    )


def sft_trainer_of(path, folder):
    turns = [[{"role": "user", "content": f"{i}+1?"}, {"role": "assistant", "content": f"{i + 1}"}] for i in range(8)]
    torch.manual_seed(0)
    return trl.SFTTrainer(
        exact(path),
        arguments(trl.SFTConfig, folder),
        train_dataset=datasets.Dataset.from_dict({"messages": turns}),
        processing_class=tg.load_tokenizer(path),
        peft_config=peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
    )


def arguments(kind, folder):
    steps = {"max_steps": 6, "save_steps": 3, "logging_steps": 1, "per_device_train_batch_size": 8}
    return kind(folder, **steps, learning_rate=0.01, use_cpu=True, report_to="none", disable_tqdm=True)


@pytest.mark.parametrize("make", [trainer_of, sft_trainer_of])
def test_a_trainer_trains_checkpoints_and_resumes(path, tmp_path, make):
    whole, resumed = make(path, tmp_path / "whole"), make(path, tmp_path / "resumed")
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "whole/checkpoint-3"))
    losses = [entry["loss"] for entry in whole.state.log_history if "loss" in entry]
    assert losses[-1] < 0.9 * losses[0]
    assert relative_error(output(resumed.model.eval(), IDS), output(whole.model.eval(), IDS)) < 1e-4
