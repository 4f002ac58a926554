"""The steps around fine-tuning: new tokens, a new head, dequantizing and saving."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from helpers.families import family_file, family_model, output
from helpers.models import VOCAB_SIZE, byte_level_tokenizer, edited, exact, random_ids, tiny_file
from helpers.support import relative_error
from huggingface_hub import ModelCard
from huggingface_hub.utils import validate_repo_id

import torch_gguf as tg
from torch_gguf.cli import main

IDS = random_ids(2, 9)


def packed_names(model):
    return {name for name, weight in model.named_parameters() if isinstance(weight, tg.GGUFTensor)}


def lora():
    return peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)


@pytest.fixture
def path(tmp_path):
    return tiny_file(tmp_path, tokenizer=byte_level_tokenizer())


@pytest.mark.parametrize("family, tied", [("llama", False), ("llama", True), ("gemma3", True)])
def test_resizing_unpacks_only_the_ends(tmp_path, family, tied):
    model = exact(family_file(tmp_path, family, tie_word_embeddings=tied))
    before, expected, size = packed_names(model), output(model, IDS), model.config.vocab_size
    model.resize_token_embeddings(size)
    assert packed_names(model) == before
    (model := copy.deepcopy(model)).resize_token_embeddings(size + 3, mean_resizing=False)
    assert before - packed_names(model) == {"model.embed_tokens.weight"} | (set() if tied else {"lm_head.weight"})
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied and model.lm_head.weight.requires_grad
    assert relative_error(output(model, IDS)[..., :size], expected) < 1e-5


def test_a_resized_model_is_saved_with_or_without_its_new_tokenizer(path, tmp_path):
    model, tokenizer = exact(path), tg.load_tokenizer(path)
    tokenizer.add_tokens(["<tool>"], special_tokens=True)
    model.resize_token_embeddings(VOCAB_SIZE + 8, mean_resizing=False)
    with pytest.warns(UserWarning, match="lacks the new tokens"):
        model.save_pretrained(tmp_path / "out")
    assert torch.equal(output(exact(tmp_path / "out"), IDS), output(model, IDS))
    assert "tokenizer.ggml.tokens" not in tg.GGUFFile(tmp_path / "out/model.gguf").metadata
    with pytest.raises(ValueError, match="pass the tokenizer"):
        tg.save_model(pickle.loads(pickle.dumps(model)), tmp_path / "a.gguf")
    model.save_pretrained(tmp_path / "out", tokenizer=tokenizer)
    assert tg.load_tokenizer(tmp_path / "out")("a<tool>") == tokenizer("a<tool>")


@pytest.mark.filterwarnings("ignore:.*lacks the new tokens")
@pytest.mark.parametrize("size", [VOCAB_SIZE, VOCAB_SIZE + 8])  # The embedding has rows to spare.
def test_convert_takes_the_tokenizer_that_a_trainer_saved_beside_the_model(path, tmp_path, size):
    model, tokenizer = exact(path), byte_level_tokenizer()
    tokenizer.add_tokens(["<tool>"], special_tokens=True)
    model.resize_token_embeddings(size, mean_resizing=False)
    for part in model, tokenizer:
        part.save_pretrained(tmp_path / "out")
    assert main(["convert", str(tmp_path / "out"), str(tmp_path / "a.gguf")]) == 0
    assert tg.load_tokenizer(tmp_path / "a.gguf").encode("a<tool>") == tokenizer.encode("a<tool>")


@pytest.mark.parametrize("wrap", [peft.get_peft_model, lambda model, config: model.add_adapter(config) or model])
def test_an_adapter_takes_new_embeddings_along_and_asks_the_hub_nothing(path, monkeypatch, wrap):
    def ask(name, *rest, **options):
        validate_repo_id(name)  # as the Hub's client does before any request
        pytest.fail(f"the Hub was asked for {name}")

    monkeypatch.setattr("peft.utils.other.file_exists", ask)
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    monkeypatch.chdir(path.parent)
    for size in VOCAB_SIZE, VOCAB_SIZE + 8:
        (model := exact(path.name)).resize_token_embeddings(size, mean_resizing=False)
        wrap(model, lora()).save_pretrained("adapter")
        saved = peft.load_peft_weights("adapter")
        assert any(len(weight) == size for weight in saved.values()) == (size > VOCAB_SIZE)


@pytest.mark.parametrize("name", ["LlamaForSequenceClassification", "BertForSequenceClassification"])
def test_a_new_head_is_fresh_and_trains(tmp_path, name):
    path = family_file(tmp_path, name.partition("For")[0].lower())
    options = {"model_class": getattr(transformers, name), "num_labels": 3, "pad_token_id": 0}
    model, report = exact(path, output_loading_info=True, **options)
    fresh = [model.get_parameter(name) for name in report["missing_keys"] if name.endswith("weight")]
    model(IDS, labels=torch.tensor([0, 2])).loss.backward()
    assert fresh and all(0.005 < weight.std() < 0.1 and weight.grad.any() for weight in fresh)
    assert relative_error(model.base_model(IDS)[0], exact(path).base_model(IDS)[0]) < 1e-6


def test_a_new_head_excuses_no_other_tensor(path):
    broken = edited(path, tensors={"blk.0.ffn_up.weight": None})
    with pytest.raises(tg.GGUFError, match="ffn_up"):
        exact(broken, model_class=transformers.LlamaForSequenceClassification)


@pytest.mark.parametrize(
    "family", ["llama", "gemma3", "gpt2", "qwen3_moe", "qwen3_5", "gpt_oss", "llama4", "nemotron_h_moe", "deepseek_v3"]
)
def test_dequantize_gives_a_stock_model(tmp_path, family):
    model = tg.from_pretrained(family_file(tmp_path, family)).dequantize()
    assert all(type(each).__module__.startswith(("torch.", "transformers.")) for each in model.modules())
    assert not packed_names(model) and all(weight.requires_grad for weight in model.parameters())
    model.save_pretrained(tmp_path / "dense")
    again = type(model).from_pretrained(tmp_path / "dense", attn_implementation=model.config._attn_implementation)
    assert relative_error(output(again, IDS), output(family_model(family), IDS)) < 1e-4


@pytest.mark.parametrize("limit", ["50GB", "60KB"])
def test_save_pretrained_keeps_what_is_packed_and_what_was_merged(path, tmp_path, limit):
    merged = peft.get_peft_model(exact(path), lora()).merge_and_unload()
    merged.save_pretrained(tmp_path / "out", max_shard_size=limit)
    again = exact(tmp_path / "out")
    assert packed_names(again) == packed_names(merged) != set()
    assert torch.equal(output(again, IDS), output(merged, IDS))


def test_push_to_hub_uploads_the_file(path, monkeypatch):
    uploaded = {}

    def commit(api, repo_id, operations, **options):
        uploaded.update({each.path_in_repo: each.upload_info.size for each in operations})

    monkeypatch.setattr("huggingface_hub.HfApi.create_commit", commit)
    monkeypatch.setattr("huggingface_hub.HfApi.create_repo", lambda *_, **__: type("Url", (), {"repo_id": "me/m"}))
    monkeypatch.setattr("transformers.utils.hub.create_and_tag_model_card", lambda *_, **__: ModelCard("card"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    exact(path).push_to_hub("me/m")
    assert uploaded["model.gguf"] == path.stat().st_size


@pytest.mark.parametrize("keeps_old", [False, True])
def test_a_changed_end_token_reaches_the_file(path, tmp_path, keeps_old):
    model = exact(path)
    old = torch.tensor(model.generation_config.eos_token_id).view(-1).tolist()
    model.generation_config.eos_token_id = [*old, 77] if keeps_old else 77
    ends = exact(tg.save_model(model, tmp_path / "new.gguf")).generation_config.eos_token_id
    assert 77 in ends and ends[0] == (old[0] if keeps_old else 77)


@pytest.mark.parametrize("wrap", [peft.get_peft_model, lambda model, config: model.add_adapter(config) or model])
@pytest.mark.parametrize("model_class", [transformers.LlamaForCausalLM, transformers.LlamaModel])
def test_an_adapter_is_exported_from_any_class_and_loads_over_either(path, tmp_path, wrap, model_class):
    tuned = exact(path, model_class=model_class)
    tg.save_adapter(wrap(tuned, lora()), tmp_path / "lora.gguf")
    for base in (exact(path), exact(path, model_class=transformers.LlamaModel)):
        plain = base.base_model(IDS)[0]
        tg.load_adapter(base, tmp_path / "lora.gguf")
        assert relative_error(base.base_model(IDS)[0], tuned.base_model(IDS)[0]) < 1e-5
        assert relative_error(base.base_model(IDS)[0], plain) > 0.01
