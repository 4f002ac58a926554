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

    def compensate(self, *kinds, chunks=24):
        def originals(name):
            rows, columns = self.values[name].shape
            return self.values[name], Curvature(torch.eye(columns), torch.ones(rows))

        ids = torch.randint(self.student.config.vocab_size, (chunks, 32))
        names = {f"blk.0.{kind}.weight" for kind in kinds}
        return compensate(self.student, self.teacher, ids, names, originals, self.folder / "job")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_last_matrix_makes_up_for_its_layers_error(tmp_path, family):
    pair = Pair(family, tmp_path)
    pair.scale("blk.0.ffn_down.weight", 0.5)
    before = pair.divergence()
    assert pair.compensate("ffn_down") and pair.divergence() < 0.3 * before


@pytest.mark.parametrize(
    "family, spoiled, kinds",
    [
        ("llama", "input_layernorm", ["attn_q", "attn_k"]),
        ("llama", "post_attention_layernorm", ["ffn_gate", "ffn_up"]),
        ("llama", "attn_v", ["attn_output"]),
        ("gpt2", "ln_1", ["attn_qkv"]),
    ],
)
def test_earlier_matrices_learn_what_the_last_cannot_undo(tmp_path, family, spoiled, kinds):
    """The error is not linear behind them. Llama's Q and K have another order of rows in the file."""
    found = []
    for name, trained in {"last": [], "all": kinds}.items():
        (tmp_path / name).mkdir()
        pair = Pair(family, tmp_path / name)
        if spoiled == "attn_v":
            pair.scale("blk.0.attn_v.weight", 0.5)
        else:
            weight = layers_of(pair.student)[0].get_submodule(spoiled).weight
            weight.data = weight * (0.5 + torch.rand_like(weight))
        pair.compensate(*trained, "ffn_down", chunks=200)
        found.append(pair.divergence())
    assert found[1] < 0.9 * found[0]


def test_a_matrix_that_hardly_matters_stays_near_its_values(tmp_path):
    pair = Pair("llama", tmp_path)
    pair.scale("blk.0.attn_output.weight", 1e-3)
    pair.scale("blk.0.ffn_down.weight", 0.5)
    query = layers_of(pair.student)[0].self_attn.q_proj
    before = query.weight.dequantize()
    assert pair.compensate("attn_q", "ffn_down")
    assert relative_error(query.weight.dequantize(), before) < 0.35


def test_a_regression_that_a_norm_would_spoil_is_left_out(tmp_path):
    """Gemma's norm follows its last matrix. With a negative weight, the fit would add to the error."""
    pair = Pair("gemma2", tmp_path)
    for model in pair.student, pair.teacher:
        layers_of(model)[0].post_feedforward_layernorm.weight.fill_(-2)
    original = pair.values["blk.0.ffn_down.weight"].clone()
    pair.scale("blk.0.ffn_up.weight", 0.5 + torch.rand(len(pair.values["blk.0.ffn_up.weight"]), 1))
    pair.scale("blk.0.ffn_down.weight", 0.5 + torch.rand(len(original), 1))
    pair.values["blk.0.ffn_down.weight"] = original
    assert pair.compensate("ffn_down")
    assert relative_error(layers_of(pair.student)[0].mlp.down_proj.weight.dequantize(), original) < 0.01


def test_a_correction_that_does_not_help_is_dropped(tmp_path):
    pair = Pair("llama", tmp_path)
    before = output(pair.student, IDS)
    pair.values["blk.0.ffn_down.weight"] = torch.randn(pair.values["blk.0.ffn_down.weight"].shape)
    assert not pair.compensate("ffn_down") and torch.equal(output(pair.student, IDS), before)


def test_the_ridge_follows_the_noise():
    torch.manual_seed(0)
    x, planted, noise = torch.randn(2, 2000, 64), torch.randn(16, 64) / 8, torch.randn(2, 2000, 16)

    def fit(errors):
        return best_fit(*(sums_of([pair]) for pair in zip(x, errors, strict=True)), torch.eye(16))

    assert relative_error(fit(x @ planted.T), planted) < 0.02
    errors = x @ planted.T + 8 * noise
    plain = torch.linalg.lstsq(x[0], errors[0]).solution.T
    assert relative_error(fit(errors), planted) < 0.65 * relative_error(plain, planted)
    assert fit(torch.stack([x[0], -x[1]]) @ planted.T) is None


def test_a_few_noisy_tokens_spoil_the_fit_less_than_in_least_squares():
    torch.manual_seed(0)
    x, planted = torch.randn(2, 2000, 64), torch.randn(16, 64) / 8
    errors = x @ planted.T + torch.randn(2, 2000, 16) * torch.where(torch.rand(2, 2000, 1) < 0.05, 10, 0.5)
    ours = best_fit(*(sums_of([pair]) for pair in zip(x, errors, strict=True)), torch.eye(16))
    plain = torch.linalg.lstsq(x[0], errors[0]).solution.T
    assert relative_error(ours, planted) < 0.5 * relative_error(plain, planted)
