"""What people do with a transformers model gives, with a packed one, what it gives with the original."""

import json

import pytest
import torch
import transformers
from helpers.families import family_file, family_model, output
from helpers.models import TEXTS, byte_level_tokenizer, exact, random_ids, tiny_file, tiny_model
from helpers.support import relative_error
from torch.export import Dim

import torch_gguf as tg

pytestmark = pytest.mark.filterwarnings("error:.* has no packed form")

PROMPTS = ["Hello", "lines with CRLF and tabs", "It's 2024"]
TOKENS = {"bos_token_id": 1, "eos_token_id": [0, 2]}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_file(tmp_path_factory.mktemp("model"), tokenizer=byte_level_tokenizer(), **TOKENS)


@pytest.fixture
def model(path):
    return exact(path)


@pytest.fixture
def original():
    return tiny_model(**TOKENS)


@pytest.fixture
def tokenizer(path):
    tokenizer = tg.load_tokenizer(path, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


@pytest.mark.parametrize("inputs", [PROMPTS, [{"role": "user", "content": "Hello"}]], ids=["batch", "chat"])
def test_pipeline(model, original, tokenizer, inputs):
    def answers(model, **options):
        pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
        return pipeline(inputs, max_new_tokens=6, do_sample=False, **options)

    assert answers(model, batch_size=3) == answers(original)


def test_a_left_padded_batch(model, original, tokenizer):
    options = {"max_new_tokens": 6, "min_new_tokens": 6}
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    assert not batch.attention_mask[0, 0]
    alone = [original.generate(**tokenizer(text, return_tensors="pt"), **options)[0, -6:] for text in PROMPTS]
    assert torch.equal(model.generate(**batch, **options)[:, -6:], torch.stack(alone))


def test_beam_search(model, original):
    options = {"num_beams": 3, "num_return_sequences": 2, "return_dict_in_generate": True, "output_scores": True}
    actual, expected = (each.generate(random_ids(2, 5), max_new_tokens=8, **options) for each in (model, original))
    assert torch.equal(actual.sequences, expected.sequences)
    assert relative_error(actual.sequences_scores, expected.sequences_scores) < 1e-5


def test_assisted_generation(model, original, tmp_path):
    tg.save_model(original, tmp_path / "draft.gguf", None, "Q4_0")
    draft, calls, ids = tg.from_pretrained(tmp_path / "draft.gguf"), [], random_ids(1, 5).repeat(1, 2)
    draft.register_forward_hook(lambda *_: calls.append(1))
    expected = original.generate(ids, max_new_tokens=16)
    assert torch.equal(model.generate(ids, max_new_tokens=16, assistant_model=draft), expected) and calls
    assert torch.equal(model.generate(ids, max_new_tokens=16, prompt_lookup_num_tokens=3), expected)


def test_forward_hooks_see_and_change_activations(model, original):
    def run(model):
        seen = []
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
                module.register_forward_hook(lambda module, inputs, out, name=name: seen.append((name, out)))
        model.model.layers[0].mlp.down_proj.register_forward_hook(lambda module, inputs, out: -out)
        model.lm_head.register_forward_pre_hook(lambda module, inputs: inputs[0].flip(-1))
        model(random_ids(2, 5))
        return dict(seen)

    actual, expected = run(model), run(original)
    assert list(actual) == list(expected) and len(actual) == 16
    assert all(relative_error(actual[name], expected[name]) < 1e-5 for name in expected)


def test_hidden_states_and_attentions(path, original):
    original.set_attn_implementation("eager")
    actual, expected = (
        each(random_ids(2, 5), output_hidden_states=True, output_attentions=True)
        for each in (exact(path, attn_implementation="eager"), original)
    )
    for name, count in [("hidden_states", 3), ("attentions", 2)]:
        assert len(actual[name]) == count
        assert relative_error(torch.stack(actual[name]), torch.stack(expected[name])) < 1e-5


def test_lm_evaluation_harness_on_a_local_task(model, original, path, tmp_path):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    rows = [{"text": text, "choices": ["world", "spaces", "tabs"], "label": i % 3} for i, text in enumerate(TEXTS)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "doc_to_text": "text",
    }
    tasks = {
        "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
        "answer": {"doc_to_target": "text", "generation_kwargs": {"until": ["\n"], "max_gen_toks": 4}},
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | data | task))
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)

    def responses(model):
        harness = HFLM(model, tokenizer=tg.load_tokenizer(path), batch_size=2)
        results = lm_eval.simple_evaluate(harness, tasks=list(tasks), task_manager=manager, bootstrap_iters=0)
        choices, answers = ([row["filtered_resps"] for row in results["samples"][name]] for name in tasks)
        return torch.tensor(choices), answers

    actual, expected = responses(model), responses(original)
    assert relative_error(actual[0], expected[0]) < 1e-5 and actual[1] == expected[1]


def exported(model, strict=False):
    shapes = {"input_ids": {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, "use_cache": None}
    inputs = {"input_ids": random_ids(2, 7), "use_cache": False}
    return torch.export.export(model, (), inputs, dynamic_shapes=shapes, strict=strict)


def packed_products(program):
    return sum(node.target is torch.ops.torch_gguf.linear.default for node in program.graph.nodes)


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_export_keeps_the_weights_packed(model, original, tmp_path, strict):
    ids, program = random_ids(3, 11), exported(model, strict)
    lowered = program.run_decompositions()
    assert packed_products(lowered) == 15
    for name, each in [("whole", program), ("lowered", lowered)]:
        torch.export.save(each, tmp_path / f"{name}.pt2")
        logits = torch.export.load(tmp_path / f"{name}.pt2").module()(input_ids=ids, use_cache=False).logits
        assert relative_error(logits, output(original, ids)) < 1e-5
        assert sum(map(torch.numel, each.state_dict.values())) < 1.1 * original.num_parameters()


@pytest.mark.parametrize(
    "family",
    ["deepseek_v3", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("mixtral", "gpt2", "gpt_oss"))],
)
def test_export_of_experts_and_of_layers_that_are_not_stock(tmp_path, family):
    program, ids = exported(exact(family_file(tmp_path, family))), random_ids(3, 11)
    logits = program.module()(input_ids=ids, use_cache=False).logits
    assert relative_error(logits, output(family_model(family), ids)) < 1e-4
