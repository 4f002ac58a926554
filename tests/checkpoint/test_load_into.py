import copy
import io

import accelerate
import pytest
import torch
import torch.nn.functional as F
from helpers.comfy_files import write
from helpers.support import random_blocks, relative_error
from torch import nn

import torch_gguf as tg
from torch_gguf.tensor import fallback

IDS = torch.tensor([[1, 5, 7]])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "network.gguf"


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


def pair(build, path, format="Q8_0", **options):
    """A module loaded from a file in ComfyUI's style, and a dense one with the same values."""
    twin = build()
    twin.load_state_dict(write(path, twin.state_dict(), format, **options))
    with torch.device("meta"):
        model = build()
    return tg.load_into(model, path), twin


def assert_alike(model, twin, x, bound=1e-5):
    """Forward and backward, and no matrix of `model` is dense."""
    assert all(isinstance(weight, tg.GGUFTensor) for weight in model.parameters() if weight.dim() > 1)
    results = []
    for each in (model, twin):
        leaf = x.clone().requires_grad_()
        out = each(leaf)
        grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out.dtype)
        results.append([out, *torch.autograd.grad(out, [leaf, *(p for p in each.parameters() if p.dim() == 1)], grad)])
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == expected.dtype and relative_error(actual, expected) < bound


def test_the_root_may_be_a_linear_layer(path):
    model, twin = pair(lambda: nn.Linear(256, 8), path)
    assert type(model) is tg.QuantLinear
    assert_alike(model, twin, torch.randn(3, 256))


def test_a_subclass_keeps_its_forward(path):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * F.linear(x, self.weight) + self.bias

    assert_alike(*pair(lambda: nn.Sequential(Doubled(256, 64), Doubled(64, 8)), path), torch.randn(3, 256))


@pytest.mark.parametrize("scale", [{}, {"1.scale": torch.tensor([0.5])}], ids=["plain", "scaled"])
def test_layers_keep_their_identity_hooks_and_state(tensors, tmp_path, scale):
    model, calls = network().eval(), []
    layer = model[1]
    layer.register_forward_hook(lambda *arguments: calls.append(arguments[0]))
    layer.bias.requires_grad_(False)
    tg.load_into(model, saved(tensors | scale, tmp_path))(IDS)
    assert calls == [layer] == [model[1]] and not layer.bias.requires_grad
    assert not any(part.training for part in model.modules())


def test_a_layer_that_is_used_twice_stays_one(path):
    model, twin = pair(lambda: nn.Sequential(*[nn.Linear(256, 256)] * 2), path)
    assert model[0] is model[1]
    assert_alike(model, twin, torch.randn(3, 256))


def test_a_tie_holds_unless_the_file_breaks_it(tensors, tmp_path):
    model = tg.load_into(network(), saved(tensors | {"3.weight": tensors["0.weight"]}, tmp_path))
    assert model[3].weight is model[0].weight
    head = tg.GGUFTensor.from_blocks(random_blocks("Q4_0", 8, 64, seed=1), "Q4_0")
    tg.load_into(model, saved(tensors | {"3.weight": head}, tmp_path))
    assert torch.equal(model[3].weight.blocks, head.blocks)
    assert torch.equal(model[0].weight.blocks, tensors["0.weight"].blocks)


def test_each_load_replaces_the_last(tensors, tmp_path):
    model, plain = network(), {"1.weight": torch.randn(64, 64)}
    for change in ({"1.scale": torch.tensor([0.5])}, {"1.scale": torch.tensor([3.0])}, {}, plain, {}):
        path = saved(tensors | change, tmp_path)
        assert torch.equal(tg.load_into(model, path)(IDS), tg.load_into(network(), path)(IDS))


def test_a_compiled_module_takes_the_same_file(tensors, tmp_path):
    path = saved(tensors, tmp_path)
    assert torch.equal(tg.load_into(torch.compile(network()), path)._orig_mod(IDS), tg.load_into(network(), path)(IDS))


def test_buffers_and_packed_vectors_are_plain_and_writable(tmp_path):
    with torch.device("meta"):
        model = nn.BatchNorm1d(64)
    packed = {name: tg.quantize(1 + torch.rand(64), "Q8_0") for name in list(model.state_dict())[:4]}
    tg.load_into(model, saved(packed | {"num_batches_tracked": torch.tensor([7.0])}, tmp_path))
    assert all(torch.equal(getattr(model, name), values.dequantize()) for name, values in packed.items())
    model(torch.randn(4, 64)).sum().backward()
    assert model.num_batches_tracked.dtype == torch.int64 and model.num_batches_tracked == 8
    assert model.weight.grad is not None


class Shifted(nn.Linear):
    def __init__(self, as_buffer=True):
        super().__init__(256, 8)
        if as_buffer:
            self.register_buffer("shift", None, persistent=False)
        self.shift = torch.arange(8.0)

    def forward(self, x):
        return super().forward(x) + self.shift

    def get_extra_state(self):
        return {"version": 1}

    def set_extra_state(self, state):
        pass


