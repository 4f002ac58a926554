"""Every format through every matmul kernel of Triton or Metal, on a GPU or under an emulator."""

import numpy as np
import pytest
import torch
from helpers import gpu
from helpers.gpu import DEVICE, needs_gpu
from helpers.support import random_blocks, relative_error

from torch_gguf import ops
from torch_gguf.backends import reference, selection
from torch_gguf.formats import FORMATS
from torch_gguf.nn import QuantLinear
from torch_gguf.tensor import GGUFTensor

gpu.skip_without_gpu()

if gpu.BACKEND == "triton":
    from torch_gguf.backends.triton import GEMM_TOKENS, chunked, gemv
else:
    from torch_gguf.backends.metal import GEMV_TOKENS as GEMM_TOKENS  # It has no kernel between the two.

pytestmark = gpu.marks

# Twice the dtype's rounding error, as both the weights and the result are rounded. Sums add to float32's.
TOLERANCE = {torch.float32: 3e-6, torch.bfloat16: 2**-8, torch.float16: 2**-11}
# With `fast`, the GEMV also rounds each input to 16 bits, which shows only in float32.
FAST_TOLERANCE = TOLERANCE | {torch.float32: 2**-15}
DTYPES = list(TOLERANCE)
TOKENS = {"gemv": 1, "gemm": 19, "chunked": GEMM_TOKENS + 1}

# By default each format meets one dtype, in turn.
each_format = pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=() if dtype == DTYPES[i % 3] else pytest.mark.exhaustive, id=f"{name}-{dtype}")
        for i, name in enumerate(FORMATS)
        for dtype in DTYPES
    ],
)
each_kernel = pytest.mark.parametrize("tokens", TOKENS.values(), ids=TOKENS)


def weight(name, *shape):
    """Blocks on the device, and their values on the CPU."""
    blocks = random_blocks(name, *shape)
    values = reference.dequantize(blocks.flatten(0, -2), FORMATS[name], torch.float32)
    return blocks.to(DEVICE), values.view(shape).double()


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def wide(tensor):
    return tensor.cpu().double()


def bits(tensor):
    """Tells zeros of either sign apart, but not one NaN from another."""
    tensor = tensor.cpu()
    return torch.where(tensor.isnan(), 0.123, tensor).view(torch.uint8)


@each_format
def test_any_bytes_decode_bit_for_bit(name, dtype):
    format = FORMATS[name]
    blocks = torch.randint(256, (7, format.row_bytes(1280 + 2 * format.block_size)), dtype=torch.uint8)
    blocks[0, : format.block_bytes], blocks[1, : format.block_bytes] = 0, 255
    expected, ids = reference.dequantize(blocks, format, dtype), torch.tensor([[6, 0, 6]])
    assert torch.equal(bits(ops.dequantize(blocks.to(DEVICE), name, dtype)), bits(expected))
    assert torch.equal(bits(ops.embedding(ids.to(DEVICE), blocks.to(DEVICE), name, dtype)), bits(expected[ids]))


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"Q8_1", "Q8_K"}))
def test_decoding_equals_ggml(name, reference_data):
    samples = np.load(reference_data / "blocks.npz")
    values = ops.dequantize(torch.from_numpy(samples[f"{name}.blocks"]).to(DEVICE), name, torch.float32)
    assert torch.equal(bits(values), bits(torch.from_numpy(samples[f"{name}.values"])))


@each_format
def test_gemv(name, dtype):
    blocks, values = weight(name, 19, 1024 + FORMATS[name].block_size)
    x = randn(2, values.shape[1], dtype=dtype)
    assert relative_error(ops.linear(x, blocks, None, name, False), wide(x) @ values.T) < TOLERANCE[dtype]


@gpu.needs_triton
@each_format
def test_gemv_on_integers(name, dtype):
    blocks, values = weight(name, 19, 1024 + FORMATS[name].block_size)
    x = randn(2, values.shape[1], dtype=dtype)
    assert relative_error(ops.linear(x, blocks, None, name, True), wide(x) @ values.T) < FAST_TOLERANCE[dtype]


