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
