"""We load what llama.cpp's converter writes for the families that the reference data lacks. It runs real encoders."""

import json
import re
import subprocess
import sys

import pytest
import torch
from helpers import converter
from helpers.aliases import ALIASES, full_tokenizer, original, save_checkpoint
from helpers.families import YARN, output, require_transformers
from helpers.models import exact, peer, random_ids, run_llama_cpp
from helpers.support import relative_error
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import torch_gguf as tg
from torch_gguf.cli import main
from torch_gguf.nn.assembled import dense

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*(packed form|ignoring the key)")]

IDS = random_ids(2, 20)
NOMIC = {"n_positions": 8192, "n_inner": 96, "activation_function": "swiglu", "rotary_emb_fraction": 1.0}
NOMIC |= dict.fromkeys(["causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm"], False)
NOMIC |= {"rotary_emb_interleaved": False, "rotary_emb_scale_base": None}

# With what the converter needs in config.json that transformers no longer writes.
CONVERTED = {
    **{name: {} for name in ALIASES},
    **{name: {} for name in ("ministral3", "seed_oss", "llama4", "gemma3n", "lfm2_moe", "nemotron_h_moe")},
    "gemma_embedding": {"sliding_window": 6},
    "modern_bert": {"global_attn_every_n_layers": 3},
    "modern_bert_classifier": {"global_attn_every_n_layers": 3},
    "granite_hybrid": {"layer_types": ["mamba", "attention"]},
    "granite_hybrid_moe": {"layer_types": ["mamba", "attention"]},
    "nemotron_h": {"hybrid_override_pattern": "M-*"},
    "nomic_bert": NOMIC,
    "glm_dsa": {},
    "glm5_next": {},
    "deepseek_v4": {"compress_ratios": [0, 4, 128], "num_hash_layers": 1, "qk_rope_head_dim": 64},
    "qwen4_exp": {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2},
    "inkling2_loop": {
        "loop_config": {"core_start": 1, "core_end": 3, "num_passes": 3, "gate_rank": 64, "is_varloop": False}
    },
    "Qwen3-Reranker": {},
    "bert_classifier": {},
}


# What llama.cpp takes for granted.
CHANGES = {"gemma_embedding": {"layer_types": None, "num_hidden_layers": 6}}


