"""Each rule that turns one of torch's operators into kernel calls, against that operator."""

import pytest
import torch
import torch.nn.functional as F
from helpers.support import relative_error
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_gguf.backends import extension, native
from torch_gguf.backends.native_operators import as_kernels

pytestmark = pytest.mark.skipif(bool(native.unavailable_reason()), reason="needs the CPU kernels")


class Comparing(TorchDispatchMode):
    """Runs each operator in torch, and again through the kernels into spoiled memory."""

    def __init__(self):
        super().__init__()
        self.lowered, self.left = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.is_view or "_unsafe_view" in func.__name__:
            return func(*args, **kwargs)
        before = args[0].clone() if func._schema.is_mutable else None
        result = func(*args, **kwargs)
        expected = tree_leaves(tree_map_only(torch.Tensor, torch.clone, result))
        calls = as_kernels(func, args, kwargs, result)
        (self.left if calls is None else self.lowered).append(func)
        if calls is not None:
            outputs = tree_leaves(result)[: 1 if "layer_norm" in func.__name__ else None]
            for output in outputs:
                output.fill_(77) if before is None else output.copy_(before)
            extension.kernels.replay(extension.kernels.keep(*calls))
            for output, wanted in zip(outputs, expected, strict=False):
                torch.testing.assert_close(output, wanted, equal_nan=True)
        return result


def ids(*shape, below=5):
    return torch.arange(torch.Size(shape).numel()).mul(3).remainder(below).view(shape)


IDS, ROWS, COLUMNS = ids(3, 2), ids(2, 1, 1, 1, below=2), ids(1, 1, 1, 9) - 2
SPECIAL = torch.tensor(
    [0.0, -0.0, 1e-20, 1e-3, -0.24, 0.26, 21, -30, 88.5, 100, -100, torch.inf, -torch.inf, torch.nan]
)

