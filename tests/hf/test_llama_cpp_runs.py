"""What we write, llama.cpp runs as the same model. What it would not, we refuse to write."""

import ast
import contextlib
import re

import pytest
import torch
from helpers.aliases import original
from helpers.families import YARN, output, rope, sampled
from helpers.llama_cpp import RefusedError, llama_output
from helpers.models import VOCAB_SIZE, byte_level_tokenizer, edited, exact, random_ids, tiny_model
from helpers.ollama import OLLAMA, as_blob, as_embedding_blob
from helpers.released import GEMMA3N, LLAMA3, RELEASED, TIED, UNTIED, all_linear, released_model, windows
from helpers.sampled_families import SAMPLED
from helpers.support import relative_error
from helpers.tuning import EXPERTS, tuned

import torch_gguf as tg
from torch_gguf.quantization.presets import TYPES

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*(llama.cpp|ignoring the key)")]

IDS = random_ids(1, 24) % (VOCAB_SIZE - 8)  # Inkling's last rows are padding.
TOKENIZER = byte_level_tokenizer()  # smaller than the embedding, as released ones are


def distance(model, path, adapter=None):
    """Between llama.cpp on the file and the model: of logits, an encoder's states, or a classifier's scores."""
    expected, name = output(model, IDS), type(model).__name__
    if not name.endswith("Classification"):
        kind = "logits" if model.can_generate() else "states"
        return relative_error(llama_output(path, IDS, kind, adapter), expected)
    scores = llama_output(path, IDS, "pooled", adapter)
    if name.startswith("Qwen3"):  # It gives probabilities.
        scores = (scores / scores[:, -1:]).log()[:, :-1]
        expected = expected if expected.shape[1] == 1 else (expected - expected[:, -1:])[:, :-1]
    return relative_error(scores, expected)


def bound(model):
    """ggml looks GELU up in float16, which the many norms of a random Gemma magnify."""
    return 0.006 if "Gemma" in type(model).__name__ else 0.002


def refused_modules(path):
    with pytest.raises(ValueError, match="would ignore") as refusal:
        tg.save_adapter(all_linear(exact(path)), path.with_name("lora.gguf"))
    return ast.literal_eval(re.search(r"exclude_modules=(\[.*?\])", str(refusal.value))[1])


IGNORED_IN_PART = {"Gemma-3n", "Gemma-4-E2B", "nemotron_h_moe", "glm4_moe_lite", "glm_dsa", "GLM-5-Next"}
IGNORED_IN_PART |= {"DeepSeek-V2-Lite", "DeepSeek-V3", "DeepSeek-V4"}
IGNORED_IN_PART |= {"mistral4", "deepseek_v32", "minicpm3", "youtu", "kimi_linear", "gemma_embedding2"}
IGNORED_IN_PART |= {"Qwen3-Reranker", "Qwen3-Reranker-seq-cls"}
IGNORED_IN_PART |= {"bert_classifier", "modern_bert_classifier", "xlm_roberta_classifier"}


# The rest have 64 layers, or have one check in the default run and nothing that is theirs alone.
SAMPLE = [name for name, (family, _) in RELEASED.items() if family not in SAMPLED and name != "Command-R-Plus"]
SAMPLE += ["lfm3", "muse_glimmer", "mistral4", "gemma_embedding2", "hunyuan_moe", "Falcon-H1-Tiny", "apertus"]
SAMPLE += ["kimi_linear", "minimax_m3", "step35", "laguna"]


@pytest.mark.parametrize("name", sampled(RELEASED, SAMPLE))
def test_it_runs_our_file_and_our_adapter(tmp_path, name):
    model, adapter = released_model(name), tmp_path / "lora.gguf"
    path = tg.save_model(model, tmp_path / "model.gguf", TOKENIZER, "F32")
    assert distance(model, path) < bound(model)
    assert relative_error(output(exact(path), IDS), output(model, IDS)) < 1e-4

    advice = refused_modules(path) if name in IGNORED_IN_PART else []  # The way out must work.
    tg.save_adapter(adapted := all_linear(exact(path), *advice), adapter)
    assert relative_error(output(adapted, IDS), output(model, IDS)) > 10 * bound(model)
    assert distance(adapted.get_base_model(), path, adapter) < bound(model)


