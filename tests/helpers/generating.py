"""Generating with and without `compile`, on the GPU if there is one."""

import contextlib

import pytest
import torch
import transformers

import torch_gguf as tg
from helpers.families import FAMILIES
from helpers.sampled_families import SAMPLED
from helpers.support import relative_error
from torch_gguf.hf.decoding.generation import without_loop_replay

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load(path, precision="exact", dtype=torch.float32, **options):
    model = tg.from_pretrained(path, precision=precision, device_map=DEVICE, dtype=dtype, **options)
    model.generation_config.eos_token_id, model.generation_config.pad_token_id = None, 0
    return model


def generate(model, ids, tokens=8, **options):
    torch.manual_seed(0)
    options = {"attention_mask": torch.ones_like(ids), "input_ids": ids} | options
    options = {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in options.items()}
    is_reference = options.get("disable_compile")  # which replays nothing
    with without_loop_replay() if is_reference else contextlib.nullcontext():
        return model.generate(max_new_tokens=tokens, return_dict_in_generate=True, output_logits=True, **options)


def assert_same(actual, expected):
    assert torch.equal(actual.sequences, expected.sequences)
    assert relative_error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-4


def assert_matches_eager(model, ids, **options):
    assert_same(generate(model, ids, **options), generate(model, ids, disable_compile=True, **options))


def cache_of(result):
    """The argument that passes a result's cache on."""
    return {name: value for name, value in result.items() if isinstance(value, transformers.Cache)}


LOOPING_EXPERTS = {"dequantize": True, "experts_implementation": "eager"}  # stock code that reads the routing
COMPRESSED = ["glm_dsa", "glm5_next", "deepseek_v4", "qwen4_exp", "deepseek_v32", "minimax_m3"]
WITH_KEYS_AND_STATES = [*(name for name in COMPRESSED if name not in SAMPLED), "inkling2_loop"]  # in one layer
ALL_GENERATING = [name for name, (kind, _) in FAMILIES.items() if kind.endswith(("LM", "LMHeadModel", "Generation"))]
GENERATING = [name for name in ALL_GENERATING if name not in SAMPLED]
KINDS = ["llama", "gemma3", "qwen3_5", "qwen3_moe", "mamba", "t5"]  # full, windowed, hybrid, routed, recurrent, paired


def each_decoder(*quick):
    """Every family without an encoder, as parameters. Only `KINDS` and these run by default."""
    names = [name for name in ALL_GENERATING if not name.endswith("t5")]
    return [pytest.param(name, marks=() if name in (*KINDS, *quick) else pytest.mark.exhaustive) for name in names]


def assert_replays_like_eager(model, eager_calls, precision):
    """With `fast`, sums in another order may round an activation the other way, so the tokens are held the same."""
    ids = torch.randint(
        3, model.config.get_text_config().vocab_size, (2, 9), generator=torch.Generator().manual_seed(0)
    )
    options = {"attention_mask": torch.tensor([[1] * 9, [0] * 3 + [1] * 6]), "tokens": 12}
    expected = generate(model, ids, disable_compile=True, **options)
    options["prefix_allowed_tokens_fn"] = lambda row, so_far: [int(expected.sequences[row, len(so_far)])]
    in_eager = len(eager_calls)
    for _ in range(2):
        eager_calls.clear()
        error = relative_error(torch.stack(generate(model, ids, **options).logits), torch.stack(expected.logits))
        assert error < (1e-4 if precision == "exact" else 0.015)
    assert len(eager_calls) <= in_eager / 4


def with_forward(path, change):
    class Changed(transformers.LlamaForCausalLM):
        def forward(self, input_ids=None, attention_mask=None, position_ids=None, **options):
            out = super().forward(input_ids, attention_mask, position_ids, **options)
            out.logits = change(out.logits, position_ids)
            return out

    return tg.compile(load(path, model_class=Changed))
