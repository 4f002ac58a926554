"""`quantize` and the encoders under it."""

import ctypes
import os
import shlex
import subprocess

import gguf
import pytest
import torch
from helpers.models import peer
from helpers.support import random_blocks, relative_error

import torch_gguf as tg
from torch_gguf.backends import extension, reference
from torch_gguf.backends.decoders import UNPACKERS, Block, table_on
from torch_gguf.formats import FORMATS, codebook
from torch_gguf.quantization import encoding
from torch_gguf.quantization.checks import LARGEST
from torch_gguf.quantization.encoding import encode

each_format = pytest.mark.parametrize("name", FORMATS)
each_weighting = pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])

GRIDS = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]

# The relative errors of ggml's encoders on `sample()`, without and with its importance, rounded up to five digits.
GGML_ERRORS = {
    "Q1_0": (0.64172, 0.63897),
    "Q2_0": (0.73858, 0.73676),
    "Q4_0": (0.096681, 0.080812),
    "Q4_1": (0.084485, 0.058941),
    "Q5_0": (0.048551, 0.040102),
    "Q5_1": (0.041202, 0.028229),
    "Q8_0": (0.0060717, 0.0059901),
    "Q2_K": (0.32093, 0.20818),
    "Q3_K": (0.16457, 0.12851),
    "Q4_K": (0.077576, 0.060484),
    "Q5_K": (0.039369, 0.03156),
    "Q6_K": (0.019506, 0.015997),
    "IQ1_S": (0.51889, 0.40981),
    "IQ1_M": (0.59008, 0.34236),
    "IQ2_XXS": (0.35912, 0.26796),
    "IQ2_XS": (0.31124, 0.23069),
    "IQ2_S": (0.28705, 0.21206),
    "IQ3_XXS": (0.22978, 0.13208),
    "IQ3_S": (0.17968, 0.11037),
    "IQ4_NL": (0.081912, 0.06727),
    "IQ4_XS": (0.082574, 0.068503),
    "TQ1_0": (0.84519, 0.83613),
    "TQ2_0": (0.84519, 0.83613),
    "MXFP4": (0.12061, 0.12374),
    "NVFP4": (0.093257, 0.092041),
}


def sample(rows=48, columns=512):
    """Weights with heavy tails and uneven rows, and an importance that spans several orders of magnitude."""
    generator = torch.Generator().manual_seed(0)
    normal, tails, gains = torch.randn(3, rows, columns, generator=generator)
    return 0.05 * normal * (0.3 * (tails + gains[:, :1])).exp(), (1.5 * torch.randn(columns, generator=generator)).exp()


def decoded(blocks, name):
    return reference.dequantize(blocks, FORMATS[name], torch.float32)


def round_trip(dense, name, importance=None):
    return decoded(encode(dense, FORMATS[name], importance), name)


def error(values, dense, importance=None):
    root = 1 if importance is None else importance.sqrt()
    return relative_error(values * root, dense * root)


def ggml_encode(dense, name, importance):
    library, format = ctypes.CDLL(str(peer("build/bin/libggml-base.so"))), FORMATS[name]
    library.ggml_quantize_requires_imatrix.restype = ctypes.c_bool
    if importance is None and library.ggml_quantize_requires_imatrix(format.type_id):
        importance = torch.ones(dense.shape[1])
    blocks = torch.empty(len(dense), format.row_bytes(dense.shape[1]), dtype=torch.uint8)
    source, target, weights = (ctypes.c_void_p(0 if t is None else t.data_ptr()) for t in (dense, blocks, importance))
    library.ggml_quantize_chunk(format.type_id, source, target, *map(ctypes.c_int64, (0, *dense.shape)), weights)
    return blocks


@each_weighting
@pytest.mark.parametrize("name", GGML_ERRORS)
def test_the_error_is_below_ggmls(isa, name, weighted):
    dense, importance = sample()
    importance = importance if weighted else None
    bound = GGML_ERRORS[name][weighted] * (0.98 if name.startswith("IQ") or name.endswith("_K") else 1)
    assert error(round_trip(dense, name, importance), dense, importance) <= bound


@each_weighting
@pytest.mark.parametrize(  # ggml takes half a minute to prepare its tables for IQ1 and IQ2
    "name", [pytest.param(n, marks=pytest.mark.exhaustive) if n.startswith(("IQ1", "IQ2")) else n for n in GGML_ERRORS]
)
def test_the_recorded_errors_are_ggmls(name, weighted):
    dense, importance = sample()
    importance = importance if weighted else None
    measured = error(decoded(ggml_encode(dense, name, importance), name), dense, importance)
    assert measured == pytest.approx(GGML_ERRORS[name][weighted], rel=1e-3)


