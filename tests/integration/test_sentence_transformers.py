"""A converted sentence-transformers model gives the original's embeddings and scores."""

import json

import pytest
import sentence_transformers as library
import torch
from helpers.aliases import original, save_checkpoint
from helpers.families import family_model
from helpers.models import TEXTS, byte_level_tokenizer, edited
from helpers.support import relative_error
from sentence_transformers.sentence_transformer import modules

import torch_gguf as tg
from torch_gguf.cli import main

EXACT = {"model_kwargs": {"precision": "exact"}, "device": "cpu"}
BERT_INPUTS = ["input_ids", "token_type_ids", "attention_mask"]
SENTENCES = ["Hello", " ".join(TEXTS)]


@pytest.fixture(autouse=True)
def enabled(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with tg.enable():
        yield


def checkpoint(folder, model):
    (tokenizer := byte_level_tokenizer()).pad_token = "<|endoftext|>"
    tokenizer.chat_template = None
    if model.config.model_type == "bert":
        tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names = BERT_INPUTS
    return str(save_checkpoint(folder / "base", model, tokenizer))


def converted(source, path):
    assert main(["convert", str(source), str(path), "--preset", "F32"]) == 0
    return str(path)


def stored(model, folder):
    model.save(str(folder / "saved"), create_model_card=False)
    return folder / "saved"


def embedder(folder, family, pooling, *later, **settings):
    first = modules.Transformer(checkpoint(folder, original(family).base_model), max_seq_length=12)
    return library.SentenceTransformer(modules=[first, modules.Pooling(64, pooling), *later], device="cpu", **settings)


@pytest.mark.parametrize(
    ("family", "pooling", "later", "settings"),
    [
        ("bert", "mean", lambda: [modules.Normalize()], {"similarity_fn_name": "dot"}),
        ("bert", "max", lambda: [modules.Dense(64, 8), modules.LayerNorm(8)], {"truncate_dim": 6}),
        (
            "qwen3",
            "lasttoken",
            lambda: [modules.Dense(64, 32, False, torch.nn.Identity()), modules.Normalize()],
            {"prompts": {"query": "Find: "}, "default_prompt_name": "query"},
        ),
    ],
)
def test_an_embedder_keeps_its_modules_and_settings(tmp_path, family, pooling, later, settings):
    source = stored(embedder(tmp_path, family, pooling, *later(), **settings), tmp_path)
    theirs, path = library.SentenceTransformer(str(source), device="cpu"), converted(source, tmp_path / "a.gguf")
    for each in path, converted(path, tmp_path / "again.gguf"):
        ours = library.SentenceTransformer(each, **EXACT)
        assert (ours.max_seq_length, ours.similarity_fn_name) == (12, theirs.similarity_fn_name)
        assert relative_error(*(model.encode(SENTENCES, convert_to_tensor=True) for model in (ours, theirs))) < 1e-4


@pytest.mark.filterwarnings("error::FutureWarning")
def test_the_flags_of_older_poolings_keep_their_order(tmp_path):
    source = stored(embedder(tmp_path, "bert", ("cls", "mean")), tmp_path)
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": False, "pooling_mode_cls_token": True}
    (source / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 64} | flags))
    models = [
        library.SentenceTransformer(each, device="cpu")
        for each in (converted(source, tmp_path / "a.gguf"), str(source))
    ]
    assert relative_error(*(model.encode(SENTENCES, convert_to_tensor=True) for model in models)) < 1e-4


@pytest.mark.parametrize("activation", [torch.nn.Identity(), torch.nn.Tanh()])
def test_a_reranker_keeps_its_activation_and_its_longest_input(tmp_path, activation):
    base = checkpoint(tmp_path, family_model("bert_classifier", num_labels=1))
    theirs = library.CrossEncoder(base, activation_fn=activation, max_length=12, device="cpu")
    path, pairs = converted(stored(theirs, tmp_path), tmp_path / "a.gguf"), [SENTENCES, SENTENCES[::-1]]
    ours, chosen = (library.CrossEncoder(path, activation_fn=own, **EXACT) for own in (None, torch.nn.Sigmoid()))
    assert type(ours.activation_fn) is type(activation) and type(chosen.activation_fn) is torch.nn.Sigmoid
    assert ours.max_seq_length == 12
    assert relative_error(*(model.predict(pairs, convert_to_tensor=True) for model in (ours, theirs))) < 1e-4


@pytest.mark.parametrize("keys", [{}, {"gemma-embedding2.pooling_type": 1}], ids=["no pooling", "mean"])
def test_embedding_gemma_2_reports_the_width_of_its_projection(tmp_path, keys):
    path = tg.save_model(family_model("gemma_embedding2"), tmp_path / "a.gguf", byte_level_tokenizer(), "F32")
    model = library.SentenceTransformer(str(edited(path, {"gemma-embedding2.pooling_type": None} | keys)), **EXACT)
    assert model.get_embedding_dimension() == model.encode("Hello").shape[0] == 96 != model[0].config.hidden_size


def test_a_file_cannot_name_code_to_run(tmp_path):
    path = tmp_path / "a.gguf"
    converted(stored(embedder(tmp_path, "bert", "mean"), tmp_path), path)
    dense = {"kind": "Dense", "arguments": {"activation_function": "torch.hub.list"}, "shapes": {}}
    for module, cause in (dense, "none of torch.nn's"), (dense | {"kind": "Router"}, "does not know"):
        with pytest.raises(tg.GGUFError, match=cause):
            library.SentenceTransformer(str(edited(path, {"sentence_transformers.modules": [json.dumps(module)]})))


def test_an_old_release_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "__version__", "5.3.0")
    tg.save_file({}, tmp_path / "a.gguf", {"general.architecture": "bert"})
    for model_class in library.SentenceTransformer, library.CrossEncoder:
        with pytest.raises(ImportError, match=r"sentence-transformers 5\.4 or later, but 5\.3\.0"):
            model_class(str(tmp_path / "a.gguf"))
