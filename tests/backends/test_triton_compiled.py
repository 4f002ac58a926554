"""The Triton kernels, compiled for cards that are not here."""

import itertools
import random
from collections import Counter

import pytest
import torch

from torch_gguf.formats import FORMATS

pytest.importorskip("triton")

from helpers import offline

from torch_gguf.backends import triton as backend
from torch_gguf.backends.native_operators import as_kernels
from torch_gguf.backends.triton import layers
from torch_gguf.backends.triton.layers import chain
from torch_gguf.backends.triton.layers.norm import Norm
from torch_gguf.backends.triton.layers.rotation import Rotation
from torch_gguf.backends.triton.layers.softmax_attention import _suits_tensor_cores
from torch_gguf.backends.triton.slots import sorted_slots

if backend.INTERPRETED:
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)

pytestmark = pytest.mark.slow

DTYPES = (torch.bfloat16, torch.float32, torch.float16)
ROWS = 65536  # enough that each card takes its largest tile

# Each kernel and tile, as an operation with its tokens and columns. The columns vary the GEMV's loop and, where they
# are an odd number of blocks, the rows' alignment. A stack has two experts.
WORK = [
    ("linear", 1, 4096),
    ("linear", 1, 5120),
    ("linear", 4, 2560),
    ("linear", 4, 11008),
    ("gated_linear", 1, 2560),
    ("experts", 1, 2816),
    ("dequantize", 1, 4096),
    ("gather", 8, 2816),
    ("linear", 16, 4096),
    ("linear", 24, 4096),
    ("linear", 64, 11008),
    ("linear_backward", 64, 4096),
    ("experts", 32, 4096),
    ("experts", 128, 2816),
    ("experts_backward", 128, 2816),
]


def compile_matmul(card, name, dtype, work, tokens, columns):
    """The launches of one of the back end's operations. Nothing reads or writes the tensors."""
    format = FORMATS[name]
    stack = torch.empty(2, ROWS, format.row_bytes(columns), dtype=torch.uint8)
    x, grad = torch.empty(tokens, 1, columns, dtype=dtype), torch.empty(tokens, 1, ROWS, dtype=dtype)
    ids, layer = torch.zeros(tokens, 1, dtype=torch.int64), (stack[0], None, format)
    arguments = {
        "dequantize": (stack[0], format, dtype),
        "gather": (stack[0], ids[:, 0], format, dtype),
        "linear": (x, *layer, True),
        "gated_linear": (x, layer, layer, "silu"),
        "linear_backward": (grad[:, 0], stack[0], format, True),
        "experts": (x, stack, ids, format, True),
        "experts_backward": (grad, stack, ids, format, True),
    }
    with offline.compiling_for(card) as launches:
        getattr(backend, work)(*arguments[work])
    return launches


def check_fit(card, launches):
    assert launches
    for kernel, *_ in launches:
        assert offline.spilled_bytes(kernel) == 0
        assert kernel.metadata.shared <= offline.CARDS[card][1]
        assert kernel.name != "gemm_kernel" or offline.uses_tensor_cores(kernel)


def matmuls():
    for card, name, dtype in itertools.product(offline.CARDS, FORMATS, DTYPES):
        # Without tensor cores, the work after the first eight takes those eight's kernels.
        for work in WORK if offline.CARDS[card][0].has_tensor_cores(dtype) else WORK[:8]:
            yield card, name, dtype, work
        if card.startswith("sm_") and card != "sm_75" and dtype != torch.float32:  # where `warp_mma` runs
            yield card, name, dtype, ("gated_linear", 16, 2560)


def sample(cases, count):
    """Marks all but `count` of each card's cases as exhaustive."""
    cases, choose = list(cases), random.Random(0).sample
    chosen = {i for card in offline.CARDS for i in choose([i for i, x in enumerate(cases) if x[0] == card], count)}
    return [
        pytest.param(*case, marks=() if i in chosen else pytest.mark.exhaustive, id="-".join(map(str, case)))
        for i, case in enumerate(cases)
    ]


@pytest.mark.parametrize(("card", "name", "dtype", "work"), sample(matmuls(), 2))
def test_a_matmul_fits_the_card(card, name, dtype, work):
    check_fit(card, compile_matmul(card, name, dtype, *work))


def test_the_tightest_gemv_fits_a_radeon():
    """Of the whole matrix, only this case spills when every card takes the same tile."""
    check_fit("gfx1100", compile_matmul("gfx1100", "Q5_K", torch.float32, "linear", 4, 2560))