@pytest.mark.parametrize("name", [name for name in GGML_ERRORS if name not in ("Q1_0", "Q2_0")])
def test_the_gguf_package_reads_the_same_values(name):
    packed = tg.quantize(sample(4)[0], name)
    theirs = gguf.dequantize(packed.blocks.numpy(), gguf.GGMLQuantizationType[name])
    torch.testing.assert_close(torch.from_numpy(theirs), packed.dequantize())


def test_the_activation_formats_carry_their_sums():
    dense = sample()[0]
    for name, field, dtype, size in [("Q8_1", "sum", torch.float16, 32), ("Q8_K", "sums", torch.int16, 16)]:
        format = FORMATS[name]
        blocks = encode(dense, format).view(-1, format.block_bytes)
        values = decoded(blocks, name)
        assert error(values.view_as(dense), dense) < 0.01
        summed = values if name == "Q8_1" else blocks[:, format.fields["qs"]].view(torch.int8)
        sums = blocks[:, format.fields[field]].contiguous().view(dtype)
        assert torch.equal(sums.flatten(), summed.reshape(-1, size).sum(1).to(dtype))


@pytest.mark.parametrize("name", GRIDS)
def test_no_codeword_is_nearer_than_the_chosen_one(isa, name):
    format, (dense, importance) = FORMATS[name], sample(2, 256)
    blocks = encode(dense, format, importance)
    scales = UNPACKERS[name](Block(blocks, format, table_on(blocks.device, format))).scales
    table = torch.tensor(codebook(format)).double()
    shape = -1, 1, table.shape[1]
    x, weights = dense.double().view(shape), importance.repeat(2).view(shape)
    scales = scales.repeat_interleave(256 // scales.shape[1], 1).view(shape)

    if name.startswith("IQ1"):
        span = 4 if name == "IQ1_S" else 1  # codewords that share a nudge
        costs = [(weights * (x - scales * (8 * table + nudge)) ** 2).sum(2).amin(1) for nudge in (-1, 1)]
        least = torch.stack(costs).view(2, -1, span).sum(2).amin(0)
    else:
        right, wrong = (weights * (x.abs() + sign * scales * table) ** 2 for sign in (-1, 1))
        plain = right.sum(2).amin(1).view(64, -1)
        flipped = (right.sum(2) + (wrong - right).amin(2)).amin(1).view(64, -1)
        must_flip = ((dense < 0).view(64, 8).sum(1) % 2) * name.endswith("XS")
        least = plain.sum(1) + must_flip * (flipped - plain).amin(1)
    chosen = (importance * (decoded(blocks, name).double() - dense) ** 2).view(len(least), -1).sum(1)
    torch.testing.assert_close(chosen, least, rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "Q8_K"])
def test_importance_lowers_the_weighted_error(name):
    dense, importance = sample()
    informed, blind = (error(round_trip(dense, name, given), dense, importance) for given in (importance, None))
    assert informed < 0.98 * blind


@each_format
def test_columns_of_no_importance_still_get_a_fit(name):
    dense, importance = sample()
    importance[:288] = 0  # a whole block of any format, and a whole group of the next
    importance[300::3] = 0
    values, plain = round_trip(dense, name, importance), round_trip(dense, name)
    assert error(values[:, :256], dense[:, :256]) < 1.01 * error(plain[:, :256], dense[:, :256])
    assert error(values, dense) < 1
    assert error(values, dense, importance) <= error(plain, dense, importance)
    assert error(round_trip(dense, name, 0 * importance), dense) < 1.01 * error(plain, dense)


@pytest.mark.parametrize("factor", [2.0**-200, 2.0**200])
def test_only_the_proportions_of_the_importance_matter(factor):
    dense, importance = sample()
    scaled = importance.double() * factor
    assert torch.equal(*(tg.quantize(dense, "Q4_K", given).blocks for given in (importance, scaled)))