@gpu.needs_triton
@pytest.mark.parametrize("name", FORMATS)
def test_a_small_batch_on_tensor_cores(name):
    """The last tiles of rows, of units and of tokens are all partial."""
    dtype, tokens = [(torch.bfloat16, 5), (torch.float16, 13), (torch.bfloat16, 11)][list(FORMATS).index(name) % 3]
    blocks, values = weight(name, 37, 1024 + FORMATS[name].block_size)
    x, bias = randn(tokens, values.shape[1], dtype=dtype), randn(37, dtype=dtype)
    assert relative_error(ops.linear(x, blocks, bias, name, True), wide(x) @ values.T + wide(bias)) < TOLERANCE[dtype]


@gpu.needs_triton
@each_format
def test_gemm_forward_and_backward(name, dtype):
    blocks, values = weight(name, 70, 256 + FORMATS[name].block_size)
    x, grad = randn(9, values.shape[1], dtype=dtype), randn(9, 70, dtype=dtype)
    assert relative_error(ops.linear(x, blocks, None, name, False), wide(x) @ values.T) < TOLERANCE[dtype]
    assert relative_error(ops.linear_backward(grad, blocks, name), wide(grad) @ values) < TOLERANCE[dtype]


def check_experts(name, dtype, ids, slots, count=3):
    blocks, values = weight(name, count, 10, max(64, FORMATS[name].block_size))
    x = randn(len(ids), slots, values.shape[2], dtype=dtype).requires_grad_()
    actual, expected = ops.experts(x, blocks, ids.to(DEVICE), name, False), (values[ids] @ wide(x)[..., None])[..., 0]
    assert relative_error(actual, expected) < TOLERANCE[dtype]
    grad = randn(*actual.shape, dtype=dtype)
    expected = (wide(grad)[..., None, :] @ values[ids])[..., 0, :].sum_to_size(x.shape)
    assert relative_error(torch.autograd.grad(actual, x, grad)[0], expected) < TOLERANCE[dtype]


@each_format
@pytest.mark.parametrize("tokens", [1, 9], ids=["gemv", "gemm"])
def test_experts_forward_and_backward(name, dtype, tokens):
    check_experts(name, dtype, torch.tensor([[2, 0]]).repeat(tokens, 1), slots=2)


@pytest.mark.parametrize(
    ("ids", "count"),
    [
        (torch.tensor([[1, 2], [2, 2]]), 3),
        (torch.full((70, 2), 1), 4),
        (torch.arange(150).view(50, 3) % 5, 5),
        (torch.tensor([[299, 0, 256, 17]]).repeat(40, 1), 300),
        (torch.zeros(5, 1, dtype=torch.int64), 1),
    ],
    ids=["few", "all to one", "even", "300 experts", "one expert"],
)
def test_routings_with_a_shared_input(ids, count):
    check_experts("Q5_0", torch.float32, ids, slots=1, count=count)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [0, 1, 3, 4, 5, 16, 17, 33, 64, 65, 128, 129, 300])