# Each takes two floating-point tensors of [3, 5, 37], of which the second is not contiguous.
CASES = {
    "curves": lambda a, b: (a.exp(), b.sigmoid(), F.silu(a), F.gelu(b, approximate="tanh"), a.tanh(), F.softplus(b)),
    "roots": lambda a, b: (a.log(), b.sqrt(), a.rsqrt(), (b * 4000).cos(), a.sin(), a.reciprocal(), -b, a.relu()),
    "expm1": lambda a, b: (a.expm1(), (b * 1e-6).expm1() * 1e6),
    "masked writes": lambda a, b: IDS.clone().index_put_((IDS > 2,), IDS[0, 1]),
    "powers": lambda a, b: (a**2, b**3, a**0.5, b**-0.5),
    "arithmetic": lambda a, b: (a + b, a - b[0], a * b[:, :1], a / b[..., :1], 2 - a, a * 0.1, b / 3, a + IDS[0, 1]),
    "in place": lambda a, b: (a.add_(b), b.mul_(2), a.sigmoid_(), a[:, 1].zero_(), b[0].fill_(3), a[1].copy_(b[2, 0])),
    "limits": lambda a, b: (a.clamp(-1, 0.5), b.clamp(max=0), a.clamp_min(0.1), a.maximum(b), a.minimum(b)),
    "flags": lambda a, b: (~(a < b) & (a >= 0.3), (a > 0) | (b <= 0), a == a, a != 0, (a > 0).logical_not()),
    "choices": lambda a, b: (torch.where(a > 0, a, b), a.masked_fill(b[0] < 0, -torch.inf), torch.where(b > 0, 1.0, a)),
    "integers": lambda a, b: (IDS + (1 << 40), IDS * IDS - 1, IDS / 2, IDS * 0.5, IDS < 2.5, IDS[:, :1] <= IDS),
    "casts": lambda a, b: (a.half(), b.bfloat16(), b.float(), a.long(), b.bool(), IDS.to(a), IDS.bool().to(a)),
    "constants": lambda a, b: (torch.arange(3, 9), torch.ones_like(b), a.new_zeros(4), torch.full((2, 3), 1.5)),
    "joins": lambda a, b: (torch.cat([a, a[:, :0], b], 1), torch.stack([a, b], -1), a.repeat(2, 1, 1, 2), b.clone()),
    "padding": lambda a, b: (F.pad(a, (2, 1)), F.pad(b, (-3, 1, 0, 2), value=2)),
    "five dimensions": lambda a, b: a[:, None, :, None].expand(3, 2, 5, 1, 37) * b[:, None, :, None],
    "sums": lambda a, b: (a.sum(1), b.sum(-1, keepdim=True), a.mean(-1), b.mean(0), a.amax(-1), b.amax(1, True)),
    "long rows": lambda a, b: (a.view(1, -1).mean(-1), a.view(-1).softmax(0), a.view(-1).repeat(90).tanh()),
    "softmax": lambda a, b: (a.softmax(-1), b.softmax(-1, dtype=torch.float32)),
    "top-k": lambda a, b: (
        a.topk(4),
        b.topk(8, sorted=False),
        a.view(-1).topk(2),
        b.topk(2, 1),
        a.long().to(a).topk(9),
    ),
    "layer norm": lambda a, b: (F.layer_norm(a, (37,), a[0, 0], a[0, 1]), F.layer_norm(b, (37,))),
    "gather": lambda a, b: (a.gather(2, IDS[..., None]), b[0].gather(0, IDS), b.index_select(1, IDS[0])),
    "index": lambda a, b: (a[0][IDS], b[:, IDS - 5], b[..., IDS[0]], a[0][ROWS, COLUMNS], F.embedding(IDS, a[0])),
    "scatter": lambda a, b: (
        a[0].scatter(1, IDS, 1.0),
        a[1].scatter_(1, IDS, b[0]),
        b.index_copy_(1, IDS[0], a[:, :2]),
    ),
    "matmul": lambda a, b: (F.linear(a[0], a[1]), F.linear(a[0], a[1], a[0, 0, :5]), a[0] @ a[1, 0, :, None]),
    "batches": lambda a, b: (
        a[..., :1] @ b[:, :1],
        a @ a.mT,
        a[..., :5] @ b,
        b[0, :, :5] @ a[0],
        a[0, :, :0] @ b[0, :0],
    ),
    "steps": lambda a, b: (F.gelu(a), (b * 3).floor(), a.abs(), b.sign(), a.log1p(), a.abs() ** b),
    "division": lambda a, b: (
        (IDS - 2) // 3,
        IDS // -1,
        torch.div(IDS, -2, rounding_mode="floor"),
        (IDS - 3) % (IDS.T[:, 0] * 2 - 3),
        (IDS * ((1 << 62) + 12345)) ^ IDS,
    ),
    "int32": lambda a, b: (IDS.int() - 1, torch.where(IDS.int() >= 2, IDS.int(), 7).long(), a[0, 0, 0] ** IDS.int()),
    "running": lambda a, b: (
        IDS.cumsum(0),
        (a > 0).cumsum(-1),
        (b > 0).sum(1),
        IDS.sum(0, True),
        (a * 2).long().cummax(2),
    ),
    "search": lambda a, b: (
        torch.searchsorted((a > 0).cumsum(-1), (a * 9).long()),
        torch.searchsorted((a > 0).cumsum(-1), (a * 9).long(), right=True, out_int32=True),
    ),
    "largest": lambda a, b: (a.max(-1), b.long().to(b).max(2, True), a.max(0)),
    "pairs of indices": lambda a, b: (
        a[IDS[:, :1] - 3 * (IDS[:, :1] > 2), IDS[0] - 5],
        b[IDS[:1, 0], IDS[:, 1]],
        b.flip(-1),
        a.flip(1),
        a.index_put_((IDS[:1, :1], IDS[0]), b[0, 0]),
    ),
    "deviation": lambda a, b: (
        a.norm(dim=-1, keepdim=True),
        b.norm(dim=1),
        a.std(-1),
        b.std(1, unbiased=False, keepdim=True),
    ),
    "softmax of columns": lambda a, b: (a.softmax(1), b.softmax(0)),
    "convolution": lambda a, b: F.conv1d(a.long().to(a), b[0, :, None, :4].long().to(a), b[0, :, 0], 1, 9, 3, groups=5),
}


def compare(case, a, b):
    with Comparing() as mode:
        case(a, b)
    return mode


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_the_kernels_give_torchs_results(isa, name, dtype):
    torch.manual_seed(0)
    mode = compare(CASES[name], torch.randn(3, 5, 37, dtype=dtype), torch.randn(37, 3, 5, dtype=dtype).permute(1, 2, 0))
    assert mode.lowered and not mode.left


