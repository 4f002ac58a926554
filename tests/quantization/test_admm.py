"""Rounding and packing apart, errors that cancel each other, and the size budget."""

import itertools

import gguf
import pytest
import torch

import torch_gguf as tg
from torch_gguf import ops
from torch_gguf.formats import FORMATS
from torch_gguf.quantization.admm import STEPS, Springs, encode_with_admm
from torch_gguf.quantization.budget import Option, allocate, estimate_losses
from torch_gguf.quantization.codes import can_recode, rounder_for, scales_and_offsets, set_symbols
from torch_gguf.quantization.curvature import COLUMN_SHRINKAGE, ROW_SHRINKAGE, Curvature, regularized
from torch_gguf.quantization.feedback import eliminate, recode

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


def rounded(weight, format, curvature, effort="high"):
    return decoded(encode_with_admm(weight.__getitem__, len(weight), format, curvature, STEPS[effort]), format)


@each_format
def test_new_codes_are_packed_under_the_old_scales(format):
    blocks, rounder = tg.quantize(torch.randn(5, 512), format).blocks, rounder_for(format, torch.device("cpu"))
    scales, offsets = scales_and_offsets(blocks, format)
    steps = ((torch.randn(5, 512) + offsets) / scales).nan_to_num(0, 0, 0).T.contiguous()
    runs = (rounder(run, torch.rand(rounder.run) + 0.1) for run in steps.split(rounder.run))
    codes, symbols = (torch.cat(each).T for each in zip(*runs, strict=True))
    set_symbols(blocks, format, symbols)
    torch.testing.assert_close(decoded(blocks, format), scales * codes - offsets, rtol=1e-6, atol=1e-6)


@each_format
def test_without_correlations_it_rounds_as_well_as_the_encoder(format):
    weight = torch.randn(16, 256)
    ours = rounded(weight, format, Curvature(torch.eye(256), torch.ones(16)))
    assert (ours - weight).norm() < 1.04 * (tg.quantize(weight, format).dequantize() - weight).norm()


@each_format
def test_errors_cancel_along_rows_and_then_between_them(format):
    weight, curvature = torch.randn(64, 256), Curvature(correlated(256), correlated(64))
    results = [
        tg.quantize(weight, format, curvature.columns.diagonal()).dequantize(),
        rounded(weight, format, curvature._replace(rows=curvature.rows.diagonal())),
        rounded(weight, format, curvature),
    ]
    plain, along, both = (cost(result - weight, curvature) for result in results)
    assert along < 0.9 * plain and both < 0.95 * along


@pytest.mark.parametrize(
    "name, count", [("Q2_0", 8), ("Q4_0", 19), ("Q4_1", 8), ("Q2_K", 2), ("Q4_K", 2), ("IQ3_XXS", 2), ("IQ4_NL", 19)]
)
def test_admm_beats_error_feedback_alone_and_gains_from_more_steps(name, count):
    format = FORMATS[name]
    weight = torch.randn(64, width := format.block_size * count)
    curvature = Curvature(correlated(width, 0), torch.ones(64))
    factor = regularized(curvature.columns, COLUMN_SHRINKAGE)
    blocks = tg.quantize(weight, format, factor.sequential_costs).blocks
    recode(weight, blocks, format, eliminate(factor.matrix, rounder_for(format, weight.device).run))
    results = [decoded(blocks, format), *(rounded(weight, format, curvature, effort) for effort in ("high", "max"))]
    alone, high, best = (cost(result - weight, curvature._replace(columns=factor.matrix)) for result in results)
    assert best < high < 0.95 * alone


@pytest.mark.parametrize("size, tolerance", [(96, 0.005), (100, 1e-4)])  # in eight bits, and in float32
def test_springs_move_errors_to_where_they_cost_least(size, tolerance):
    factor = regularized(correlated(size), COLUMN_SHRINKAGE)
    matrix, springs, before = factor.matrix.clone(), Springs(factor), torch.randn(40, size)
    after = springs(before * springs.units) / springs.units
    stiffness = springs.units.square()
    expected = torch.linalg.solve(matrix + stiffness.diag(), (before * stiffness).T).T
    assert (after - expected).norm() < tolerance * before.norm()


