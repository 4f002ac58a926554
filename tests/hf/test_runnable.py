"""The forms and the refusals that keep a file right in llama.cpp. `test_llama_cpp_runs.py` checks them against it."""

import pytest
import torch
import transformers
from helpers.families import family_file, family_model, output
from helpers.models import (
    VOCAB_SIZE,
    byte_level_tokenizer,
    exact,
    random_ids,
    sentencepiece_tokenizer,
    tiny_file,
    tiny_model,
)
from helpers.support import relative_error
from helpers.tuning import tuned

import torch_gguf as tg

IDS = random_ids(1, 12) % 400
NO_MAMBA = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}


@pytest.mark.parametrize(
    ("family", "changes", "architecture"),
    [
        ("granite_hybrid", NO_MAMBA, "granite"),
        ("qwen3_reranker", {"id2label": {0: "score"}}, "qwen3"),
        ("gemma3n", {"vocab_size_per_layer_input": VOCAB_SIZE - 32}, "gemma3n"),
        ("mistral", {"sliding_window": 4096}, "llama"),
    ],
)
def test_a_form_for_llama_cpp_loads_as_the_model_that_it_was(tmp_path, family, changes, architecture):
    path, original = family_file(tmp_path, family, **changes), family_model(family, **changes)
    assert tg.GGUFFile(path).metadata["general.architecture"] == architecture
    model = exact(path)
    assert type(model) is type(original) and model.config.max_position_embeddings == 2**17
    torch.testing.assert_close(output(model, IDS), output(original, IDS), atol=1e-3, rtol=1e-3)
    assert tg.save_model(model, tmp_path / "again.gguf", torch_only=True).read_bytes() == path.read_bytes()


def test_a_window_that_llama_cpp_ignores_ends_its_context(tmp_path):
    assert tg.GGUFFile(family_file(tmp_path, "phi3", sliding_window=2047)).metadata["phi3.context_length"] == 2047


@pytest.mark.parametrize("format", ["Q8_1", "Q8_K"])
def test_formats_for_activations_are_written_only_by_choice(tmp_path, format):
    model, formats = tiny_model(intermediate_size=256), {"ffn_down": format}
    with pytest.raises(ValueError, match=f"crashes on blk.0.ffn_down.weight in {format}.*Q8_0.*torch_only=True"):
        tg.save_model(model, tmp_path / "a.gguf", formats=formats)
    assert not any(tmp_path.iterdir())
    path = tg.save_model(model, tmp_path / "a.gguf", formats=formats, torch_only=True)
    assert tg.GGUFFile(path).tensors["blk.0.ffn_down.weight"].format.name == format


def test_a_file_that_llama_cpp_never_ran_can_still_be_quantized(tmp_path):
    with pytest.raises(ValueError, match=r"would not run .*clamp_kqv.*torch_only=True"):
        tg.save_model(family_model("olmoe"), tmp_path / "a.gguf")
    model = exact(tg.save_model(family_model("olmoe"), tmp_path / "a.gguf", torch_only=True))
    with pytest.warns(match=r"as with the model's own file, llama.cpp .*clamp_kqv"):
        assert exact(tg.save_model(model, tmp_path / "b.gguf", preset="Q8_0")).config.clip_qkv == 0.5


def phi_3s_tokenizer():
    (tokenizer := sentencepiece_tokenizer()).add_tokens(["<|endoftext|>"], special_tokens=True)
    return tokenizer


@pytest.mark.parametrize(
    ("folder", "tokenizer", "name"),
    [
        ("", byte_level_tokenizer, "phi 3"),
        ("from-Phi-3-to-4", byte_level_tokenizer, "from-Phi 3-to-4"),
        ("Phi-3-mini", phi_3s_tokenizer, "Phi-3-mini"),
        ("tuned", phi_3s_tokenizer, "tuned (Phi-3)"),
    ],
)
def test_the_name_says_phi_3_only_of_its_tokenizer(tmp_path, folder, tokenizer, name):
    (model := family_model("phi3")).name_or_path = folder
    assert tg.GGUFFile(tg.save_model(model, tmp_path / "a.gguf", tokenizer())).metadata["general.name"] == name


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_base_model_is_saved_after_a_merge_with_its_files_head(tmp_path, is_tied):
    path = tiny_file(tmp_path, "Qwen3", tie_word_embeddings=is_tied)
    model = tuned(exact(path, model_class=transformers.Qwen3Model)).merge_and_unload()
    saved = exact(tg.save_model(model, tmp_path / "merged.gguf", preset="F32"))
    assert relative_error(output(saved.model, IDS), output(model, IDS)) < 1e-4
    assert torch.equal(saved.lm_head.weight, exact(path).lm_head.weight.dequantize())


@pytest.mark.parametrize("family", ["phi2", "nemotron_h", "qwen3_reranker"])
def test_a_base_model_is_saved_whatever_head_its_class_has(tmp_path, family):
    dense = family_model(family).base_model
    for model in (dense, exact(family_file(tmp_path, family), model_class=type(dense))):
        path = tg.save_model(model, tmp_path / "base.gguf")
        assert relative_error(output(exact(path).base_model, IDS), output(dense, IDS)) < 1e-4
        assert not any(key.endswith(".pooling_type") for key in tg.GGUFFile(path).metadata)


@pytest.mark.parametrize(
    ("family", "settings", "advice"),
    [
        ("gemma4", {"target_modules": ["q_proj", "per_layer_model_projection"]}, "model.per_layer_model_projection"),
        ("gemma3n", {"target_modules": ["altup_projections.0"]}, "model.altup_projections.0"),
        ("deepseek_v4", {"target_modules": [], "target_parameters": ["attn_hc.fn"]}, "attn_hc.fn"),
        ("mamba", {"target_modules": [], "target_parameters": ["mixer.A_log"]}, "mixer.A_log"),
        ("inkling2_loop", {"target_modules": ["embed_tokens"]}, "model.embed_tokens"),
    ],
)
def test_an_adapter_that_llama_cpp_ignores_is_refused_with_what_to_leave_out(tmp_path, family, settings, advice):
    with pytest.raises(ValueError, match=rf"would ignore .*exclude_modules=\['{advice}'\]"):
        tg.save_adapter(tuned(family_model(family), **settings), tmp_path / "lora.gguf")
    assert not any(tmp_path.iterdir())


def test_an_adapter_on_the_embedding_of_a_headless_decoder_is_refused(tmp_path):
    with pytest.raises(ValueError, match="the head and the embedding are tied"):
        tg.save_adapter(
            tuned(exact(family_file(tmp_path, "qwen3_reranker")), target_modules=["embed_tokens"]), tmp_path / "a"
        )


def test_an_adapter_replaces_an_adapter_but_no_model(tmp_path):
    model, before = tuned(exact(path := tiny_file(tmp_path))), path.read_bytes()
    for _ in range(2):
        tg.save_adapter(model, tmp_path / "lora.gguf")
    with pytest.raises(ValueError, match="no adapter; give it another name"):
        tg.save_adapter(model, path)
    assert path.read_bytes() == before