@pytest.mark.parametrize(
    "case",
    [
        lambda a, b: (a.scatter_add(2, IDS[..., None] // 2, b), a[0].scatter_add_(0, IDS // 3, b[0])),
        lambda a, b: (torch.baddbmm(b[..., :5], a, a.mT, beta=0.5, alpha=2), a[0].addmm_(b[0, :, :5], b[1])),
        lambda a, b: (torch.polar(a, b) * torch.polar(b[0], a[1]), torch.polar(a, b) * 0.5),
    ],
)
def test_the_kernels_give_torchs_results_in_float32(isa, case):
    assert not compare(case, torch.randn(3, 5, 37), torch.randn(37, 3, 5).permute(1, 2, 0)).left


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("queries", "key_heads"), [(1, 4), (3, 2), (20, 1)])
def test_attention_over_16_bit_keys(isa, dtype, queries, key_heads):
    """Against float64, since torch's own rounds the softmax."""
    torch.manual_seed(0)
    query = torch.randn(2, queries, 4, 24, dtype=dtype).transpose(1, 2)
    key, value = torch.randn(2, 2, key_heads, 41, 24, dtype=dtype)
    bias = torch.randn(2, 1, queries, 41, dtype=dtype).masked_fill(torch.arange(41) % 7 == 3, -torch.inf)
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    for causal, options in [(False, {}), (True, {"scale": 0.5}), (False, {"attn_mask": bias})]:
        arguments = query, key, value, 0.0, causal
        outs = attend(*arguments, **options)
        outs[0].fill_(77)
        extension.kernels.replay(extension.kernels.keep(*as_kernels(attend, arguments, options, outs)))
        wide, settings = tree_map_only(torch.Tensor, torch.Tensor.double, (arguments, options))
        assert relative_error(outs[0], attend(*wide, **settings)[0]) < torch.finfo(dtype).eps


def test_packed_bytes_are_copied():
    blocks = torch.randint(256, (3, 5, 37), dtype=torch.uint8)
    assert not compare(lambda a, b: a.transpose(0, 1).contiguous(), blocks, None).left


def test_a_division_by_zero_ends_a_replay():
    divisor = torch.ones(1, dtype=torch.int64)
    calls = as_kernels(torch.ops.aten.remainder.Tensor, (IDS, divisor), {}, torch.empty_like(IDS))
    divisor.zero_()
    with pytest.raises(RuntimeError, match="zero"):
        extension.kernels.replay(extension.kernels.keep(*calls))


@pytest.mark.parametrize("name", ["curves", "steps", "roots", "powers", "limits", "flags", "choices"])
def test_nan_infinity_and_extremes(isa, monkeypatch, name):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # With AVX-512, its GELU of infinity is NaN.
    assert not compare(CASES[name], SPECIAL.expand(3, -1).contiguous(), SPECIAL.flip(0).expand(3, -1)).left


@pytest.mark.parametrize(
    "case",
    [
        lambda a, b: torch.add(a, b, alpha=2),
        lambda a, b: torch.div(a, b, rounding_mode="floor"),
        lambda a, b: a.cumsum(0),
        lambda a, b: F.softplus(a, beta=2),
        lambda a, b: a % b,
        lambda a, b: a.sum((0, 1)),
        lambda a, b: a.topk(2, largest=False),
        lambda a, b: a**1.5,
        lambda a, b: a.double(),
        lambda a, b: IDS & IDS,
        lambda a, b: IDS**IDS,
        lambda a, b: F.conv1d(a[None], b[..., None]),
    ],
)
def test_other_cases_are_left_to_torch(case):
    mode = compare(case, torch.randn(4, 4), torch.randn(4, 4))
    assert mode.left and not mode.lowered


def test_an_index_that_is_out_of_range_ends_a_replay_on_every_thread():
    x, index = torch.randn(5, 40_000), torch.tensor([1])
    calls = as_kernels(torch.ops.aten.index_select.default, (x, 0, index), {}, torch.empty(1, 40_000))
    kept = extension.kernels.keep(*as_kernels(torch.ops.aten.mul_.Tensor, (x, 1.0), {}, x), *calls)
    index.fill_(5)
    with pytest.raises(IndexError, match="index 5"):
        extension.kernels.replay(kept)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_each_call_of_a_replay_sees_all_of_the_last(threads):
    """Seven threads are more than the cores of most machines that run this."""
    x, flipped, before = torch.arange(1 << 17).float().view(2, -1), torch.empty(2, 1 << 16), torch.get_num_threads()
    expected, add = x + 400, torch.ops.aten.add.Tensor
    calls = as_kernels(add, (x.view(-1, 2).T, 1.0), {}, flipped) + as_kernels(add, (flipped.T, 1.0), {}, x.view(-1, 2))
    torch.set_num_threads(threads)
    try:
        extension.kernels.replay(extension.kernels.keep(*calls * 200))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(x, expected)
