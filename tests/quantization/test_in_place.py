"""`quantize_`, and the round trip of any module through a file."""

import copy

import accelerate
import pytest
import torch
import transformers
from helpers.support import relative_error
from torch import nn

import torch_gguf as tg

pytestmark = pytest.mark.filterwarnings("error:.* has no packed form")

IDS = torch.arange(24).view(2, 12)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.conv = nn.Embedding(40, 256), nn.Conv1d(256, 96, 3, padding=1)
        self.narrow, self.odd, self.head = nn.Linear(96, 50), nn.Linear(50, 256), nn.Linear(256, 40, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(self.odd(self.narrow(self.conv(self.embedding(ids).mT).mT)))


def formats(module):
    return {name: each.format.name for name, each in module.named_parameters() if isinstance(each, tg.GGUFTensor)}


@pytest.fixture
def network():
    torch.manual_seed(0)
    return Network()


def test_each_layer_takes_the_format_that_fits(network):
    expected = network(IDS)
    assert tg.quantize_(network, "Q6_K") is network
    assert formats(network) == {"embedding.weight": "Q6_K", "conv.weight": "Q6_K", "narrow.weight": "Q8_0"}
    assert network.head.weight is network.embedding.weight and type(network.head) is tg.QuantLinear
    assert 0 < relative_error(network(IDS), expected) < 0.05


def test_a_tied_weight_needs_the_filters_leave_for_each_layer(network):
    tg.quantize_(network, "Q8_0", lambda layer, name: name != "head" and not isinstance(layer, nn.Conv1d))
    assert list(formats(network)) == ["narrow.weight"] and network.head.weight is network.embedding.weight


def test_a_bad_weight_changes_nothing(network):
    network.narrow.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"narrow\.weight"):
        tg.quantize_(network, "Q8_0")
    assert not formats(network)


@pytest.mark.parametrize("layer, shape", [(nn.Linear(256, 64), (99, 256)), (nn.Conv2d(256, 8, 3), (2, 256, 9, 9))])
def test_importance_lowers_the_error_on_inputs_like_those_recorded(layer, shape):
    torch.manual_seed(0)
    layer.reset_parameters()
    scales = torch.randn(256).mul(1.5).exp().view(-1, *[1] * (len(shape) - 2))
    with tg.Importance.recording(layer) as importance:
        layer(torch.randn(shape) * scales)
    x = torch.randn(shape) * scales
    plain, informed = (tg.quantize_(copy.deepcopy(layer), "Q3_K", importance=each) for each in (None, importance))
    known = scales.flatten().square().repeat_interleave(layer.weight[0, 0].numel())
    ideal = tg.quantize_(copy.deepcopy(layer), "Q3_K", importance={"weight": known})
    errors = [relative_error(each(x), layer(x)) for each in (plain, informed, ideal)]
    assert errors[1] < errors[0] and errors[1] == pytest.approx(errors[2], rel=0.05)
    with pytest.raises(ValueError, match="names none"):
        tg.quantize_(Network(), "Q3_K", importance=importance)


def test_saving_writes_a_tie_once_and_loading_restores_all(network, tmp_path):
    tg.save_file(tg.quantize_(network, "Q4_K").state_dict(), path := tmp_path / "n.gguf", {"general.architecture": "n"})
    assert "head.weight" not in tg.GGUFFile(path).tensors and tg.load_file(path).keys() == network.state_dict().keys()
    with torch.device("meta"):
        loaded = Network()
    tg.load_into(loaded, path)
    assert torch.equal(loaded(IDS), network(IDS)) and formats(loaded) == formats(network)
    assert loaded.head.weight is loaded.embedding.weight
    assert tg.load_into(loaded, path, precision="fast").narrow.weight.precision == "fast"


def test_sizes_are_those_of_the_packed_bytes():
    config = transformers.WhisperConfig(d_model=96, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=64)
    model = tg.quantize_(transformers.WhisperModel(config).encoder, "Q8_0")
    held = sum(each.nbytes for each in model.parameters())
    with tg.enable():
        assert model.get_memory_footprint() == accelerate.utils.compute_module_sizes(model)[""] == held
    assert held < 0.4 * 4 * model.num_parameters()
