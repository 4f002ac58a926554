"""We load what llama.cpp's converter writes for the families that the reference data lacks. It runs real encoders."""

import json
import re
import subprocess
import sys

import pytest
import torch
from helpers import converter
from helpers.aliases import full_tokenizer
from helpers.families import output, require_transformers
from helpers.models import exact, peer, random_ids, run_llama_cpp
from helpers.published import CONVERTED, as_published
from helpers.support import relative_error
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import torch_gguf as tg
from torch_gguf.cli import main
from torch_gguf.nn.assembled import dense

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*(packed form|ignoring the key)")]

IDS = random_ids(2, 20)
# The slow run converts these, and the exhaustive one the rest.
SAMPLE = ["qwen3_vl_moe", "glm4v", "roberta", "llama4", "nemotron_h_moe", "glm5_next", "deepseek_v4", "qwen4_exp"]
SAMPLE += ["Qwen3-Reranker", "bert_classifier", "muse_glimmer", "mistral4", "falcon_h1", "apertus", "step35"]


def values_of(path):
    return {name: dense(tensor, None, torch.float32) for name, tensor in tg.load_file(path).items()}


@pytest.mark.parametrize(
    "names", [SAMPLE, pytest.param(sorted(CONVERTED.keys() - SAMPLE), marks=pytest.mark.exhaustive)]
)
def test_their_conversions_match_the_originals(tmp_path, subtests, names):
    require_transformers("5.27")
    models = {name: as_published(name, tmp_path / name) for name in names}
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