def attend(dtype, heads, key_heads, queries, key_size, value_size, extras=False):
    """With `extras`: an additive mask, sinks and a soft cap. Otherwise a boolean mask, or none for a causal prompt."""
    query = torch.empty(1, queries, heads, key_size, dtype=dtype).transpose(1, 2)
    cached = torch.float16 if dtype == torch.float32 else dtype
    key, value = (torch.empty(1, key_heads, 1000, size, dtype=cached) for size in (key_size, value_size))
    mask = torch.empty(1, 1, queries, 1000, dtype=dtype if extras else torch.bool)
    if extras:
        return layers.attention(query, key, value, mask, torch.empty(heads, dtype=dtype), 0.1, 50.0, False)
    return layers.attention(query, key, value, mask if queries == 1 else None, None, 0.1, 0.0, queries > 1)


def norm_and_gate(dtype, *shape):
    x = torch.empty(shape, dtype=dtype)
    layers.rms_norm(x, x[0, 0, 0], 1e-6, 1.0), layers.rms_norm_backward(x, x, None, 1e-6, 0.0)
    layers.gated(*x.chunk(2, -1), "silu"), layers.gated_backward(x, x, x, "gelu_tanh")


def rotate_and_store(dtype, tokens, size, half):
    query, key = (torch.empty(1, tokens, heads, size, dtype=dtype).transpose(1, 2) for heads in (32, 8))
    angles, cache = torch.empty(1, 1, tokens, 2 * half, dtype=dtype), torch.empty(1, 8, 512, size, dtype=torch.float16)
    layers.rotate_each([query, key], angles, angles, half, False)
    layers.store([cache, cache], [key, key], torch.empty(tokens, dtype=torch.int64))