@each_weighting
@each_format
def test_awkward_blocks_stay_finite_and_no_worse_than_zeros(isa, name, weighted):
    (noise,), importance = sample(1, 256)
    importance = (importance**4).where(noise > -0.03, 0)
    spike, limit = torch.eye(256)[importance.argmax()], LARGEST[name]
    ignored_spike = torch.eye(256)[importance.argmin()]
    importance = importance if weighted else None
    rows = [0 * noise, *(torch.full((256,), value) for value in (1.0, -1.0, 3e-5, limit, -limit))]
    rows += [noise * 10.0**power for power in (-43, -38, -30, -20, -12, -8, -7, -6, -5, -4, -3)]
    rows += [noise.abs() + 1, -noise.abs() - 1, noise.sign() * limit, noise / noise.abs().max() * limit]
    rows += [spike, -spike, noise + 1000 * spike, 1e-6 * noise - limit * spike]
    dense = torch.stack(rows)
    values = round_trip(dense, name, importance)
    assert values.isfinite().all()
    assert round_trip(1e-6 * noise - limit * ignored_spike[None], name, importance).isfinite().all()
    assert not values[0].any()
    weights = 1 if importance is None else importance.clamp(min=importance.max() * 2**-30)  # as a zero counts
    errors, of_zeros = ((weights * difference.double() ** 2).sum(1) for difference in (values - dense, dense))
    assert (errors <= of_zeros * 1.0001).all()
    assert (errors[1:3] < 1e-4 * of_zeros[1:3]).all()  # the constant blocks


@each_weighting
@pytest.mark.parametrize("name", ["Q1_0", "Q2_0", "Q8_0", "TQ1_0", "TQ2_0", "MXFP4", "NVFP4"])
def test_encoding_again_loses_nothing(isa, name, weighted):
    dense, importance = sample()
    importance = importance if weighted else None
    values = round_trip(dense, name, importance)
    assert torch.equal(round_trip(values, name, importance), values)


@pytest.mark.parametrize("name", ["Q4_0", "Q5_0", "Q8_0", "TQ1_0", "TQ2_0", "MXFP4"])
def test_values_from_the_gguf_packages_encoder_survive(name):
    kind = gguf.GGMLQuantizationType[name]
    values = torch.from_numpy(gguf.dequantize(gguf.quantize(sample()[0].numpy(), kind), kind))
    assert torch.equal(round_trip(values, name), values)


def test_mxfp4_survives_at_every_exponent():
    blocks = random_blocks("MXFP4", 253, 32)
    blocks[:, 0] = torch.arange(253)
    values = decoded(blocks, "MXFP4")
    assert torch.equal(round_trip(values, "MXFP4"), values)


def test_q8_0_holds_ternary_values_of_127_steps():
    signs = torch.randint(-1, 2, (25, 64), generator=torch.Generator().manual_seed(0))
    dense = signs * 127 * 2.0 ** -torch.arange(25)[:, None]
    assert torch.equal(round_trip(dense, "Q8_0"), dense)


@each_format
def test_a_rows_bytes_depend_on_neither_threads_nor_neighbours(name):
    format, before = FORMATS[name], torch.get_num_threads()
    dense, importance = sample(37, 768)
    try:
        torch.set_num_threads(3)
        together = encode(dense, format, importance)
        torch.set_num_threads(1)
        assert torch.equal(together, torch.cat([encode(rows, format, importance) for rows in dense.split(5)]))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(512,), (3, 512), (2, 3, 512), (2, 1, 3, 256), (0, 256), (3, 0)], ids=str)
def test_the_result_is_like_the_input(shape, dtype):
    dense = torch.randn(shape, dtype=dtype, requires_grad=True)
    packed = tg.quantize(dense, "q6_k")
    assert isinstance(packed, tg.GGUFTensor)
    assert (packed.shape, packed.dtype, packed.format.name, packed.precision) == (shape, dtype, "Q6_K", "exact")
    assert not packed.requires_grad
    torch.testing.assert_close(packed.dequantize(), dense.detach(), rtol=0, atol=0.2)