def test_token_counts_with_bias_and_strided_input(tokens, dtype):
    blocks, values = weight("Q4_0", 21, 96)
    x, bias = randn(96, tokens, dtype=dtype).T.requires_grad_(), randn(21, dtype=dtype)
    actual = ops.linear(x, blocks, bias, "Q4_0", False)
    actual.backward(grad := randn(tokens, 21, dtype=dtype))
    assert (actual.shape, actual.dtype, x.grad.shape) == ((tokens, 21), dtype, (tokens, 96))
    if tokens:
        assert relative_error(actual, wide(x) @ values.T + wide(bias)) < TOLERANCE[dtype]
        assert relative_error(x.grad, wide(grad) @ values) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("kernel", "rows", "columns"),
    [
        *[(kernel, rows, columns) for kernel in TOKENS for rows, columns in [(1, 32), (67, 64)]],
        ("gemv", 3, 4160),  # more units than threads
        ("gemv", 37, 2560),  # a warp has two rows
        ("gemv", 9, 5120),
        ("gemv", 96, 96),  # square, so launched with two matrices of no rows
        ("chunked", 3, 4160),
        ("gemm", 3, 544),  # sums that are split among programs, forward and backward
        ("gemm", 530, 32),
        *[pytest.param(kernel, 2100, 11008, marks=needs_gpu) for kernel in TOKENS],
    ],
)
def test_matrix_shapes(kernel, rows, columns):
    tokens = TOKENS[kernel]
    blocks, values = weight("Q8_0", rows, columns)
    x, bias, grad = randn(tokens, columns), randn(rows), randn(tokens, rows)
    actual = ops.linear(x, blocks, bias, "Q8_0", False)
    assert relative_error(actual, wide(x) @ values.T + wide(bias)) < TOLERANCE[torch.float32]
    assert relative_error(ops.linear_backward(grad, blocks, "Q8_0"), wide(grad) @ values) < TOLERANCE[torch.float32]
    assert torch.equal(actual, ops.linear(x, blocks, bias, "Q8_0", False))