def test_a_factors_costs_are_conditional_variances():
    measured = correlated(32, 0)
    matrix, unit, least, sequential = regularized(measured, 0)
    torch.testing.assert_close(matrix.triu(1) * unit, measured.triu(1))
    torch.testing.assert_close(least, 1 / matrix.inverse().diagonal())
    torch.testing.assert_close(sequential.log().sum(), matrix.logdet())
    order, _, costs = eliminate(matrix, 1)
    torch.testing.assert_close(sequential[order], costs)


@pytest.mark.parametrize("run", [1, 4])
def test_the_factors_give_the_matrix_back(run):
    matrix = correlated(16).double()
    order, feedback, costs = eliminate(matrix, run)
    middle = feedback.inverse().T @ matrix[order][:, order] @ feedback.inverse()
    torch.testing.assert_close(middle, middle * torch.block_diag(*[torch.ones(run, run)] * (16 // run)))
    torch.testing.assert_close(middle.diagonal(), costs)


@pytest.mark.parametrize("name", ["Q1_0", "TQ2_0", "Q8_0", "MXFP4"])
def test_weights_that_the_format_holds_are_kept(name):
    weight = tg.quantize(torch.randn(32, 256), name).dequantize()
    assert torch.equal(rounded(weight, FORMATS[name], Curvature(correlated(256), correlated(32))), weight)


def test_a_few_costly_directions_between_rows_are_cancelled():
    weight, format, curvature = torch.randn(64, 256), FORMATS["Q4_0"], Curvature(correlated(256), correlated(64, 8))
    alone = rounded(weight, format, curvature._replace(rows=curvature.rows.diagonal()))
    assert cost(rounded(weight, format, curvature) - weight, curvature) < 0.45 * cost(alone - weight, curvature)


def test_chance_correlations_cost_little_and_a_huge_direction_is_still_cancelled():
    weight, format, huge = torch.randn(64, 256), FORMATS["Q4_0"], torch.randn(256)
    x = torch.randn(512, 256) + 3 * huge  # All other correlations in so few samples are chance.
    error = rounded(weight, format, Curvature(x.T @ x, torch.ones(64))) - weight
    plain = tg.quantize(weight, format).dequantize() - weight
    assert error.norm() < 1.2 * plain.norm() and (error @ huge).norm() < 0.15 * (plain @ huge).norm()


@pytest.mark.parametrize("name", ["Q4_0", "Q2_K", "IQ2_XS"])
@pytest.mark.parametrize("kind", ["zeros", "one token", "dead inputs", "huge", "tiny"])
@pytest.mark.parametrize("effort", STEPS)
def test_a_singular_curvature_gives_sound_weights(name, kind, effort):
    def singular(size):
        x = torch.randn(1 if kind == "one token" else 40, size) * {"zeros": 0, "tiny": 1e-15}.get(kind, 1)
        x[:, : size * 3 // 4] *= kind != "dead inputs"
        x[:, :2] += 1e5 * (kind == "huge")
        return x.T @ x

    weight = torch.randn(32, 256)
    weight[3] = 0
    ours = rounded(weight, FORMATS[name], Curvature(singular(256), singular(32)), effort)
    assert (ours - weight).norm() < 2 * (tg.quantize(weight, name).dequantize() - weight).norm()


@pytest.mark.parametrize("feedback, steepness", [(False, 4), (True, 4), (True, 0)])
def test_the_estimates_are_near_the_costs(feedback, steepness):
    weight, curvature = torch.randn(128, 256), Curvature(correlated(256), correlated(128, steepness))
    factors = map(regularized, curvature, (COLUMN_SHRINKAGE, ROW_SHRINKAGE))
    damped = Curvature(*(factor.matrix * factor.unit for factor in factors))
    formats = [FORMATS[name] for name in ("Q3_K", "Q4_0", "Q6_K")]
    for format, estimate in zip(
        formats, estimate_losses(weight.__getitem__, formats, curvature, feedback), strict=True
    ):
        plain = tg.quantize(weight, format, curvature.columns.diagonal()).dequantize()
        error = (rounded(weight, format, curvature) if feedback else plain) - weight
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