@pytest.mark.parametrize("device", ["meta", "cuda"])
def test_other_devices(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    dense, importance = sample()
    packed = tg.quantize(dense.to(device), "Q4_K", importance.to(device))
    assert (packed.device.type, packed.shape) == (device, dense.shape)
    assert device == "meta" or torch.equal(packed.blocks.cpu(), tg.quantize(dense, "Q4_K", importance).blocks)


def test_a_packed_tensor_changes_format(recwarn):
    packed = tg.quantize(sample()[0], "Q8_0")
    assert torch.equal(tg.quantize(packed, "Q4_K").blocks, tg.quantize(packed.dequantize(), "Q4_K").blocks)
    assert not recwarn


@pytest.mark.parametrize("chunk", [256, 1024, 8192, 2**20])
@pytest.mark.parametrize("per_expert", [False, True], ids=["shared", "per_expert"])
def test_a_strided_stack_is_encoded_in_chunks(monkeypatch, chunk, per_expert):
    stack = sample(512, 15)[0].bfloat16().view(512, 5, 3).permute(2, 1, 0)
    importance = sample(3)[0].square() if per_expert else sample()[1]
    pairs = zip(stack.float().contiguous(), importance.expand(3, -1), strict=True)
    expected = torch.stack([encode(matrix, FORMATS["Q4_K"], own) for matrix, own in pairs])
    monkeypatch.setattr(encoding, "_CHUNK_WEIGHTS", chunk)
    assert torch.equal(tg.quantize(stack, "Q4_K", importance).blocks, expected)


def test_nothing_larger_than_a_chunk_or_the_result_is_allocated():
    dense = sample(1, 4096)[0].bfloat16().expand(2, 1024, -1)  # 32 MB as float32
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        packed = tg.quantize(dense, "Q4_0")
    assert max(event.self_cpu_memory_usage for event in profile.events()) == packed.blocks.nbytes


@each_format
def test_what_no_block_can_hold_is_refused(name):
    too_large = LARGEST[name] * 1.01
    for value, cause in [(torch.nan, "NaN"), (-torch.inf, "infinity"), (too_large, "too large"), (-1e300, "too large")]:
        dense = torch.ones(2, 256, dtype=torch.float64)
        dense[1, 5] = value
        with pytest.raises(ValueError, match=f"{cause}.*{name}"):
            tg.quantize(dense, name)
    with pytest.raises(ValueError, match=f"multiple of {FORMATS[name].block_size} weights, not 272"):
        tg.quantize(torch.ones(2, 272), name)


@pytest.mark.parametrize(
    ("shape", "importance", "cause"),
    [
        ((2, 32), torch.ones(64), r"shape \[32\], not \[64\]"),
        ((2, 32), torch.ones(2, 32), r"shape \[32\], not \[2, 32\]"),
        ((2, 3, 32), torch.ones(3, 32), r"shape \[32\] or \[2, 32\], not \[3, 32\]"),
        ((2, 32), torch.arange(32) - 1, "negative"),
        ((2, 32), 1 / torch.arange(32), "infinity"),
        ((2, 32), 0 / torch.arange(32), "NaN"),
        ((), None, "scalar"),
    ],
)
def test_wrong_arguments_are_refused(shape, importance, cause):
    with pytest.raises(ValueError, match=cause):
        tg.quantize(torch.ones(shape), "Q8_0", importance)


def test_only_floating_tensors_are_taken():
    with pytest.raises(TypeError, match="int64"):
        tg.quantize(torch.arange(32), "Q8_0")
    with pytest.raises(TypeError, match="ndarray"):
        tg.quantize(torch.ones(32).numpy(), "Q8_0")


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0"])
def test_without_the_extension_bytes_equal_the_gguf_packages(monkeypatch, name):
    monkeypatch.setattr(extension, "unavailable_reason", "no compiler")
    generator = torch.Generator().manual_seed(0)
    dense = torch.randn(2, 700, 256, generator=generator) * torch.logspace(-9, 3, 700)[:, None]
    dense[0, 0] = 0
    dense[0, 1] = torch.arange(-127, 129).clamp(max=127) / 2
    dense[0, 1, ::32] = 127  # a scale of 1, so that every other value is a tie
    expected = gguf.quantize(dense.numpy(), gguf.GGMLQuantizationType[name])
    assert torch.equal(encode(dense, FORMATS[name]), torch.from_numpy(expected))


def test_without_the_extension_what_is_missing_is_named(monkeypatch):
    monkeypatch.setattr(extension, "unavailable_reason", "no compiler")
    with pytest.raises(RuntimeError, match=r"cannot encode Q4_K.*no compiler"):
        tg.quantize(torch.ones(256), "Q4_K")
    with pytest.warns(UserWarning, match="importance is ignored: no compiler"):
        tg.quantize(torch.ones(256), "Q8_0", torch.ones(256))


@each_format
def test_the_driver_encodes_as_this_processor_does(monkeypatch, name):
    """`.ci/native` runs this for NEON. The vector layers all fuse their multiply-adds, so they round alike."""
    if not (command := shlex.split(os.environ.get("TORCH_GGUF_DRIVER", ""))):
        pytest.skip("TORCH_GGUF_DRIVER is not the command that runs tests/driver")
    (dense, importance), table = sample(9), codebook(FORMATS[name])
    importance /= importance.max()  # as `encode` would, with a rounding that the driver lacks
    table = b"" if table is None else table.tobytes()
    data = table + dense.numpy().tobytes() + importance.numpy().tobytes()
    output = subprocess.check_output([*command, name, *map(str, (len(table), *dense.shape))], input=data)
    values = decoded(torch.frombuffer(bytearray(output), dtype=torch.uint8).view(len(dense), -1), name)
    monkeypatch.delenv("TORCH_GGUF_ISA", raising=False)  # it names the driver's set
    assert torch.equal(values, round_trip(dense, name, importance))
