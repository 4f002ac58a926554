"""Matrices that make up for earlier errors, at the highest effort."""

import pytest
import torch
from helpers.families import family_model, output
from helpers.models import random_ids
from helpers.support import relative_error

import torch_gguf as tg
from torch_gguf.hf.calibration.compensation import compensate
from torch_gguf.hf.calibration.divergence import divergences
from torch_gguf.hf.calibration.matmul_hooks import layers_of, matrices_of
from torch_gguf.hf.calibration.regression import best_fit, sums_of
from torch_gguf.hf.loading.pipeline import open_in_float32
from torch_gguf.quantization.curvature import Curvature

IDS = random_ids(8, 32)


class Pair:
    """A model in Q8_0, which a test spoils, beside its dense original."""

    def __init__(self, family, folder):
        torch.manual_seed(0)
        original, self.folder = family_model(family), folder
        paths = [tg.save_model(original, folder / f"{preset}.gguf", preset=preset) for preset in ("Q8_0", "F32")]
        self.student, self.teacher = map(open_in_float32, paths)
        self.values = tg.load_file(paths[1])

    def scale(self, name, factor):
        self.values[name] = factor * self.values[name]
        (matrix,) = (each for each in matrices_of(self.student) if each.name == name)
        matrix.weight.blocks.copy_(tg.quantize(self.values[name], "Q8_0").blocks)

    def divergence(self):
        return float(divergences(output(self.teacher, IDS), output(self.student, IDS)).mean())

    def compensate(self, *kinds):
        def originals(name):
            rows, columns = self.values[name].shape
            return self.values[name], Curvature(torch.eye(columns), torch.ones(rows))

        chunks = torch.randint(self.student.config.vocab_size, (24, 32))
        names = {f"blk.0.{kind}.weight" for kind in kinds}
        return compensate(self.student, self.teacher, chunks, names, originals, self.folder / "job")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_last_matrix_makes_up_for_its_layers_error(tmp_path, family):
    pair = Pair(family, tmp_path)
    pair.scale("blk.0.ffn_down.weight", 0.5)
    before = pair.divergence()
    assert pair.compensate("ffn_down") and pair.divergence() < 0.3 * before


@pytest.mark.parametrize(
    "family, norm, kinds",
    [
        ("llama", "input_layernorm", ["attn_q", "attn_k", "attn_v"]),
        ("llama", "post_attention_layernorm", ["ffn_gate", "ffn_up"]),
        ("gpt2", "ln_1", ["attn_qkv"]),
    ],
)
def test_matrices_make_up_for_their_shared_input(tmp_path, family, norm, kinds):
    """Only they can undo a wrong norm, since the error is not linear behind them."""
    pair = Pair(family, tmp_path)
    weight = layers_of(pair.student)[0].get_submodule(norm).weight
    weight.data = weight * (0.5 + torch.rand_like(weight))
    before = pair.divergence()
    pair.compensate(*kinds, "ffn_down")
    assert pair.divergence() < 0.1 * before


def test_attentions_output_makes_up_for_its_values(tmp_path):
    pair = Pair("llama", tmp_path)
    pair.scale("blk.0.attn_v.weight", 0.5)
    before = pair.divergence()
    pair.compensate("attn_output", "ffn_down")
    assert pair.divergence() < 0.1 * before


def test_a_correction_that_does_not_help_is_dropped(tmp_path):
    pair = Pair("llama", tmp_path)
    before = output(pair.student, IDS)
    pair.values["blk.0.ffn_down.weight"] = torch.randn(pair.values["blk.0.ffn_down.weight"].shape)
    assert not pair.compensate("ffn_down") and torch.equal(output(pair.student, IDS), before)


@pytest.mark.parametrize("start", [-5, 0, 5])
def test_the_ridge_follows_the_noise_from_any_start(start):
    torch.manual_seed(0)
    x, planted, noise = torch.randn(2, 2000, 64), torch.randn(16, 64) / 8, torch.randn(2, 2000, 16)

    def fit(errors):
        return best_fit(*(sums_of([pair]) for pair in zip(x, errors, strict=True)), torch.eye(16), start)

    (clean, low), (_, high) = fit(x @ planted.T), fit(x @ planted.T + 6 * noise)
    assert relative_error(clean, planted) < 0.02 and low == -5 and -1 <= high <= 1
    assert fit(torch.stack([x[0], -x[1]]) @ planted.T)[0] is None


def test_a_few_noisy_tokens_spoil_the_fit_less_than_in_least_squares():
    torch.manual_seed(0)
    x, planted = torch.randn(2, 2000, 64), torch.randn(16, 64) / 8
    errors = x @ planted.T + torch.randn(2, 2000, 16) * torch.where(torch.rand(2, 2000, 1) < 0.05, 10, 0.5)
    ours, _ = best_fit(*(sums_of([pair]) for pair in zip(x, errors, strict=True)), torch.eye(16), 0)
    plain = torch.linalg.lstsq(x[0], errors[0]).solution.T
    assert relative_error(ours, planted) < 0.5 * relative_error(plain, planted)