@pytest.mark.parametrize("as_buffer", [True, False])
def test_nothing_is_left_on_the_meta_device(path, as_buffer):
    twin = Shifted(as_buffer)
    twin.load_state_dict(write(path, dict(twin.named_parameters())), strict=False)
    with torch.device("meta"):
        model = Shifted(as_buffer)
    with pytest.raises(tg.GGUFError, match=r"network.gguf: .*meta device: 'shift'.*init_empty_weights"):
        tg.load_into(model, path)
    assert model.weight.is_meta
    with accelerate.init_empty_weights():
        model = Shifted(as_buffer)
    assert_alike(tg.load_into(model, path), twin, torch.randn(3, 256))


@pytest.mark.parametrize("reshape", [False, True])
@pytest.mark.parametrize("bias", [True, False])
def test_torchs_transformer_layers(path, reshape, bias):
    def build():
        layer = nn.TransformerEncoderLayer(64, 4, 96, dropout=0, batch_first=True, bias=bias)
        return nn.TransformerEncoder(layer, 2, enable_nested_tensor=bias)

    (model, twin), x = pair(build, path, reshape=reshape), torch.randn(2, 5, 64)
    assert_alike(model, twin, x)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    for mode in (torch.no_grad, torch.inference_mode):  # in which the dense one takes its fused path
        with mode():
            actual, expected = (each.eval()(x, src_key_padding_mask=padding)[~padding] for each in (model, twin))
        assert relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("reshape", [False, True])
@pytest.mark.parametrize("width", [64, 32], ids=["one matrix", "three matrices"])
def test_cross_attention(path, reshape, width):
    model, twin = pair(
        lambda: nn.MultiheadAttention(64, 4, kdim=width, vdim=width, batch_first=True), path, reshape=reshape
    )
    query, memory = torch.randn(2, 5, 64), torch.randn(2, 7, width)
    for value in (memory, memory + 1):
        assert relative_error(model(query, memory, value)[0], twin(query, memory, value)[0]) < 1e-5


RESHAPED = {
    "Conv2d": (lambda: nn.Conv2d(16, 32, 3, stride=2, padding=1), (2, 16, 7, 7)),
    "Linear": (lambda: nn.Linear(40, 96), (2, 3, 40)),
    "Conv1d": (lambda: nn.Conv1d(16, 32, 5, padding="same", dilation=2, bias=False), (2, 16, 9)),
    "Conv3d": (lambda: nn.Conv3d(16, 16, (1, 2, 3), padding=1, padding_mode="replicate"), (16, 3, 4, 5)),
    "pointwise": (lambda: nn.Conv2d(256, 8, 1), (2, 256, 3, 3)),
    "depthwise": (lambda: nn.Conv2d(256, 256, 3, groups=256), (1, 256, 4, 4)),
    "long kernel": (lambda: nn.Conv1d(2, 3, 256), (2, 2, 260)),
    "ConvTranspose1d": (lambda: nn.ConvTranspose1d(16, 32, 4, stride=2, groups=2), (2, 16, 5)),
    "ConvTranspose2d": (lambda: nn.ConvTranspose2d(16, 32, 3, stride=2, output_padding=1), (2, 16, 3, 3)),
    "ConvTranspose3d": (lambda: nn.ConvTranspose3d(8, 8, 2), (1, 8, 2, 3, 2)),
}


def saved_and_loaded(state, **options):
    torch.save(state, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), **options)


@pytest.mark.parametrize("kind", RESHAPED)
def test_a_reshaped_weight_stays_packed(path, kind):
    build, shape = RESHAPED[kind]
    (model, twin), x = pair(build, path, "Q4_K"), torch.randn(shape)
    assert torch.equal(model.weight.dequantize(), twin.weight)
    assert model.weight.nbytes == tg.GGUFFile(path).tensors["weight"].nbytes
    assert_alike(model, twin, x)
    assert_alike(copy.deepcopy(model), twin, x)
    assert_alike(saved_and_loaded(model, weights_only=False), twin, x)
    with torch.inference_mode():
        assert relative_error(model(x), twin(x)) < 1e-5
    with torch.autocast("cpu", torch.bfloat16):
        assert_alike(model, twin, x, 1e-2)

    state = saved_and_loaded(model.state_dict(), weights_only=True)
    model.weight.blocks.zero_()
    model.load_state_dict(state)
    assert_alike(model, twin, x)
    assert_alike(model.double(), twin.double(), x.double())
    assert_alike(model.bfloat16(), twin.bfloat16(), x.bfloat16(), 1e-2)


def test_a_convolution_takes_channels_last(path):
    model, twin = (each.to(memory_format=torch.channels_last) for each in pair(RESHAPED["Conv2d"][0], path))
    assert_alike(model, twin, torch.randn(2, 16, 7, 7).to(memory_format=torch.channels_last))