def as_published(name, folder):
    model = original("qwen3" if name == "Qwen3-Reranker" else name, **CHANGES.get(name, {}))
    for key, weight in model.named_parameters() if name == "deepseek_v4" else ():
        if ".experts." in key:
            weight.sign_().div_(8)  # which MXFP4 holds
    save_checkpoint(folder, model, full_tokenizer(), **CONVERTED[name])
    settings, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    if name == "nemotron_h":  # The converter takes any config that has a router's keys for one with experts.
        del settings["num_experts_per_tok"], settings["n_routed_experts"]
    if name == "glm5_next":
        sizes = {"num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0}
        settings["text_config"] |= {"linear_attn_config": sizes, "mla_use_nope": True}
    if name == "deepseek_v4":
        settings |= {"rope_scaling": {"rope_type": "yarn", **YARN}}
        del settings["rope_parameters"]
        names = {"embed_tokens": "embed", "hc_head.hc_": "hc_head_", "attn.norm": "attn.kv_norm", "model.": ""}
        for old, new in names.items():
            weights = {key.replace(old, new): each for key, each in weights.items()}
        for key in [key for key in weights if ".ffn.experts." in key]:
            codes = torch.where(weights[key] < 0, 10, 2 * weights[key].sign()).to(torch.uint8)  # 1 and -1
            weights[key] = codes[:, ::2] | codes[:, 1::2] << 4
            weights[key.replace(".weight", ".scale")] = torch.full_like(codes[:, ::32], 127 - 3)
    if name in ("nemotron_h", "glm5_next", "deepseek_v4", "qwen4_exp"):
        (folder / "published.json").write_text(json.dumps(settings))
    if name == "nomic_bert":
        (folder / "tokenizer.json").write_text(json.dumps({"model": {"type": "WordPiece"}}))
    if name == "qwen3_vl_moe":
        weights = {key: each.mT if ".experts." in key else each for key, each in weights.items()}
    save_file({key: each.contiguous().clone() for key, each in weights.items()}, folder / "model.safetensors")
    return model


def values_of(path):
    return {name: dense(tensor, None, torch.float32) for name, tensor in tg.load_file(path).items()}


def test_their_conversions_match_the_originals(tmp_path, subtests):
    require_transformers("5.27")
    models = {name: as_published(name, tmp_path / name) for name in CONVERTED}
    source = peer("llama_cpp_python-*/vendor/llama.cpp")
    subprocess.run([sys.executable, converter.__file__, source, *(tmp_path / name for name in models)], check=True)
    for name, model in models.items():
        with subtests.test(name):
            path, expected = tmp_path / name / "theirs.gguf", output(model, IDS)
            assert not (failure := path.with_name("failure")).exists(), failure.read_text()[-400:]
            if name == "Qwen3-Reranker":
                expected = expected[:, -1, full_tokenizer().convert_tokens_to_ids(["yes", "no"])]
            if name == "bert_classifier":
                expected = model.classifier(model.bert(IDS)[0][:, 0])
                with pytest.warns(match="lacks the pooler"):
                    loaded = exact(path)
            else:
                loaded = exact(path)
            assert relative_error(torch.cat([output(loaded, row[None]) for row in IDS]), expected) < 1e-4
            copy = tg.save_model(loaded, tmp_path / "copy.gguf")
            torch.testing.assert_close(values_of(copy), values_of(path), rtol=0, atol=0)
            assert all(tg.GGUFFile(copy).metadata[key] == value for key, value in tg.GGUFFile(path).metadata.items())


def embed(path, text, *options):
    options = ["--embd-normalize", -1, "--embd-output-format", "array", "--embd-separator", "<#text#>", *options]
    whole = run_llama_cpp("llama-embedding", "-m", path, "-p", text, "-t", 1, *options, until=rb"\]\]\s*$")
    return torch.tensor(
        json.loads(re.sub(rb"-?(nan|inf)", b"NaN", whole))
    )  # After a classifier's scores comes garbage.


SENTENCES = [
    "Berlin has a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Berlin is well known for its museums.",
    "The capital of France is Paris.",
    "How many people like bananas? Nobody has counted them.",
]


def test_it_gives_the_embeddings_of_all_minilm(tmp_path):
    source, path = "sentence-transformers/all-MiniLM-L6-v2", tmp_path / "ours.gguf"
    assert main(["convert", source, str(path), "--preset", "F16"]) == 0
    model, tokenizer = AutoModel.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    expected = torch.cat([output(model, tokenizer(text, return_tensors="pt").input_ids).mean(1) for text in SENTENCES])
    assert relative_error(embed(path, "<#text#>".join(SENTENCES)), expected) < 0.005


def test_it_gives_the_best_passage_of_ms_marco_minilm(tmp_path):
    source, path, query = (
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        tmp_path / "ours.gguf",
        "How many people live in Berlin?",
    )
    assert main(["convert", source, str(path), "--preset", "F16"]) == 0
    pairs = AutoTokenizer.from_pretrained(source)([query] * 4, SENTENCES, padding=True, return_tensors="pt")
    model = AutoModelForSequenceClassification.from_pretrained(source)
    expected = model(**pairs).logits.flatten()
    assert relative_error(tg.from_pretrained(path, dtype=torch.float32)(**pairs).logits.flatten(), expected) < 0.005
    scores = embed(path, "<#text#>".join(f"{query}\t{text}" for text in SENTENCES))[:, 0]
    assert scores.argmax() == expected.argmax()
    # llama.cpp gives every token the first segment's embedding, so its scores are those of the original without types.
    # These put the three poor passages in another order.
    assert relative_error(scores, model(pairs.input_ids, pairs.attention_mask).logits.flatten()) < 0.005