@pytest.mark.parametrize(
    "name", ["Gemma-4-E2B", "nemotron_h_moe", "DeepSeek-V3", "glm_dsa", "GLM-5-Next", "bert_classifier"]
)
def test_it_does_ignore_the_updates_that_we_refuse(tmp_path, name):
    path = tg.save_model(released_model(name), tmp_path / "model.gguf", TOKENIZER, "F32")
    # A file holds kv_b_proj in pieces that no update can follow.
    adapted = tuned(exact(path), target_modules=[each for each in refused_modules(path) if "kv_b" not in each])
    tg.save_adapter(adapted, tmp_path / "lora.gguf", torch_only=True)
    assert relative_error(output(adapted, IDS), output(exact(path), IDS)) > 0.01
    assert distance(exact(path), path, tmp_path / "lora.gguf") < bound(adapted.get_base_model())
    assert (
        relative_error(output(tg.load_adapter(exact(path), tmp_path / "lora.gguf"), IDS), output(adapted, IDS)) < 1e-4
    )


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Gemma-4-26B", {"target_modules": [], "target_parameters": EXPERTS}),
        ("gpt_oss", {"target_modules": [], "target_parameters": EXPERTS}),
        ("Inkling-2-Loop", {"target_modules": ["lm_head"]}),
        ("EmbeddingGemma", {"target_modules": ["embed_tokens"]}),
        ("qwen3", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("t5_encoder", {"target_modules": ["shared", "q"]}),
    ],
)
def test_it_applies_adapters_on_what_all_linear_leaves_out(tmp_path, name, settings):
    path = tg.save_model(released_model(name), tmp_path / "model.gguf", TOKENIZER, "F32")
    tg.save_adapter(adapted := tuned(exact(path), **settings), adapter := tmp_path / "lora.gguf")
    assert distance(adapted.get_base_model(), path, adapter) < bound(adapted.get_base_model())
    assert relative_error(output(tg.load_adapter(exact(path), adapter), IDS), output(adapted, IDS)) < 1e-4


WITH_A_FORM = [
    ("mixtral", {"sliding_window": 6}),
    ("granite_hybrid_moe", {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}),
    ("Granite-4.0-Micro", {"position_embedding_type": "nope"}),
    ("DeepSeek-V3", {"topk_group": 4}),
    ("DeepSeek-V4", {"num_key_value_heads": 2, "n_shared_experts": 2, "norm_topk_prob": False}),
    ("DeepSeek-V2-Lite", {"n_group": 4, "topk_group": 2}),
    *((name, TIED) for name in ("olmo2", "OLMoE", "qwen2_moe", "nemotron", "stablelm", "gpt_neox", "minimax_m2")),
]


@pytest.mark.parametrize(("name", "changes"), WITH_A_FORM)
def test_it_runs_a_changed_model_for_which_there_is_a_form(tmp_path, name, changes):
    model = released_model(name, **changes)
    path = tg.save_model(model, tmp_path / "model.gguf", TOKENIZER, "F32")
    assert distance(model, path) < bound(model)
    assert relative_error(output(exact(path), IDS), output(model, IDS)) < 1e-4


GLOBAL = {"full_attention": rope()["rope_parameters"]}
WITHOUT_A_FORM = [
    ("Phi-4", {"sliding_window": 6}, "window of 6"),
    ("starcoder2", {"use_bias": False}, "needs blk.N.attn_output.bias"),
    ("qwen3", {"attention_bias": True}, "no place for blk.0.attn_output.bias"),
    ("qwen3", LLAMA3, "no place for rope_freqs"),
    ("qwen3", rope("yarn", **YARN, beta_fast=1.0, beta_slow=0.1), "yarn_beta_fast=32"),
    ("seed_oss", {"mlp_bias": True}, "no place for blk.0.ffn"),
    ("gemma2", UNTIED, "a head that is not the embedding"),
    ("Command-R", {"use_qk_norm": True}, "64 layers"),
    ("Command-R7B", {"head_dim": 32}, "as wide as the model"),
    ("SmolLM3", {"no_rope_layers": [0, 1, 1, 1]}, "every 4th layer"),
    ("llama4", {"attention_chunk_size": 6}, "chunk_size=8192"),
    ("llama4", {"use_qk_norm": False}, "128 experts"),
    ("OLMo-3", {"rope_parameters": GLOBAL | {"sliding_attention": {"rope_theta": 50.0}}}, "one rope_theta"),
    ("OLMoE", {"clip_qkv": 0.5}, "clamp_kqv"),
    ("OLMoE", {"num_key_value_heads": 2}, "as many key-value heads"),
    ("Qwen3.5", {"linear_value_head_dim": 32}, "linear_key_head_dim"),
    ("Qwen4", {"ple_embed_dim": 128}, "ple_embed_dim"),
    ("Mamba", {"expand": 4}, "twice as wide"),
    ("mamba2", {"use_conv_bias": False}, "bias in each convolution"),
    ("LFM2", {"conv_bias": True}, "no place for blk.0.shortconv.conv.bias"),
    ("lfm2_moe", {"routed_scaling_factor": 0.5}, "expert_weights_scale"),
    ("granite_hybrid_moe", {"layer_types": ["attention"] * 2}, "finetuned"),
    ("DeepSeek-V2-Lite", {"n_group": 2, "topk_group": 1, "topk_method": "group_limited_greedy"}, "best two"),
    ("DeepSeek-V3", rope("yarn", **YARN), "mscale"),
    ("GLM-4.5", {"n_shared_experts": 0}, "shared expert"),
    ("Gemma-4-E2B", {**windows(3, 6), "num_kv_shared_layers": 2}, "last two layers"),
    (
        "Gemma-3n",
        GEMMA3N | windows(2, 2) | {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0] * 2},
        "95%",
    ),
    ("EXAONE-4.0-32B", windows(2, 2), "64 layers"),
    ("trinity", windows(2, 4), "every 4th layer"),
    ("lfm3", {"use_attention_gate": False}, "needs blk.N.attn_gate"),
    ("mellum", {"mlp_layer_types": ["dense", "sparse"]}, "experts in every layer"),
    ("kimi_linear", {"q_lora_rank": 32}, "q_lora_rank"),
    ("mimo2", {"routed_scaling_factor": 2.0}, "expert_weights_scale"),
    ("ernie_moe", {"moe_layer_start_index": 0, "moe_layer_interval": 2}, "interleave_moe_layer_step"),
    ("dots1", {"num_key_value_heads": 2}, "as many key-value heads"),
    ("jais2", {"mlp_bias": False}, "needs blk.N.ffn_up.bias"),
    ("T5", {"num_decoder_layers": 3}, "no deeper"),
]


