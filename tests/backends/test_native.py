"""The native CPU back end, on each instruction set that this processor can run."""

import contextlib
import ctypes
import itertools
import mmap
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers.support import random_blocks, relative_error

from torch_gguf.backends import native, reference
from torch_gguf.formats import FORMATS, Format, codebook

if native.unavailable_reason():
    pytest.skip(native.unavailable_reason(), allow_module_level=True)

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
EXACT_ERROR = {torch.float32: 2e-6, torch.bfloat16: 2**-8, torch.float16: 2**-11}
FAST_ERROR, FAST_GRADIENT_ERROR = 0.015, 0.02

each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=list(FORMATS))
each_precision = pytest.mark.parametrize("fast", [False, True], ids=["exact", "fast"])
# With a zero point and partial strips; with offsets; with codes that span all of int8.
each_kind = pytest.mark.parametrize("format", [FORMATS[n] for n in ("Q5_0", "Q4_K", "Q8_0")], ids=lambda f: f.name)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(dtype)


def dense(blocks, format):
    values = reference.dequantize(blocks.flatten(0, -2), format, torch.float32)
    return values.view(*blocks.shape[:-1], -1).double()


def odd_width(format):
    """More than four strips of 256 and, where the block is smaller, a partial one."""
    return 1024 + format.block_size


def bound(fast, dtype=torch.float32):
    return FAST_ERROR if fast else EXACT_ERROR[dtype]


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    assert torch.equal(actual.isnan(), expected.isnan())
    assert torch.equal(*(t.masked_fill(t.isnan(), 0).view(torch.uint8) for t in (actual, expected)))


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def test_a_format_with_no_kernel_is_named():
    with pytest.raises(ValueError, match="Q9_9"):
        native.dequantize(torch.zeros(1, 38, dtype=torch.uint8), Format("Q9_9", 99, 32, 38, {}), torch.float32)


def test_dequantize_equals_ggml(isa, reference_data):
    arrays = np.load(reference_data / "blocks.npz")
    names = [key.removesuffix(".blocks") for key in arrays if key.endswith(".blocks")]
    assert len(names) == 25
    for name in names:
        actual = native.dequantize(torch.from_numpy(arrays[f"{name}.blocks"]), FORMATS[name], torch.float32)
        assert actual.numpy().tobytes() == arrays[f"{name}.values"].tobytes(), name


@each_format
def test_dequantize_of_any_bytes_equals_the_torch_decoder(isa, format):
    shape = 300, format.row_bytes(odd_width(format))
    blocks = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    blocks[:256, : 2 * format.block_bytes] = torch.arange(256, dtype=torch.uint8)[:, None]
    expected = reference.dequantize(blocks, format, torch.float32)
    for dtype in DTYPES:
        assert_same_bits(native.dequantize(blocks, format, dtype), expected.to(dtype))


@each_format
def test_gather(isa, format):
    blocks, ids = random_blocks(format.name, 9, 3 * format.block_size), torch.tensor([8, 0, 3, 8])
    assert_same_bits(native.gather(blocks, ids, format, torch.float32), dense(blocks, format).float()[ids])


@each_format
@each_precision
def test_linear(isa, format, fast):
    blocks = random_blocks(format.name, 83, odd_width(format))
    weight = dense(blocks, format)
    for tokens in (1, 2, 3, 7, *range(11, 35, 4), 40):
        x = randn(tokens, weight.shape[1])
        assert relative_error(native.linear(x, blocks, None, format, fast), x.double() @ weight.T) < bound(fast)