@gpu.needs_triton
@pytest.mark.parametrize("columns", [2048, 2560, 3072, 3584, 4096, 5120, 8192, 14336])
def test_few_lanes_of_the_gemv_idle(columns):
    units = gemv.units_at_once(columns // 32)
    assert units >= 16 and -(columns // 32) % units <= columns // 32 // 7


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [1, 3])
def test_layers_in_one_launch_give_the_bits_of_each_alone(tokens, dtype):
    x = randn(1, tokens, 256, dtype=dtype) / 20
    layers = [
        (weight(name, rows, 256)[0], randn(rows, dtype=dtype) if has_bias else None, name)
        for name, rows, has_bias in [("Q4_K", 70, True), ("IQ4_NL", 70, False), ("Q6_K", 19, True)]
    ]
    layers.append(layers[1])  # one more than Metal takes at once
    alone = [ops.linear(x, *layer, True) for layer in layers]
    assert all(torch.equal(a, b) for a, b in zip(ops.call_fast_linears(x, layers), alone, strict=True))
    for activation in ("silu", "gelu_tanh"):
        assert torch.equal(ops.call_gated_linear(x, *layers[:2], activation), ops.layers.gated(*alone[:2], activation))


def test_layers_that_do_not_fit_are_left_to_run_apart():
    x, layer = randn(1, 64), (weight("Q4_0", 8, 64)[0], None, "Q4_0")
    for other in [(weight("Q4_0", 8, 32)[0], None, "Q4_0"), (layer[0], randn(7), "Q4_0")]:
        assert ops.call_fast_linears(x, [layer, other]) is None
    assert ops.call_gated_linear(x, layer, (layer[0][:4], None, "Q4_0"), "silu") is None


@pytest.mark.parametrize("tokens", [2, 9])
def test_a_plan_serves_only_tensors_of_its_geometry(tokens):
    stack, values = weight("Q4_0", 3, 9, 32)  # Each matrix has another alignment.
    x, bias = randn(tokens, 32), randn(9)
    for _ in range(2):
        for blocks, matrix in zip(stack, values, strict=True):
            assert relative_error(ops.linear(x, blocks, None, "Q4_0", False), wide(x) @ matrix.T) < 3e-6
        for other in (x.T.contiguous().T, torch.cat([x[0, :1], x.flatten()])[1:].view(x.shape)):
            assert relative_error(ops.linear(other, stack[0], bias, "Q4_0", False) - bias, wide(x) @ values[0].T) < 3e-6
    with pytest.raises(RuntimeError, match="bias"):
        ops.linear(x, stack[0], bias[:8], "Q4_0", False)
    first = stack[0]
    stack.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        ops.linear(x, first, None, "Q4_0", False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_cards_without_the_gemm(other_card, dtype):
    blocks, values = weight("Q5_K", 21, 256)
    for tokens in (6, 17):
        x, grad = randn(tokens, 256, dtype=dtype), randn(tokens, 21, dtype=dtype)
        assert relative_error(ops.linear(x, blocks, None, "Q5_K", True), wide(x) @ values.T) < FAST_TOLERANCE[dtype]
        assert relative_error(ops.linear_backward(grad, blocks, "Q5_K"), wide(grad) @ values) < TOLERANCE[dtype]
    for tokens in (5, 30):
        check_experts("Q5_0", dtype, torch.randint(3, (tokens, 2)), slots=1)


@each_kernel
@pytest.mark.parametrize(("name", "offset"), [("MXFP4", 1), ("MXFP4", 3), ("Q6_K", 2), ("Q4_K", 4), ("Q4_0", 1)])
def test_any_address(name, offset, tokens):
    def shifted(tensor, by):
        return torch.cat([tensor.new_zeros(by), tensor.flatten()])[by:].view(tensor.shape)

    blocks, values = weight(name, 5, 256)
    x = randn(tokens, 256)
    actual = ops.linear(shifted(x, 1), shifted(blocks, offset), None, name, False)
    assert relative_error(actual, wide(x) @ values.T) < TOLERANCE[torch.float32]


@gpu.needs_triton
def test_chunks_of_a_large_matrix(monkeypatch):
    monkeypatch.setattr(chunked, "SCRATCH_BYTES", 1)
    blocks, values = weight("Q4_0", 300, 352)
    x, bias, grad = randn(TOKENS["chunked"], 352), randn(300), randn(TOKENS["chunked"], 300)
    assert relative_error(ops.linear(x, blocks, bias, "Q4_0", False), wide(x) @ values.T + wide(bias)) < 3e-6
    assert relative_error(ops.linear_backward(grad, blocks, "Q4_0"), wide(grad) @ values) < 3e-6


@pytest.mark.parametrize("tokens", [3, *list(TOKENS.values())[1:]])
def test_nan_and_infinity_reach_their_own_token(tokens):
    blocks, _ = weight("Q4_K", 8, 256)
    x = randn(tokens, 256)
    x[0, 255], x[1, 7] = torch.nan, torch.inf
    out = ops.linear(x, blocks, None, "Q4_K", True)
    assert out[0].isnan().all() and not out[1].isfinite().any() and out[2:].isfinite().all()


@pytest.mark.parametrize("size", [0, 1e-30, 1e30])
def test_products_of_any_size_and_extreme_codes(size):
    blocks, _ = weight("Q8_0", 8, 64)
    blocks[:, 2:34] = 128
    x = randn(1, 64).abs() * size
    expected = wide(x) @ reference.dequantize(blocks.cpu(), FORMATS["Q8_0"], torch.float64).T
    actual = ops.linear(x, blocks, None, "Q8_0", True)
    assert relative_error(actual, expected) < FAST_TOLERANCE[torch.float32] if size else not actual.any()


@each_kernel
def test_float16_sums_may_pass_its_largest_value(tokens):
    blocks, _ = weight("Q8_0", 8, 64)
    x = torch.full((tokens, 128), 30000, dtype=torch.float16, device=DEVICE)
    x[:, 64:] *= -1
    assert ops.linear(x, blocks.repeat(1, 2), None, "Q8_0", False).abs().max() < 4


@each_kernel
def test_compiles_whole(tokens):
    blocks, values = weight("Q4_K", 16, 256)
    layer = QuantLinear.from_weight(GGUFTensor.from_blocks(blocks, "Q4_K"))
    x = randn(tokens, 256).requires_grad_()
    out = torch.compile(layer, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")(x)
    out.sum().backward()
    assert relative_error(out, wide(x) @ values.T) < 3e-6
    assert relative_error(x.grad, values.sum(0).expand(tokens, -1)) < 3e-6


@pytest.mark.skipif(gpu.EMULATOR in (None, "interpreter"), reason="a GPU's assertion outlasts the test")
@pytest.mark.parametrize("wrong", [-1, 3])
def test_a_kernel_reports_an_id_that_is_out_of_range(wrong):
    """`ops` would read the ids of CPU tensors itself."""
    (stack, _), x, format = weight("Q4_0", 3, 3, 32), randn(1, 1, 32), FORMATS["Q4_0"]
    backend, ids = selection.backend_for(x.device, x.dtype), torch.tensor([[2, wrong]])
    with pytest.raises(Exception, match=r"out of range|device-side assertion"):
        backend.gather(stack[0], ids[0], format, x.dtype)
    with pytest.raises(Exception, match=r"out of range|device-side assertion"):
        backend.experts(x, stack, ids, format, False)
    with pytest.raises(Exception, match=r"out of range|device-side assertion"):
        backend.experts(x.repeat(9, 1, 1), stack, ids.repeat(9, 1), format, False)


@needs_gpu
@each_kernel
def test_a_cuda_graph_replays_every_operator(tokens):
    """Capture also proves that they use the current stream, and never wait for the device."""
    stack, _ = weight("IQ2_XS", 4, 256, 256)

    def run(ids):
        x = ops.embedding(ids[:, 0], stack[0], "IQ2_XS", torch.bfloat16)
        for matrix in stack:
            x = ops.linear(x, matrix, None, "IQ2_XS", True)
        x = ops.experts(ops.linear_backward(x, stack[1], "IQ2_XS")[:, None], stack, ids, "IQ2_XS", True)
        return ops.experts_backward(x, stack, ids, "IQ2_XS")

    ids = torch.randint(4, (tokens, 2), device=DEVICE)
    run(ids)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run(ids)
    for _ in range(20):
        ids.random_(4)
        graph.replay()
        assert torch.equal(captured, run(ids))


@needs_gpu
def test_input_on_the_wrong_device_is_named():
    blocks, _ = weight("Q4_0", 4, 32)
    with pytest.raises(RuntimeError, match="on device cuda:0 but its input is on device cpu"):
        ops.linear(torch.ones(1, 32), blocks, None, "Q4_0", False)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_kernel
def test_runs_on_the_tensors_own_device(tokens):
    blocks, values = weight("IQ4_NL", 8, 64)
    x = randn(tokens, 64).to("cuda:1")
    assert relative_error(ops.linear(x, blocks.to("cuda:1"), None, "IQ4_NL", False), wide(x) @ values.T) < 3e-6


@needs_gpu
def test_weights_past_two_to_the_31_in_bounded_scratch():
    """Only the last 64 rows are not zero, so an offset that wrapped would miss them."""
    tail, values = weight("Q8_0", 64, 8192)
    blocks = tail.new_zeros(270_336, tail.shape[1])
    blocks[-64:] = tail
    assert blocks.numel() > 2**31
    last = ops.embedding(torch.tensor([len(blocks) - 1], device=DEVICE), blocks, "Q8_0", torch.float32)
    assert torch.equal(wide(last), values[-1:])
    assert torch.equal(ops.dequantize(blocks, "Q8_0", torch.bfloat16)[-64:].cpu(), values.float().bfloat16())

    for tokens in TOKENS.values():
        x, grad = randn(tokens, 8192, dtype=torch.bfloat16), randn(tokens, len(blocks), dtype=torch.bfloat16)
        torch.cuda.reset_peak_memory_stats()
        out, back = ops.linear(x, blocks, None, "Q8_0", False), ops.linear_backward(grad, blocks, "Q8_0")
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 256e6
        assert relative_error(out[:, -64:], wide(x) @ values.T) < 2**-8 and not out[:, :-64].any()
        assert relative_error(back, wide(grad[:, -64:]) @ values) < 2**-8

        stack, ids = blocks.view(-1, 64, blocks.shape[1]), torch.full((tokens, 1), 4223, device=DEVICE)
        out = ops.experts(x[:, None], stack, ids, "Q8_0", False)
        assert relative_error(out[:, 0], wide(x) @ values.T) < 2**-8
        assert relative_error(ops.experts_backward(out, stack, ids, "Q8_0"), wide(out) @ values) < 2**-8
        del out, back