@pytest.mark.parametrize(("name", "changes", "cause"), WITHOUT_A_FORM)
def test_what_it_would_not_run_is_written_only_by_choice(tmp_path, name, changes, cause):
    model, path = released_model(name, **changes), tmp_path / "model.gguf"
    with pytest.raises(ValueError, match=f"llama.cpp would not run .*{cause}.*torch_only=True"):
        tg.save_model(model, path, TOKENIZER)
    assert not any(tmp_path.iterdir())
    tg.save_model(model, path, TOKENIZER, torch_only=True)
    assert relative_error(output(exact(path), IDS), output(model, IDS)) < 1e-4
    with contextlib.suppress(RefusedError):
        assert distance(model, path) > 5 * bound(model)


@pytest.mark.parametrize(("name", "width"), [("qwen3", 96), ("LFM2", 32)])
def test_it_applies_a_projection_to_another_width(tmp_path, name, width):
    model = released_model(name).base_model
    model.dense_2 = torch.nn.Linear(64, width)
    path = edited(tg.save_model(model, tmp_path / "model.gguf", TOKENIZER), {f"{name.lower()}.pooling_type": 1})
    expected = model.dense_2(output(model, IDS).mean(1))
    assert relative_error(llama_output(path, IDS, "pooled"), expected) < 0.002


SQUARE = {"linear_value_head_dim": 16}
RUNNABLE = {"qwen3_5": SQUARE, "qwen3_5_moe": SQUARE, "lfm2": {"conv_bias": False}}


@pytest.mark.parametrize("blob", OLLAMA)
def test_it_runs_ollamas_blobs_saved_again(tmp_path, blob):
    family, changes, *_ = OLLAMA[blob]
    model = (
        released_model("Gemma-3n") if family == "gemma3n" else original(family, **changes | RUNNABLE.get(family, {}))
    )
    loaded = exact(as_blob(tg.save_model(model, tmp_path / "model.gguf", TOKENIZER, "F32"), blob))
    assert distance(model, tg.save_model(loaded, tmp_path / "again.gguf")) < bound(model)


def test_it_runs_ollamas_embedding_gemma_saved_again(tmp_path):
    model = released_model("EmbeddingGemma")
    blob, first, second = as_embedding_blob(tg.save_model(model, tmp_path / "model.gguf", TOKENIZER))
    actual = llama_output(tg.save_model(exact(blob), tmp_path / "again.gguf"), IDS, "pooled")
    assert relative_error(actual, output(model, IDS).mean(1) @ first.T @ second.T) < bound(model)


def test_it_runs_phi_4_from_a_folder_named_phi3(tmp_path):
    (model := released_model("Phi-4")).name_or_path = "phi3"
    path = tg.save_model(model, tmp_path / "model.gguf", TOKENIZER)
    assert distance(model, path) < bound(model)
    with pytest.raises(RefusedError):
        distance(model, edited(path, {"general.name": "phi3"}))


def test_it_runs_every_format_that_we_do_not_refuse(tmp_path, subtests):
    model = tiny_model(hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    for format in TYPES:
        with subtests.test(format):
            options = {"formats": {"ffn_down|token_embd": format}}
            try:
                path = tg.save_model(model, tmp_path / "model.gguf", TOKENIZER, **options)
            except ValueError:
                path = tg.save_model(model, tmp_path / "model.gguf", TOKENIZER, torch_only=True, **options)
                with pytest.raises(RefusedError):
                    distance(model, path)
            else:
                assert distance(exact(path), path) < 0.03  # It rounds the matmul's input.