@each_format
@pytest.mark.parametrize(("tokens", "wider"), [(1, 0), (4, 0), (7, 5120), (35, 0)])
def test_fast_product_is_exact_when_rounding_loses_nothing(isa, format, tokens, wider):
    """A wrong code, scale or sum would hide within the 1.5% that rounding is allowed."""
    blocks = random_blocks(format.name, 71, odd_width(format) + wider)
    x = (randn(tokens, odd_width(format) + wider) * 50).round().clamp(-127, 127)
    x[:, ::32] = 127
    x *= 2.0 ** (torch.arange(x.shape[1]) // 128 % 3)
    expected = x.double() @ dense(blocks, format).T
    assert relative_error(native.linear(x, blocks, None, format, True), expected) < 1e-5


@each_format
@pytest.mark.parametrize("tokens", [1, 2, 36])
def test_extreme_codes_do_not_saturate(isa, format, tokens):
    blocks = random_blocks(format.name, 256, format.block_size)
    for field in format.fields.keys() & {"qs", "ql", "qh", "hmask"}:
        blocks[:, format.fields[field]] = torch.arange(256, dtype=torch.uint8)[:, None]
    for x in torch.tensor([[1.0], [-1.0]]).repeat(tokens, format.block_size).split(tokens):
        expected = x.double() @ dense(blocks, format).T
        assert relative_error(native.linear(x, blocks, None, format, True), expected) < 1e-5


@each_format
def test_one_token_gets_the_product_that_it_would_among_two(isa, format):
    """One token has its own loops: for tall tiles, for weights read in order, and for rows that share their tails."""
    for rows, columns in [(5, 64), (7, 128), (1203, 576), (67, 640), (9, 448), (2051, 256), (3, 17152)]:
        if columns % format.block_size == 0:
            blocks, x = random_blocks(format.name, rows, columns), randn(2, columns)
            among_two = native.linear(x, blocks, None, format, True)[:1]
            assert relative_error(native.linear(x[:1], blocks, None, format, True), among_two) < 1e-5


@each_format
def test_a_token_gets_its_own_bits_among_a_few(isa, format):
    """Also where rows share their tails, and where the activations pass in several pieces."""
    for rows, columns in [(5, 64), (35, 576), (19, 1152), (3, 2880), (70, 512), (21, 5120)]:
        if columns % format.block_size == 0:
            blocks, x = random_blocks(format.name, rows, columns), randn(8, columns)
            alone = torch.cat([native.linear(token, blocks, None, format, True) for token in x.split(1)])
            assert torch.equal(native.linear(x, blocks, None, format, True), alone)


@each_kind
@each_precision
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("leading", [(), (2, 3), (3, 200)], ids=str)
def test_linear_with_bias_in_each_dtype(isa, format, fast, dtype, leading):
    blocks = random_blocks(format.name, 67, 2 * format.block_size)
    x, bias = randn(*leading, 2 * format.block_size, dtype=dtype), 10 * randn(67, dtype=dtype)
    actual = native.linear(x, blocks, bias, format, fast)
    assert actual.dtype == dtype
    assert relative_error(actual, x.double() @ dense(blocks, format).T + bias) < bound(fast, dtype)


@each_kind
@each_precision
@pytest.mark.parametrize("tokens", [3, 14, 40])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_nan_and_infinity_reach_their_own_token(isa, format, fast, tokens, value):
    x = randn(tokens, odd_width(format))
    x[1, -1] = value
    finite = native.linear(x, random_blocks(format.name, 20, x.shape[1]), None, format, fast).isfinite()
    assert not finite[1].any()
    assert finite[0].all() and finite[2:].all()


@pytest.mark.parametrize("tokens", [1, 4, 35])
@each_precision
def test_a_row_is_untouched_by_the_next_rows_scales(isa, tokens, fast):
    format, x = FORMATS["Q4_1"], randn(tokens, 96)
    blocks = random_blocks("Q4_1", 8, 96)
    blocks[1::2] = 0xFF  # NaN
    actual = native.linear(x, blocks, None, format, fast)[:, ::2]
    assert relative_error(actual, x.double() @ dense(blocks[::2], format).T) < bound(fast)


@each_kind
@pytest.mark.parametrize("tokens", [1, 4, 35])
@pytest.mark.parametrize("magnitude", [1e-38, 1e-20, 1e20, 1e35])
def test_tiny_and_huge_activations(isa, format, tokens, magnitude):
    blocks, x = random_blocks(format.name, 64, 512), randn(tokens, 512) * magnitude
    x[:, :256] = 0
    assert (
        relative_error(native.linear(x, blocks, None, format, True), x.double() @ dense(blocks, format).T) < FAST_ERROR
    )


@each_kind
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_products_over_several_panels_sum_in_float32(format, dtype):
    blocks = random_blocks(format.name, 1100, 2048)
    weight, x, grad = dense(blocks, format), randn(70, 2048, dtype=dtype), randn(5, 1100, dtype=dtype)
    with torch.autocast("cpu"):
        forward, backward = (
            native.linear(x, blocks, None, format, False),
            native.linear_backward(grad, blocks, format, False),
        )
    assert forward.dtype == backward.dtype == dtype
    assert relative_error(forward, x.double() @ weight.T) < EXACT_ERROR[dtype]
    assert relative_error(backward, grad.double() @ weight) < EXACT_ERROR[dtype]


def test_more_activations_than_are_prepared_at_once():
    format, blocks, x = FORMATS["Q4_0"], random_blocks("Q4_0", 8, 8192), randn(2500, 8192)
    assert (
        relative_error(native.linear(x, blocks, None, format, True), x @ dense(blocks, format).float().T) < FAST_ERROR
    )


@each_kind
@each_precision
@pytest.mark.parametrize("tokens", [1, 9, 14, 400])
@pytest.mark.parametrize("shared", [False, True], ids=["own_input", "shared_input"])
def test_experts(isa, format, fast, tokens, shared):
    blocks = random_blocks(format.name, 4, 70, 3 * format.block_size)
    ids = torch.tensor([3, 0, 3, 1, 3]).repeat(tokens)[: 3 * tokens].view(tokens, 3)
    x = randn(tokens, 1 if shared else 3, 3 * format.block_size)
    every_expert = torch.einsum("erc,tsc->tser", dense(blocks, format), x.double().expand(-1, 3, -1))
    expected = every_expert.take_along_dim(ids[..., None, None], 2)[:, :, 0]
    assert relative_error(native.experts(x, blocks, ids, format, fast), expected) < bound(fast)


@each_precision
def test_experts_backward(fast):
    format, blocks = FORMATS["Q4_K"], random_blocks("Q4_K", 5, 24, 256)
    ids, grad = torch.tensor([[4, 0], [0, 2], [4, 4]]), randn(3, 2, 24)
    expected = torch.einsum("tsr,tsrc->tsc", grad.double(), dense(blocks, format)[ids])
    error = relative_error(native.experts_backward(grad, blocks, ids, format, fast), expected)
    assert error < (FAST_GRADIENT_ERROR if fast else EXACT_ERROR[torch.float32])


@each_format
def test_fast_backward(isa, format):
    blocks = random_blocks(format.name, 150, 512 + format.block_size)
    weight, grad = dense(blocks, format), randn(70, 150)
    assert (
        relative_error(native.linear_backward(grad, blocks, format, True), grad.double() @ weight) < FAST_GRADIENT_ERROR
    )
    # A lone value rounds to itself, so a wrong code, scale or offset cannot hide in the allowance.
    assert relative_error(native.linear_backward(torch.eye(150), blocks, format, True), weight) < 1e-5


@each_kind
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [1, 17, 300])
def test_fast_backward_of_heavy_tailed_gradients(isa, format, dtype, tokens):
    blocks, grad = random_blocks(format.name, 200, 256), (randn(tokens, 200) ** 3).to(dtype)
    actual = native.linear_backward(grad, blocks, format, True)
    assert actual.dtype == dtype
    assert relative_error(actual, grad.double() @ dense(blocks, format)) < FAST_GRADIENT_ERROR


