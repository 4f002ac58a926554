"""The constructors never give something dense without a word."""

import pytest
import torch

import torch_gguf as tg


def test_a_new_layer_is_packed_and_starts_as_torchs_does():
    torch.manual_seed(0)
    layer, dense = tg.QuantLinear(256, 64, dtype=torch.bfloat16), torch.nn.Linear(256, 64)
    assert isinstance(layer.weight, tg.GGUFTensor) and not layer.weight.requires_grad and layer.bias.requires_grad
    assert (layer.weight.shape, layer.weight.dtype) == (dense.weight.shape, torch.bfloat16)
    assert layer.weight.dequantize().float().std().item() == pytest.approx(dense.weight.std().item(), rel=0.03)
    assert layer(torch.randn(3, 256, dtype=torch.bfloat16)).shape == (3, 64)


def test_a_new_layer_on_the_meta_device():
    layer = tg.QuantLinear(64, 4, bias=False, device="meta")
    assert layer.weight.is_meta and isinstance(layer.weight, tg.GGUFTensor) and layer.bias is None


def test_a_width_that_cannot_be_packed_is_refused():
    with pytest.raises(ValueError, match="multiple of 32"):
        tg.QuantLinear(100, 4)


def test_the_tensors_constructor_takes_no_dense_values_in_silence():
    with pytest.raises(TypeError, match=r"torch_gguf\.quantize"):
        tg.GGUFTensor(torch.randn(4, 32))
    with pytest.warns(UserWarning, match="dense"):  # as accelerate calls it
        tg.GGUFTensor(torch.randn(4, 32), requires_grad=False)
    packed = tg.quantize(torch.randn(4, 32), "Q8_0")
    assert tg.GGUFTensor(packed).data_ptr() == packed.data_ptr()
