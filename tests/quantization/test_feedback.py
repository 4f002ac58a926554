"""Rounding and packing apart, error feedback, and the size budget."""

import itertools

import gguf
import pytest
import torch

import torch_gguf as tg
from torch_gguf import ops
from torch_gguf.formats import FORMATS
from torch_gguf.quantization import refitting
from torch_gguf.quantization.budget import Option, allocate, estimate_losses
from torch_gguf.quantization.codes import can_recode, rounder_for, scales_and_offsets, set_symbols
from torch_gguf.quantization.curvature import (
    COLUMN_SHRINKAGE,
    ROW_SHRINKAGE,
    Curvature,
    eliminate,
    eliminate_in_runs,
    regularized,
)
from torch_gguf.quantization.feedback import encode_band, encode_with_feedback
from torch_gguf.quantization.polishing import polish
from torch_gguf.quantization.refitting import Coupling, coupling_of, refit

each_format = pytest.mark.parametrize("format", [*filter(can_recode, FORMATS.values())], ids=lambda format: format.name)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def decoded(blocks, format):
    """By the gguf package, where that has the format."""
    if format.name in ("Q1_0", "Q2_0"):
        return ops.dequantize(blocks, format.name, torch.float32)
    return torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[format.name]))


def correlated(size, steepness=4):
    samples = torch.randn(4 * size, size) * torch.linspace(0.2, 1, size) ** steepness @ torch.randn(size, size)
    return samples.T @ samples / len(samples)


def cost(error, curvature):
    rows = curvature.rows if curvature.rows.dim() == 2 else curvature.rows.diag()
    return float((rows @ error @ curvature.columns @ error.T).trace() / curvature.columns.trace() / 2)


def with_feedback(weight, format, curvature, polishes=False):
    return decoded(encode_with_feedback(weight.__getitem__, len(weight), format, curvature, polishes), format)


@each_format
def test_new_codes_are_packed_under_the_old_scales(format):
    blocks, rounder = tg.quantize(torch.randn(5, 512), format).blocks, rounder_for(format, torch.device("cpu"))
    scales, offsets = scales_and_offsets(blocks, format)
    steps = ((torch.randn(5, 512) + offsets) / scales).nan_to_num(0, 0, 0).T.contiguous()
    rounded = (rounder(run, torch.rand(rounder.run) + 0.1) for run in steps.split(rounder.run))
    codes, symbols = (torch.cat(each).T for each in zip(*rounded, strict=True))
    set_symbols(blocks, format, symbols)
    torch.testing.assert_close(decoded(blocks, format), scales * codes - offsets, rtol=1e-6, atol=1e-6)


@each_format
def test_with_nothing_to_feed_back_it_rounds_as_well_as_the_encoder(format):
    weight = torch.randn(16, 256)
    ours = with_feedback(weight, format, Curvature(torch.eye(256), torch.ones(16)))
    assert (ours - weight).norm() < 1.04 * (tg.quantize(weight, format).dequantize() - weight).norm()


@each_format
def test_feedback_lowers_the_cost_along_rows_and_then_between_them(format):
    weight, curvature = torch.randn(64, 256), Curvature(correlated(256), correlated(64))
    results = [
        tg.quantize(weight, format, curvature.columns.diagonal()).dequantize(),
        with_feedback(weight, format, curvature._replace(rows=curvature.rows.diagonal())),
        with_feedback(weight, format, curvature),
    ]
    plain, along, both = (cost(result - weight, curvature) for result in results)
    assert along < 0.9 * plain and both < 0.95 * along


@pytest.mark.parametrize(
    "name, count", [("Q2_0", 8), ("Q4_0", 19), ("Q4_1", 8), ("Q2_K", 8), ("Q4_K", 8), ("IQ3_XXS", 8), ("IQ4_NL", 19)]
)
def test_refitting_lowers_the_cost_of_rows_and_raises_none(name, count):
    format, rounder = FORMATS[name], rounder_for(FORMATS[name], torch.device("cpu"))
    width = format.block_size * count
    weight, damped = torch.randn(32, width), regularized(correlated(width), COLUMN_SHRINKAGE)
    columns = eliminate_in_runs(damped, rounder.run)
    first, errors = encode_band(weight, format, rounder, columns)
    second, errors = refit(weight, first, errors, format, coupling_of(damped.clone(), columns.costs_by_index()))
    torch.testing.assert_close(errors, weight - decoded(second, format))
    before, after = ((error @ damped * error).sum(1) for error in (weight - decoded(first, format), errors))
    assert after.sum() < 0.98 * before.sum() and (after <= 1.0001 * before).all()


@pytest.mark.parametrize("name, count", [("Q2_0", 16), ("Q4_0", 19), ("Q4_K", 6), ("IQ3_XXS", 6), ("IQ4_NL", 19)])
def test_polishing_lowers_the_cost_of_a_matrix(name, count):
    width = FORMATS[name].block_size * count
    weight, curvature = torch.randn(100, width), Curvature(correlated(width, 0), correlated(100, 0))
    before, after = (cost(with_feedback(weight, FORMATS[name], curvature, on) - weight, curvature) for on in (0, 1))
    assert after < 0.97 * before


