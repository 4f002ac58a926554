"""`generate` spares a long prompt most of the last MLP, and nobody can tell."""

import pytest
import torch
from helpers.families import family_file
from helpers.generating import DEVICE, generate, load
from helpers.models import random_ids

import torch_gguf as tg

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="only the CPU's kernels keep a token's bits in a shorter call")

PROMPT = random_ids(2, 100)


@pytest.fixture
def widths(monkeypatch):
    """The tokens of each call of a packed layer that Python makes."""
    found, first_step = [], tg.nn.shared_result
    monkeypatch.setattr(tg.nn, "shared_result", lambda layer, x: found.append(x.shape[-2]) or first_step(layer, x))
    return found


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
def test_the_first_logits_keep_their_bits(tmp_path, isa, widths, family, dtype):
    model = load(family_file(tmp_path, family), "fast", dtype)
    found = generate(model, PROMPT, tokens=1).logits[0]
    assert min(widths[:-1]) < 50
    with torch.no_grad():
        assert torch.equal(found, model(PROMPT, logits_to_keep=1).logits[:, 0].float())


def test_hidden_states_and_hooks_get_every_token(tmp_path):
    model, seen = load(family_file(tmp_path, "llama"), "fast"), []
    with torch.no_grad():
        expected = model.model(PROMPT).last_hidden_state
    assert torch.equal(generate(model, PROMPT, tokens=1, output_hidden_states=True).hidden_states[0][-1], expected)
    model.model.norm.register_forward_hook(lambda module, inputs, output: seen.append(output))
    generate(model, PROMPT, tokens=1)
    assert torch.equal(seen[0], expected)
