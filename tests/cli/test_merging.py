"""`--lora` keeps all that was tuned, against PEFT's own model before any merge."""

import argparse
import json
import warnings

import peft
import pytest
import torch
import transformers
from helpers import multimodal
from helpers.aliases import save_checkpoint
from helpers.families import output
from helpers.models import VOCAB_SIZE, byte_level_tokenizer, exact, random_ids, tiny_file, tiny_model
from helpers.support import relative_error
from helpers.tuning import tuned
from safetensors.torch import load_file, save_file

import torch_gguf as tg
from torch_gguf.cli import serve
from torch_gguf.cli.answering import load_parts
from torch_gguf.hf.adapters.applying import apply_adapter, open_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "error:.*packed form")

IDS = random_ids(2, 12)
EMBEDDING, HEAD, TRAINED = "embed_tokens", "lm_head", IDS[0, :2].tolist()
TEMPLATE = "{% for m in messages %}{{ m.content }}{{ m.content }}<|stop|>{% endfor %}"
KINDS = {
    "whole_ends": {"modules_to_save": [EMBEDDING, HEAD]},
    "whole_head_and_norms": {"modules_to_save": [HEAD, "norm"]},
    "tied_whole_ends": {"modules_to_save": [EMBEDDING], "ensure_weight_tying": True},
    "on_head": {"target_modules": [HEAD]},
    "on_embedding": {"target_modules": [EMBEDDING]},
    "tokens": {"trainable_token_indices": TRAINED},
    "tokens_of_each_end": {"trainable_token_indices": {EMBEDDING: TRAINED, HEAD: [7]}},
    "dora": {"use_dora": True},
    "pissa": {"init_lora_weights": "pissa"},
    "olora": {"init_lora_weights": "olora"},
}
BASES = ("Q8_0", "F32", "checkpoint")
SAMPLED = {
    *(("whole_ends", "Q8_0"), ("whole_head_and_norms", "checkpoint"), ("on_head", "F32"), ("on_embedding", "Q8_0")),
    *(("tokens_of_each_end", "F32"), ("pissa", "checkpoint")),
}


def as_served(path, adapter):
    serve.add_arguments(parser := argparse.ArgumentParser())
    return load_parts(parser.parse_args([str(path), "--lora", str(adapter)]), sees=False)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_file(tmp_path_factory.mktemp("model"), tokenizer=byte_level_tokenizer(), tie_word_embeddings=True)


@pytest.fixture
def merge(command, tmp_path):
    def run(source, status=0):
        options = "--lora", tmp_path / "adapter", "--preset", "F32"
        printed = command("convert", source, tmp_path / "out.gguf", *options, status=status)
        return printed.err if status else tmp_path / "out.gguf"

    return run


def assert_like(model, original, ids=IDS):
    assert relative_error(output(model, ids), output(original, ids)) < 1e-4


def with_new_tokens(size):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens([f"<{id}>" for id in range(len(tokenizer), size)], special_tokens=True)
    return tokenizer


@pytest.mark.parametrize(
    "kind, base",
    [pytest.param(k, b, marks=() if (k, b) in SAMPLED else pytest.mark.exhaustive) for k in KINDS for b in BASES],
)
def test_each_kind_of_tuning_over_a_tied_model(merge, tmp_path, kind, base):
    if kind == "dora":  # PEFT adds the update to the whole weight for its norms.
        warnings.filterwarnings("ignore", ".*packed form")
    model = tiny_model(tie_word_embeddings=True)
    if base == "checkpoint":
        source = save_checkpoint(tmp_path / "base", model.bfloat16())
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    else:
        source = tg.save_model(model, tmp_path / "base.gguf", byte_level_tokenizer(), base)
    (model := tuned(model, **{"target_modules": ["q_proj"]} | KINDS[kind])).save_pretrained(tmp_path / "adapter")
    assert_like(exact(merge(source)), model)
    if base != "checkpoint":
        assert_like(apply_adapter(exact(source), open_adapter(tmp_path / "adapter")).wrapper, model)


def test_a_method_with_parameters_that_it_does_not_save(merge, path, tmp_path):
    config = peft.AdaLoraConfig(target_modules=["q_proj"], total_step=9, init_lora_weights=False)
    (model := peft.get_peft_model(tiny_model(tie_word_embeddings=True), config)).save_pretrained(tmp_path / "adapter")
    assert_like(exact(merge(path)), model.eval())


