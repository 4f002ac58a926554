import pytest
import torch
from support import random_blocks, relative_error
from torch import nn

import torch_gguf as tg

IDS = torch.tensor([[1, 5, 7]])


def network():
    model = nn.Sequential(nn.Embedding(8, 64), nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 8, bias=False))
    model[3].weight = model[0].weight
    return model


@pytest.fixture
def tensors():
    def packed(format, *shape):
        return tg.GGUFTensor.from_blocks(random_blocks(format, *shape), format)

    vectors = {name: torch.randn(64) for name in ("1.bias", "2.weight", "2.bias")}
    return {"0.weight": packed("Q4_0", 8, 64), "1.weight": packed("NVFP4", 64, 64), **vectors}


def saved(tensors, folder):
    tg.save_file(tensors, folder / "network.gguf", {"general.architecture": "network"})
    return folder / "network.gguf"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("scale", [None, 0.01])
def test_a_plain_module(tensors, tmp_path, device, scale):
    twin, values = network(), {name: tensor.dequantize() for name, tensor in tensors.items()}
    twin.load_state_dict(values | {"1.weight": values["1.weight"] * (scale or 1), "3.weight": values["0.weight"]})
    with torch.device(device):
        model = network()
    path = saved(tensors | ({"1.scale": torch.tensor([scale])} if scale else {}), tmp_path)
    assert tg.load_into(model, path) is model
    assert relative_error(model(IDS), twin(IDS)) < 1e-5
    assert type(model[3]) is tg.QuantLinear and model[3].weight is model[0].weight
    assert [p.requires_grad for p in model.parameters()] == [p.dim() == 1 for p in model.parameters()]
    assert sum(p.nbytes for p in model.parameters()) == sum(tensor.nbytes for tensor in tensors.values())


def test_the_modules_dtype_is_kept(tensors, tmp_path):
    assert tg.load_into(network().bfloat16(), saved(tensors, tmp_path))(IDS).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("missing: '2.bias'", {"2.bias": None}),
        ("unused: 'x'", {"x": torch.ones(1)}),
        ("shape", {"2.bias": torch.ones(3)}),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(tensors, tmp_path, cause, change):
    model = network()
    before = model(IDS)
    with pytest.raises(tg.GGUFError, match=f"network.gguf: .*{cause}"):
        tg.load_into(model, saved({name: t for name, t in (tensors | change).items() if t is not None}, tmp_path))
    assert torch.equal(model(IDS), before)