def test_a_packed_matrix_serves_a_pointwise_convolution(path):
    twin = nn.Conv2d(256, 8, 1, bias=False)
    twin.weight.data = write(path, {"weight": twin.weight.flatten(1)})["weight"][..., None, None]
    assert_alike(tg.load_into(nn.Conv2d(256, 8, 1, bias=False), path), twin, torch.randn(2, 256, 3, 3))


@pytest.mark.parametrize("format", ["F16", "BF16"])
def test_a_reshaped_plain_weight(path, format):
    model, twin = pair(RESHAPED["Conv2d"][0], path, format)
    assert tg.GGUFFile(path).tensors["weight"].shape == (18, 256) and torch.equal(model.weight, twin.weight)


def test_a_reshaped_embedding(path):
    model, twin = pair(lambda: nn.Embedding(96, 40), path, "Q4_K")
    for ids in (torch.randperm(96).view(4, 24), torch.tensor(95), IDS[:0], IDS.int()):
        assert torch.equal(model(ids), twin(ids))
    for outside in (96, -1):
        with pytest.raises(IndexError):
            model(torch.tensor([outside]))


@pytest.mark.filterwarnings("ignore:.*dequantizes the whole")
@pytest.mark.parametrize("kind", ["Conv2d", "Linear"])
def test_any_other_read_of_a_reshaped_weight_sees_its_values(path, kind):
    model, twin = pair(RESHAPED[kind][0], path, "Q4_K")
    for read in (
        lambda w: w[3],
        lambda w: w[1:-1],
        lambda w: w[::16],
        lambda w: w[:, :8],
        lambda w: w[[5, 1]],
        lambda w: w.chunk(2, -w.dim())[1],
        lambda w: w.chunk(2, 1)[1],
        lambda w: w.mT[1:],
        lambda w: w.mT.flatten(),
        lambda w: w.transpose(0, 1),
        lambda w: w.flatten(1),
        lambda w: w.view(-1, 256)[1],
        lambda w: w[None].squeeze(0),
        lambda w: w.expand(2, *w.shape),
        lambda w: torch.cat([w, w], -w.dim()),
        lambda w: torch.cat([w, w], -1),
        lambda w: torch.stack([w, w]),
    ):
        assert torch.equal(read(model.weight) + 0, read(twin.weight))
    with pytest.raises(RuntimeError, match="would write"):
        model.weight[0] = 0
    fallback._warned.clear()


@pytest.mark.parametrize("kind", ["Conv2d", "Linear"])
def test_a_reshaped_weight_cannot_be_trained(path, kind):
    build, shape = RESHAPED[kind]
    model, _ = pair(build, path)
    model.weight = nn.Parameter(model.weight.detach())
    with pytest.raises(RuntimeError, match="cannot be trained"):
        model(torch.randn(shape)).sum().backward()


@pytest.mark.parametrize("backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    "kind",
    [kind if kind in ("Conv2d", "Linear") else pytest.param(kind, marks=pytest.mark.exhaustive) for kind in RESHAPED],
)
def test_the_backward_pass_saves_no_decoded_weight(path, kind, backend):
    build, shape = RESHAPED[kind]
    (model, twin), x, kept = pair(build, path, "Q4_K"), torch.randn(shape), []
    if backend:
        torch.compiler.reset()
        model = torch.compile(model, backend=backend, fullgraph=True)
    assert_alike(model, twin, x)
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        model(x.requires_grad_())
    plain = [tensor for tensor in kept if tensor.is_floating_point() and not isinstance(tensor, tg.GGUFTensor)]
    assert kept and all(tensor.numel() != twin.weight.numel() for tensor in plain)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ("32,16,3,3", "must list"),
        (4608, "must list"),
        ([32.0, 16.0, 3.0, 3.0], "must list"),
        (["32", "144"], "must list"),
        ([True], "must list"),
        ([[32, 16], [3, 3]], "must list"),
        ([-32, -16, 3, 3], "must list"),
        ([32, -1, 3, 3], "must list"),
        ([32, 0, 3, 3], "must list"),
        ([32, 16, 3, 3] + [1] * 1000, "at most 8"),
        ([32, 16, 3, 4], "4608 values"),
        ([2**62 + 8, 4, 16, 9], "4608 values"),  # which is right modulo 2^64
        ([16, 32, 3, 3], "the model needs"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_original_shape_changes_nothing(path, shape, cause):
    model = nn.Sequential(nn.Linear(256, 16), nn.Conv2d(16, 32, 3))
    before = list(model.parameters())
    write(path, model.state_dict(), shapes={"1.weight": shape})
    with pytest.raises(tg.GGUFError, match=f"network.gguf: .*1.weight.*{cause}") as refusal:
        tg.load_into(model, path)
    assert len(str(refusal.value)) < len(str(path)) + 400
    assert type(model[0]) is nn.Linear and all(old is new for old, new in zip(before, model.parameters(), strict=True))