def merged_launches(dtype, width, size):
    x, heads = torch.empty(1, 1, width, dtype=dtype), torch.empty(1, 8, 1, size, dtype=dtype)
    layers.add_and_normalize([Norm(x, x, width, x[0, 0], 1e-6, 1.0)], x, x, x, x, x[0, 0], 1e-6, 1.0)
    norms, pair, angles = [Norm(heads, heads, size, heads[0, 0, 0], 1e-6, 0.0)] * 2, (heads, heads), heads[:, :1]
    turn, slots = Rotation(size, size // 2, size, False, size // 2, 1), torch.empty(1, dtype=torch.int64)
    layers.rotate_and_store(norms, pair, pair, angles, angles, pair, heads, slots, turn)


def route(dtype, experts):
    """A router's chain, and the kernels before and after its experts."""
    logits, ids = torch.empty(1, experts, dtype=dtype), torch.empty(1, 8, dtype=torch.int64)
    scores, weights = logits.float(), torch.empty(1, 8)
    calls = as_kernels(torch.ops.aten._softmax.default, (logits, -1, False), {}, scores)
    calls += as_kernels(torch.ops.aten.topk.default, (scores, 8), {}, (weights, ids))
    calls += as_kernels(torch.ops.aten.gather.default, (scores, 1, ids), {}, weights)
    calls += as_kernels(torch.ops.aten.div.Tensor, (weights, scores[:, :1]), {}, weights)
    links = list(map(chain.as_link, calls))
    chain.plan(links, is_parallel=False)(tuple(link.tensors for link in links))
    sorted_slots(ids, experts), layers.mix(torch.empty(1, 8, 2048, dtype=dtype), weights)


def hadamard(dtype, block):
    layers.hadamard(torch.empty(7, 4096, dtype=dtype), torch.empty(4096), block, False)


def recur(dtype, tokens):
    x, heads = torch.empty(1, tokens, 6144, dtype=dtype).mT, torch.empty(1, tokens, 16, 128, dtype=dtype)
    layers.causal_conv(x, torch.empty(6144, 4, dtype=dtype), None, True, torch.empty(1, 6144, 4, dtype=dtype))
    layers.delta_rule(heads, heads, heads, heads[..., 0].float(), heads[..., 0], torch.empty(1, 16, 128, 128))


def recur_backward(dtype):
    x, heads = torch.empty(1, 7, 6144, dtype=dtype).mT, torch.empty(1, 7, 16, 128, dtype=dtype)
    layers.causal_conv_backward(x, x, torch.empty(6144, 4, dtype=dtype), None, True)
    layers.delta_rule_backward(
        heads, torch.empty(1, 16, 128, 128), heads, heads, heads, heads[..., 0], heads[..., 0], None
    )


def scan(dtype, heads, channels, size, rates):
    x, shared = torch.empty(1, 7, heads, channels, dtype=dtype), torch.empty(1, 7, 1, size, dtype=dtype)
    inputs = x, x[..., 0], torch.empty(heads, rates), shared, shared, torch.empty(1, heads, channels, size)
    layers.scan_backward(*layers.scan(*inputs), *inputs)


def loss(dtype, classes):
    logits, labels = torch.empty(8, classes, dtype=dtype), torch.empty(8, dtype=torch.int64)
    layers.cross_entropy(logits, labels, -100), layers.cross_entropy_backward(torch.empty(8), logits, labels, -100)


def half_linear(dtype, weights):
    x, stack = torch.empty(1, 4096, dtype=dtype), torch.empty(2, 64, 4096, dtype=getattr(torch, weights))
    layers.half_linear(x[:, :64], x, stack[0], x[0, :64], None)
    layers.half_linear(x[:, :64], x, stack, None, torch.empty(1, 1, dtype=torch.int64))


# Heads, heads of keys, and the sizes of keys and values: gpt-oss, Phi-3, Llama 3, DeepSeek, Gemma 3 and Gemma 4.
HEADS = [(64, 8, 64, 64), (32, 32, 96, 96), (32, 8, 128, 128), (16, 16, 192, 128), (8, 4, 256, 256), (16, 2, 512, 512)]
LAYERS = [
    *[(attend, heads, key_heads, 1, *sizes) for heads, key_heads, *sizes in HEADS],
    *[(attend, heads, key_heads, 512, *sizes, True) for heads, key_heads, *sizes in HEADS],
    (attend, 64, 8, 1, 64, 64, True),
    (attend, 32, 8, 512, 128, 128),
    (norm_and_gate, 1, 1, 1, 5120),
    (norm_and_gate, 1, 7, 8, 128),
    (rotate_and_store, 1, 128, 64),
    (rotate_and_store, 7, 256, 32),
    (merged_launches, 1152, 256),
    (merged_launches, 5376, 128),
    (route, 128),
    (route, 512),
    (hadamard, 32),
    (hadamard, 4096),
    (recur, 1),
    (recur, 7),
    (recur_backward,),
    (scan, 80, 64, 128, 1),
    (scan, 5120, 1, 16, 16),
    (loss, 151_936),
    (half_linear, "float16"),
    (half_linear, "bfloat16"),
]


def layer_cases():
    for card, dtype, (work, *sizes) in itertools.product(offline.CARDS, DTYPES, LAYERS):
        is_prompt = work is attend and sizes[2] > 1
        if not is_prompt or _suits_tensor_cores(offline.CARDS[card][0], dtype, sizes[3]):  # or torch's runs
            yield card, dtype, work.__name__, tuple(sizes)


@pytest.mark.parametrize(("card", "dtype", "work", "sizes"), sample(layer_cases(), 1))
def test_a_fused_operator_fits_the_card(card, dtype, work, sizes):
    with offline.compiling_for(card) as launches:
        globals()[work](dtype, *sizes)
    check_fit(card, launches)


@pytest.mark.parametrize(
    ("name", "instructions_per_weight", "loads_per_unit"),
    [("Q4_0", 4, 6), ("Q4_K", 4.6, 3), ("Q6_K", 8.5, 20), ("Q8_0", 5.7, 10), ("IQ4_XS", 5.4, 4)],
)
def test_gemv_instruction_budget(name, instructions_per_weight, loads_per_unit):
    """With a unit for each thread the kernel is straight code, so this counts all that a thread executes."""
    ((kernel, grid, *_),) = compile_matmul("sm_90", name, torch.bfloat16, "linear", 1, 4096)
    rows = ROWS // grid[0]
    opcodes = offline.instructions(kernel)
    loads = Counter(opcode for opcode in opcodes if opcode.startswith("LDG"))
    loads["LDG.E.128"] -= 4  # the token
    assert len(opcodes) <= instructions_per_weight * 32 * rows
    assert min(loads.values()) >= 0 and loads.total() <= loads_per_unit * rows
    assert loads["LDG.E.U16"] <= 2 * rows and not loads["LDG.E.U8"]  # Only scales are read in less than a word.
