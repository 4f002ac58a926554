import gguf
import pytest
import torch

from torch_gguf.encoders import ENCODERS, encode
from torch_gguf.formats import FORMATS


@pytest.mark.parametrize("name", ENCODERS)
def test_bytes_equal_the_gguf_packages(name):
    generator = torch.Generator().manual_seed(0)
    dense = torch.randn(2, 700, 256, generator=generator) * torch.logspace(-9, 3, 700)[:, None]
    dense[0, 0] = 0
    dense[0, 1] = torch.arange(-127, 129).clamp(max=127) / 2
    dense[0, 1, ::32] = 127  # a scale of 1, so that every other value is a tie
    expected = gguf.quantize(dense.numpy(), gguf.GGMLQuantizationType[name])
    assert torch.equal(encode(dense, FORMATS[name]), torch.from_numpy(expected))


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize(("value", "message"), [(torch.nan, "NaN"), (torch.inf, "infinity"), (1e9, "too large")])
def test_what_no_block_can_hold_is_refused(name, value, message):
    dense = torch.ones(2, 32)
    dense[1, 5] = value
    with pytest.raises(ValueError, match=message):
        encode(dense, FORMATS[name])


def test_a_partial_block_is_refused():
    with pytest.raises(ValueError, match="multiple of 32"):
        encode(torch.ones(2, 48), FORMATS["Q8_0"])
