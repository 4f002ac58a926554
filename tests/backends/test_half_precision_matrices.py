import pytest
import torch
from helpers.half_precision import PAIRS, check_half_precision

from torch_gguf import ops


@pytest.mark.parametrize(("name", "dtype"), PAIRS, ids=str)
def test_every_matmul(isa, name, dtype):
    for tokens, columns in [(1, 4099), (5, 7), (70, 64)]:
        check_half_precision(name, dtype, tokens, columns)


@pytest.mark.parametrize("expert", [-1, 3])
def test_an_expert_out_of_range_is_refused(expert):
    with pytest.raises(IndexError):
        ops.experts(
            torch.ones(1, 1, 8), torch.zeros(3, 4, 16, dtype=torch.uint8), torch.tensor([[expert]]), "F16", True
        )


@pytest.mark.parametrize(("name", "dtype"), PAIRS, ids=str)
def test_a_token_has_the_same_bits_alone_and_among_a_few(isa, name, dtype):
    blocks = torch.randn(150, 77).to({"F16": torch.float16, "BF16": torch.bfloat16}[name]).view(torch.uint8)
    x, bias = torch.randn(8, 77).to(dtype), torch.randn(150).to(dtype)
    alone = torch.stack([ops.linear(token, blocks, bias, name, True) for token in x])
    assert torch.equal(ops.linear(x, blocks, bias, name, True), alone)
