"""The kernels of another processor, through tests/driver. `.ci/native` runs this for NEON."""

import os
import shlex
import subprocess

import pytest
import torch
from helpers.support import random_blocks, relative_error

from torch_gguf.backends import reference
from torch_gguf.formats import FORMATS, codebook

COMMAND = shlex.split(os.environ.get("TORCH_GGUF_DRIVER", ""))
pytestmark = pytest.mark.skipif(not COMMAND, reason="TORCH_GGUF_DRIVER is not the command that runs tests/driver")

ERROR = {torch.float32: 1e-5, torch.bfloat16: 2**-8, torch.float16: 2**-11}  # in the order of tg::Dtype


def run(format, blocks, bias, inputs):
    """The dequantized matrix, the exact and fast product of each input, and the identity's backward matmul."""
    rows, columns, table = len(blocks), format.columns(blocks.shape[1]), codebook(format)
    table = b"" if table is None else table.tobytes()
    arguments = format.name, len(table), rows, columns, list(ERROR).index(bias.dtype), *map(len, inputs)
    data = table + b"".join(tensor.view(torch.uint8).numpy().tobytes() for tensor in (blocks, bias, *inputs))
    output = bytearray(subprocess.check_output([*COMMAND, *map(str, arguments)], input=data))
    out, backward = torch.frombuffer(output, dtype=torch.uint8).tensor_split([-4 * rows * columns])
    values, *products = out.view(bias.dtype).split([rows * columns, *(2 * len(x) * rows for x in inputs)])
    backward = backward.clone().view(torch.float32).view(rows, columns)
    return values.view(rows, columns), [pair.view(2, -1, rows) for pair in products], backward


@pytest.mark.parametrize("dtype", ERROR, ids=str)
@pytest.mark.parametrize("format", FORMATS.values(), ids=list(FORMATS))
def test_any_bytes_decode_bit_for_bit(format, dtype):
    blocks = torch.randint(256, (64, format.row_bytes(1024 + format.block_size)), dtype=torch.uint8)
    actual, *_ = run(format, blocks, torch.zeros(64, dtype=dtype), [])
    expected = reference.dequantize(blocks, format, dtype)
    assert torch.equal(*(values.where(~values.isnan(), 0.123).view(torch.uint8) for values in (actual, expected)))


@pytest.mark.parametrize("dtype", ERROR, ids=str)
@pytest.mark.parametrize("format", FORMATS.values(), ids=list(FORMATS))
def test_products_of_inputs_that_round_to_themselves(format, dtype):
    """On these the fast product must be exact too, so a wrong code or scale cannot hide in its allowance."""
    torch.manual_seed(0)
    columns = 512 + format.block_size
    blocks, bias = random_blocks(format.name, 70, columns), torch.randn(70).to(dtype)
    inputs = [torch.randint(-127, 128, (tokens, columns)).to(dtype) / 64 for tokens in (1, 2, 5, 35)]
    for x in inputs:
        x[:, ::32] = 127 / 64
    weight = reference.dequantize(blocks, format, torch.float64)
    _, each_products, backward = run(format, blocks, bias, inputs)
    assert relative_error(backward, weight) < 1e-5
    for x, products in zip(inputs, each_products, strict=True):
        assert max(relative_error(product, x.double() @ weight.T + bias) for product in products) < ERROR[dtype]
        assert products.isfinite().all()