@pytest.mark.parametrize("has_amx", [False, True])
def test_fast_backward_is_left_to_torch_only_in_bfloat16_on_matrix_units(isa, has_amx, monkeypatch):
    assert isinstance(torch.cpu._init_amx(), bool)  # private to torch
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: has_amx)
    format, blocks = FORMATS["Q4_K"], random_blocks("Q4_K", 64, 256)
    for dtype in DTYPES:
        fast, exact = (native.linear_backward(randn(4, 64, dtype=dtype), blocks, format, f) for f in (True, False))
        assert torch.equal(fast, exact) == (
            has_amx and dtype == torch.bfloat16 and native.instruction_set() == "avx512"
        )


@each_kind
def test_fast_backward_keeps_tokens_apart(isa, format):
    blocks, grad = random_blocks(format.name, 130, 256), randn(6, 130)
    grad[0], grad[1, 70], grad[2, 129] = 0, torch.nan, torch.inf
    grad[3:] *= torch.tensor([[1e-30], [1], [1e30]])
    actual, expected = native.linear_backward(grad, blocks, format, True), grad.double() @ dense(blocks, format)
    assert not actual[0].any() and not actual[1:3].isfinite().any()
    assert max(map(relative_error, actual[3:], expected[3:])) < FAST_GRADIENT_ERROR
    assert torch.equal(actual[4:5], native.linear_backward(grad[4:5], blocks, format, True))


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_experts_read_only_the_chosen_matrix_even_past_4_gb(isa):
    format, matrix, x = FORMATS["Q8_0"], random_blocks("Q8_0", 1024, 1024), randn(1, 1, 1024)
    count = 2**32 // matrix.numel() + 2
    memory = mmap.mmap(-1, count * matrix.numel(), flags=mmap.MAP_PRIVATE)
    blocks = torch.frombuffer(memory, dtype=torch.uint8).view(count, *matrix.shape)
    blocks[-1] = matrix
    others = ctypes.c_void_p(blocks.data_ptr()), ctypes.c_size_t(blocks[:-1].numel())
    assert ctypes.CDLL(None).mprotect(*others, 0) == 0
    actual = native.experts(x, blocks, torch.tensor([[count - 1]]), format, True)
    assert torch.equal(actual, native.linear(x, matrix, None, format, True))


