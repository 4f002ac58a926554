"""Tools that take a model's name, under `enable` and `torch-gguf run`."""

import json
import shutil
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from helpers.families import family_file
from helpers.models import TEXTS, byte_level_tokenizer, edited, exact, random_ids, tiny_file, tiny_model
from helpers.support import relative_error
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoProcessor, AutoTokenizer

import torch_gguf as tg

IDS = random_ids(2, 9)


@pytest.fixture(autouse=True)
def enabled(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with (handle := tg.enable()):
        yield handle


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    file = tiny_file(tmp_path_factory.mktemp("model"), tokenizer=byte_level_tokenizer())
    return file.rename(file.with_name("tiny-Q8_0.gguf"))


def is_packed(model):
    return any(isinstance(weight, tg.GGUFTensor) for weight in model.parameters())


def run(folder, *arguments):
    command = [sys.executable, "-m", "torch_gguf", "run", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


NAMES = {
    "path": lambda path: (path, {}),
    "file": lambda path: (str(path), {}),
    "folder": lambda path: (str(path.parent), {}),
    "tag": lambda path: (f"{path.parent}:Q8_0", {}),
    "gguf_file": lambda path: (str(path.parent), {"gguf_file": path.name}),
}


@pytest.mark.parametrize("form", NAMES)
def test_the_auto_classes(path, tmp_path, form):
    name, options = NAMES[form](path)
    model = AutoModelForCausalLM.from_pretrained(name, precision="exact", **options)
    assert is_packed(model) and torch.equal(model(IDS).logits, exact(path)(IDS).logits)
    assert tg.save_model(model, tmp_path / "again.gguf").read_bytes() == path.read_bytes()
    assert type(base := AutoModel.from_pretrained(model.name_or_path)) is transformers.LlamaModel and is_packed(base)
    assert AutoConfig.from_pretrained(name, use_cache=False, **options).use_cache is False
    for auto in (AutoTokenizer, AutoProcessor):
        assert auto.from_pretrained(name, **options)(TEXTS) == tg.load_tokenizer(path)(TEXTS)
    pipeline = transformers.pipeline("text-generation", name, model_kwargs=options)
    assert is_packed(pipeline.model) and pipeline("Hello", max_new_tokens=2)[0]["generated_text"].startswith("Hello")


def test_a_repository_of_gguf_files(path, monkeypatch):
    def download(repository, name, **options):
        assert (repository, name) == ("org/Tiny-GGUF", path.name)
        return path

    monkeypatch.setattr("torch_gguf.sources.finding._all_files_on_hub", lambda *_, **__: ["README.md", path.name])
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    for name in ("org/Tiny-GGUF", "org/Tiny-GGUF:Q8_0", f"https://huggingface.co/org/Tiny-GGUF/blob/main/{path.name}"):
        assert is_packed(transformers.pipeline("text-generation", name).model)


def test_other_names_load_as_before(path, tmp_path, enabled):
    tiny_model().save_pretrained(tmp_path)
    (tmp_path / "converted.gguf").write_bytes(path.read_bytes())
    assert not is_packed(AutoModelForCausalLM.from_pretrained(tmp_path))
    enabled.__exit__()
    with pytest.raises(OSError):
        AutoModelForCausalLM.from_pretrained(str(path))


def test_a_saved_adapter_finds_its_base(path, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    (tuned := peft.get_peft_model(exact(path), config)).save_pretrained(tmp_path)
    for auto in (peft.AutoPeftModelForCausalLM, AutoModelForCausalLM):
        loaded = auto.from_pretrained(tmp_path, precision="exact")
        assert is_packed(loaded) and relative_error(loaded(IDS).logits, tuned(IDS).logits) < 1e-6


def test_trl_finds_its_tokenizer_and_reference_model(path, tmp_path):
    import datasets
    import trl

    rows = datasets.Dataset.from_list([{"prompt": "Hello", "chosen": " there", "rejected": " no"}] * 2)
    settings = trl.DPOConfig(tmp_path, max_steps=1, use_cpu=True, bf16=False, report_to=[], save_strategy="no")
    trainer = trl.DPOTrainer(exact(path, dequantize=True), args=settings, train_dataset=rows)
    assert is_packed(trainer.ref_model)
    assert trainer.train().training_loss == pytest.approx(0.693, abs=0.02)  # the two models start as one


@pytest.mark.parametrize("pooling, pool", [(1, lambda x: x.mean(0)), (2, lambda x: x[0]), (3, lambda x: x[-1])])
def test_sentence_transformers_pools_as_the_file_says(path, tmp_path, pooling, pool):
    from sentence_transformers import SentenceTransformer

    projection = torch.randn(32, exact(path).config.hidden_size)
    file = edited(
        shutil.copy(path, tmp_path / "a.gguf"), {"llama.pooling_type": pooling}, {"dense_2.weight": projection}
    )
    model = SentenceTransformer(str(file), model_kwargs={"precision": "exact"})
    states = exact(path).model(torch.tensor([tg.load_tokenizer(path).encode("Hello there")]))[0][0]
    assert is_packed(model)
    assert relative_error(model.encode("Hello there", convert_to_tensor=True), projection @ pool(states)) < 1e-5


@pytest.mark.parametrize("family", ["bert_classifier", "qwen3_reranker"])
def test_a_cross_encoder(tmp_path, family):
    from sentence_transformers import CrossEncoder

    file = family_file(tmp_path, family)
    tg.save_model(original := exact(file), file, tokenizer := byte_level_tokenizer())
    texts = "Hello {document}", "there"
    if family == "qwen3_reranker":
        file = edited(file, {"tokenizer.chat_template.rerank": 'Is "{document}" {{ about }} {query}?\n'})
    model = CrossEncoder(str(file), model_kwargs={"precision": "exact"}, activation_fn=torch.nn.Identity())
    inputs = ['Is "there" {{ about }} Hello {document}?\n'] if family == "qwen3_reranker" else texts
    segments = family == "bert_classifier"
    expected = original(**tokenizer(*inputs, return_tensors="pt", return_token_type_ids=segments)).logits
    assert is_packed(model)
    assert relative_error(torch.tensor(model.predict([texts])).view(1, -1), expected) < 1e-5


@pytest.mark.slow
def test_run_gives_a_script_its_arguments_and_its_status(path, tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, transformers\n"
        "print(transformers.AutoModel.from_pretrained(sys.argv[2]).layers[0].mlp.up_proj.weight, sys.argv[1])\n"
        "sys.exit(3)"
    )
    result = run(tmp_path, "script.py", "--help", path)
    assert result.returncode == 3 and "GGUFTensor" in result.stdout and "--help" in result.stdout, result.stderr


@pytest.mark.slow
def test_run_lm_eval(path, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps([{"text": "Hello there, it's 2024"}]))
    task = {"task": "own", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.json"}}}
    task |= {"test_split": "test", "output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    (tmp_path / "own.yaml").write_text(json.dumps(task))
    options = "--tasks", "own", "--include_path", ".", "--device", "cpu"
    result = run(tmp_path, "lm_eval", "--model_args", f"pretrained={path}", *options)
    assert result.returncode == 0 and "bits_per_byte" in result.stdout, result.stderr[-3000:]


@pytest.mark.slow
def test_run_trl_sft(path, tmp_path):
    (tmp_path / "rows").mkdir()
    (tmp_path / "rows/train.json").write_text(json.dumps([{"text": text} for text in TEXTS]))
    options = "--dataset_name", "rows", "--output_dir", "out", "--max_steps", 2, "--use_cpu", "--bf16", "false"
    result = run(tmp_path, "trl", "sft", "--model_name_or_path", path, "--use_peft", *options)
    assert result.returncode == 0, result.stderr[-3000:]
    tuned = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out", precision="exact")
    assert is_packed(tuned) and not torch.equal(tuned(IDS).logits, exact(path)(IDS).logits)