@pytest.mark.parametrize("kind", ["whole_ends", "tokens", None])
def test_a_vocabulary_that_grew_over_a_packed_model(merge, path, tmp_path, kind):
    model, tokenizer = exact(path), with_new_tokens(VOCAB_SIZE + 4)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    (model := tuned(model, **KINDS.get(kind, {}))).save_pretrained(tmp_path / "adapter")
    assert "save its tokenizer" in merge(path, status=1)
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert_like(exact(merged := merge(path)), model, IDS.clamp_max(300) + VOCAB_SIZE + 3 - 300)
    assert tg.load_tokenizer(merged).encode(f"a<{VOCAB_SIZE + 3}>") == tokenizer.encode(f"a<{VOCAB_SIZE + 3}>")


def test_new_tokens_without_embeddings_are_refused(merge, path, tmp_path):
    tuned(exact(path)).save_pretrained(tmp_path / "adapter")
    with_new_tokens(VOCAB_SIZE + 4).save_pretrained(tmp_path / "adapter")
    assert "save_embedding_layers=True" in merge(path, status=1)


@pytest.mark.parametrize("has_vocabulary", [True, False])
def test_the_adapters_template_and_end_token_count_in_every_command(merge, command, path, tmp_path, has_vocabulary):
    tokenizer, folder = byte_level_tokenizer(), tmp_path / "adapter"
    tokenizer.add_special_tokens({"eos_token": "<|stop|>"})
    tokenizer.chat_template = TEMPLATE
    tuned(exact(path)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if not has_vocabulary:
        (folder / "tokenizer.json").unlink()
        base = tg.load_tokenizer(path)
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
        base.eos_token, base.chat_template, tokenizer = "<|im_end|>", TEMPLATE, base
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}])["input_ids"]
    assert f"prompt: {len(prompt)} tokens" in command("generate", path, "Hello", "-n", 1, "--lora", folder).err

    served, its_tokenizer, _ = as_served(path, folder)
    merged = merge(path)
    for own, settings in [
        (tg.load_tokenizer(merged), exact(merged).generation_config),
        (its_tokenizer, served.generation_config),
    ]:
        assert (own.chat_template, own.eos_token) == (TEMPLATE, tokenizer.eos_token)
        assert {0, tokenizer.eos_token_id} <= set(settings.eos_token_id)


@pytest.mark.parametrize("family", ["gemma3", pytest.param("qwen3_vl_moe", marks=pytest.mark.exhaustive)])
def test_an_adapter_of_the_multimodal_class_needs_the_projector_only_for_the_towers(merge, tmp_path, family):
    source = multimodal.converted(tmp_path, family, "--preset", "F32")
    (model := tuned(multimodal.original(family))).save_pretrained(tmp_path / "adapter")
    inputs = multimodal.inputs_for(family, merged := merge(source))
    assert relative_error(*(multimodal.logits(each, inputs) for each in (exact(merged, mmproj=True), model))) < 1e-3

    (tmp_path / "mmproj-model.gguf").unlink()
    (tmp_path / "mmproj-out.gguf").unlink()
    assert "projector" in merge(source, status=1)
    for name, weight in model.named_parameters():
        if "lora_B" in name and "language_model" not in name:  # as training on text leaves them
            weight.data.zero_()
    model.save_pretrained(tmp_path / "adapter")
    assert_like(exact(merge(source)), model, IDS.clamp_max(390))


DAMAGE = {
    "renamed": lambda weights: {name.replace("model.layers", "_orig_mod.layers"): t for name, t in weights.items()},
    "in_part": lambda weights: {name: t for name, t in weights.items() if "layers.1.mlp" not in name},
    "deeper": lambda weights: weights | {n.replace(".1.", ".2."): t.clone() for n, t in weights.items()},
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_an_adapter_that_fits_only_in_part_is_an_error_everywhere(merge, command, path, tmp_path, damage):
    tuned(exact(path), task_type="CAUSAL_LM").save_pretrained(folder := tmp_path / "adapter")
    save_file(DAMAGE[damage](load_file(file := folder / "adapter_model.safetensors")), file, {"format": "pt"})
    assert "another model" in merge(path, status=1)
    assert "another model" in command("generate", path, "Hello", "--lora", folder, status=1).err
    for load in (
        lambda: as_served(path, folder),
        lambda: exact(path).load_adapter(str(folder)),
        lambda: peft.PeftModel.from_pretrained(exact(path), folder),
        lambda: transformers.AutoModelForCausalLM.from_pretrained(folder),
    ):
        with tg.enable(), pytest.raises(ValueError, match="another model"):
            load()
    peft.PeftModel.from_pretrained(exact(path), folder, strict_adapter_check="ignore")


@pytest.mark.parametrize("initialization", ["pissa_niter_4", "corda"])
def test_a_change_to_the_base_that_cannot_be_repeated_is_refused(merge, path, tmp_path, initialization):
    tuned(exact(path)).save_pretrained(tmp_path / "adapter")
    config = tmp_path / "adapter/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"init_lora_weights": initialization}))
    assert f"a base that {initialization} has changed" in merge(path, status=1)