def before_a_guard_page(tensor):
    """A copy whose last byte is the last that may be read."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    guard = ctypes.c_void_p(memory.data_ptr() + size), ctypes.c_size_t(mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(*guard, 0) == 0
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@each_format
def test_nothing_is_read_past_the_end(isa, format):
    for rows, columns in [(1, format.block_size), (67, 256 + format.block_size), (5, 512)]:
        blocks = before_a_guard_page(random_blocks(format.name, rows, columns))
        weight, bias = dense(blocks, format), before_a_guard_page(randn(rows, dtype=torch.bfloat16))
        assert torch.equal(native.dequantize(blocks, format, torch.float32), weight.float())
        for tokens, fast in itertools.product([1, 4, 35], [False, True]):
            x = before_a_guard_page(randn(tokens, columns, dtype=torch.bfloat16))
            expected = native.linear(x.clone(), blocks.clone(), bias.clone(), format, fast)
            assert torch.equal(native.linear(x, blocks, bias, format, fast), expected)


@each_kind
@each_precision
@pytest.mark.parametrize("tokens", [1, 7, 40, 300])
def test_the_thread_count_changes_no_bit(format, fast, tokens):
    blocks, x = random_blocks(format.name, 333, 1024), randn(tokens, 1024)
    results = []
    for count in (1, 2, 5):
        with threads(count):
            results += native.linears(x, [(blocks, None, format)], fast)  # which never hands over to torch's GEMM
    assert all(torch.equal(result, results[0]) for result in results)


def test_python_threads_may_call_at_once():
    format, blocks = FORMATS["Q6_K"], random_blocks("Q6_K", 256, 1024)

    def product(tokens):
        return native.linear(randn(tokens, 1024), blocks, None, format, True)

    counts = [1, 3, 20, 64] * 8
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(product, counts), map(product, counts)))


def run_python(source):
    subprocess.run([sys.executable, "-c", source], check=True, timeout=120)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    run_python("""
import os, signal, torch
from torch_gguf.backends import native
from torch_gguf.formats import FORMATS
torch.set_num_threads(2)
arguments = torch.ones(1, 1024), torch.full((512, 576), 7, dtype=torch.uint8), None, FORMATS["Q4_0"], True
expected = native.linear(*arguments)
if not os.fork():
    signal.alarm(30)
    os._exit(not torch.equal(native.linear(*arguments), expected))
assert os.wait()[1] == 0
""")


def test_a_missing_extension_is_reported():
    run_python("""
import sys
sys.modules["_torch_gguf_kernels"] = None
import pytest
from torch_gguf.backends import native
assert "were not built" in native.unavailable_reason()
pytest.raises(RuntimeError, native.instruction_set).match("were not built")
""")


@pytest.mark.parametrize("name", sorted({"sse9", "avx2", "neon"} - set(native.instruction_sets())))
def test_an_instruction_set_that_cannot_run_raises(monkeypatch, name):
    monkeypatch.setenv("TORCH_GGUF_ISA", name)
    with pytest.raises(RuntimeError, match=f"TORCH_GGUF_ISA={name} .* it can run scalar"):
        native.dequantize(random_blocks("Q4_0", 1, 32), FORMATS["Q4_0"], torch.float32)


@pytest.mark.parametrize("index", [-1, 4])
def test_an_id_out_of_range_raises(index):
    format, blocks = FORMATS["Q4_0"], random_blocks("Q4_0", 4, 4, 32)
    with pytest.raises(IndexError, match="out of range"):
        native.gather(blocks[0], torch.tensor([index]), format, torch.float32)
    with pytest.raises(IndexError, match="out of range"):
        native.experts(randn(1, 1, 32), blocks, torch.tensor([[index]]), format, True)


def test_a_codebook_that_does_not_fit_raises():
    size = codebook(FORMATS["IQ2_XXS"]).size
    with pytest.raises(ValueError, match="wrong size"):
        native.kernels.load_format("IQ2_XXS", bytes(size - 1))
    with pytest.raises(ValueError, match="too many levels"):
        native.kernels.load_format("IQ2_XXS", bytes(range(8)) * (size // 8))


def test_the_variable_chooses_the_instruction_set(isa):
    assert native.instruction_set() == isa


@pytest.mark.parametrize("tokens", [1, 5, 70])
def test_matmuls_that_share_an_input_give_the_bits_of_separate_ones(isa, tokens):
    shapes = [("Q4_K", 70), ("Q6_K", 9), ("Q4_K", 130), ("Q8_0", 33)]
    layers = [
        (random_blocks(name, rows, 512), randn(rows) if rows % 2 else None, FORMATS[name]) for name, rows in shapes
    ]
    x = randn(tokens, 512)
    for together, layer in zip(native.linears(x, layers, True), layers, strict=True):
        assert torch.equal(together, native.linear(x, *layer, True))


def test_an_input_of_many_dimensions():
    blocks, x, format = random_blocks("Q4_0", 5, 32), randn(2, 1, 3, 2, 2, 32), FORMATS["Q4_0"]
    assert relative_error(native.linear(x, blocks, None, format, False), x.double() @ dense(blocks, format).T) < 1e-5