def test_polishing_that_diverges_changes_nothing():
    weight, format, size = torch.randn(5, 64), FORMATS["Q2_0"], 1e4
    rows, columns = (Coupling(torch.eye(n), size * (1 - torch.eye(n)), torch.ones(n)) for n in weight.shape)
    blocks = tg.quantize(weight, format).blocks
    assert torch.equal(polish(weight, blocks, format, rows, columns), blocks)


def test_the_coupling_is_that_of_the_curvature_in_series_with_springs():
    columns, costs = regularized(correlated(32), COLUMN_SHRINKAGE), torch.rand(32) + 0.5
    softened = (columns.double().inverse() + (1 / (refitting._STIFFNESS * costs)).diag()).inverse().float()
    _, shares, importance = coupling_of(columns.clone(), costs)
    found = (shares + torch.eye(32)) * importance[:, None]
    torch.testing.assert_close(found * columns.diagonal().median(), softened, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("sizes, run", [([1] * 16, 1), ([4] * 4, 4), ([1, 3, 12], 1)])
def test_the_factors_give_the_matrix_back(sizes, run):
    matrix = correlated(16).double()
    order, feedback, costs = eliminate(matrix, sizes, run)
    middle = feedback.inverse().T @ matrix[order][:, order] @ feedback.inverse()
    torch.testing.assert_close(middle, middle * torch.block_diag(*(torch.ones(size, size) for size in sizes)))
    torch.testing.assert_close(middle.diagonal(), costs)


def test_chance_correlations_cost_little_and_a_huge_direction_is_still_cancelled():
    weight, format, huge = torch.randn(64, 256), FORMATS["Q4_0"], torch.randn(256)
    x = torch.randn(512, 256) + 3 * huge  # All other correlations in so few samples are chance.
    error = with_feedback(weight, format, Curvature(x.T @ x, torch.ones(64))) - weight
    plain = tg.quantize(weight, format).dequantize() - weight
    assert error.norm() < 1.2 * plain.norm() and (error @ huge).norm() < 0.15 * (plain @ huge).norm()


@pytest.mark.parametrize("name", ["Q4_0", "Q2_K", "IQ2_XS"])
@pytest.mark.parametrize("kind", ["zeros", "one token", "dead inputs", "huge", "tiny"])
@pytest.mark.parametrize("polishes", [False, True])
def test_a_singular_curvature_gives_sound_weights(name, kind, polishes):
    def singular(size):
        x = torch.randn(1 if kind == "one token" else 40, size) * {"zeros": 0, "tiny": 1e-15}.get(kind, 1)
        x[:, : size * 3 // 4] *= kind != "dead inputs"
        x[:, :2] += 1e5 * (kind == "huge")
        return x.T @ x

    weight = torch.randn(32, 256)
    weight[3] = 0
    ours = with_feedback(weight, FORMATS[name], Curvature(singular(256), singular(32)), polishes)
    assert (ours - weight).norm() < 2 * (tg.quantize(weight, name).dequantize() - weight).norm()


@pytest.mark.parametrize("feedback", [False, True])
def test_the_estimates_are_near_the_costs(feedback):
    weight, curvature = torch.randn(128, 256), Curvature(correlated(256), correlated(128))
    damped = Curvature(*map(regularized, curvature, (COLUMN_SHRINKAGE, ROW_SHRINKAGE)))
    formats = [FORMATS[name] for name in ("Q3_K", "Q4_0", "Q6_K")]
    for format, estimate in zip(
        formats, estimate_losses(weight.__getitem__, formats, curvature, feedback), strict=True
    ):
        plain = tg.quantize(weight, format, curvature.columns.diagonal()).dequantize()
        error = (with_feedback(weight, format, curvature) if feedback else plain) - weight
        expected = cost(error, damped) * float(damped.columns.trace() / curvature.columns.trace())
        assert estimate == pytest.approx(expected if feedback else cost(error, curvature), rel=0.2)


@pytest.mark.parametrize("size", [60, 85, 110, 150, 1000])
def test_the_allocation_fits_and_is_near_the_best(size):
    options = {
        str(i): [
            Option(bits * (3 + i), float(torch.rand(())) * 0.2 + 4.0 ** (5 - bits) * weight, bits)
            for bits in (2, 3, 4, 6)
        ]
        for i, weight in enumerate([1, 30, 4, 0.5, 9])
    }
    fitting = (each for each in itertools.product(*options.values()) if sum(option.size for option in each) <= size)
    best = min(sum(option.loss for option in each) for each in fitting)
    chosen = allocate(options, size)
    taken = [option for name, own in options.items() for option in own if option.format == chosen[name]]
    assert sum(option.size for option in taken) <= size and sum(option.loss for option in taken) < 1.25 * best
