"""Runs every format and fused operator on a device, against the reference in float64 on the CPU."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_gguf.backends import extension, low_rank, reference, sampling, selection
from torch_gguf.formats import FORMATS, Format
from torch_gguf.internals.of_torch import tree_leaves, tree_map_only
from torch_gguf.ops import expert_sums, layers, matmul

TOLERANCE = 0.025  # of the result's norm. `fast` may round a gradient by 2%.

Case = tuple[Callable[..., Any], tuple[Any, ...]]  # an operator and its arguments
Random = Callable[..., Tensor]

LAYERS: dict[str, Callable[[Random], list[Case]]] = {
    "RMS norm": lambda new: [(layers.rms_norm, (new(3, 200), new(200), 1e-6, 1.0))],
    "gated activation": lambda new: [
        (layers.gated, (new(3, 200), new(3, 200), name)) for name in ("silu", "gelu_tanh")
    ],
    "rotation": lambda new: [(layers.rotate, (new(1, 4, 3, 64), new(1, 1, 3, 32), new(1, 1, 3, 32), 16, False))],
    "Hadamard transform": lambda new: [(layers.hadamard, (new(3, 256), new(256).sign(), 128, False))],
    "attention": lambda new: [
        (layers.attention, (new(1, 4, 1, 64), *new(2, 1, 2, 300, 64), new(1, 1, 1, 300) > 0, new(4), 0.1, 30.0, False)),
        (layers.attention, (new(1, 4, 20, 64), *new(2, 1, 2, 20, 64), None, None, 0.1, 0.0, True)),
    ],
    "convolution": lambda new: [(layers.causal_conv, (new(2, 70, 9), new(70, 4), new(70), True))],
    "delta rule": lambda new: [
        (layers.delta_rule, (*new(3, 1, 5, 2, 32), -new(1, 5, 2).abs(), new(1, 5, 2) / 4, None))
    ],
    "selective scan": lambda new: [
        (layers.scan, (new(1, 5, 4, 8), new(1, 5, 4).abs(), -new(4, 1).abs(), *new(2, 1, 5, 2, 16), new(1, 4, 8, 16)))
    ],
    "cross-entropy": lambda new: [(layers.cross_entropy, (new(3, 500), torch.tensor([7, -100, 499]), -100))],
    "sum of experts": lambda new: [(expert_sums.mixed, (new(3, 4, 200), new(3, 4)))],
}


def names_for(device: torch.device) -> tuple[str, ...]:
    """What can be checked on a device. Only the CPU has kernels for LoRA."""
    return *FORMATS, *LAYERS, "sampling", *["LoRA"] * (device.type == "cpu")


def check(name: str, device: torch.device) -> str | None:
    """Checks one of `names_for` a device. Returns what is wrong, or None."""
    known, error = set(selection.faults), largest_error(name, device)
    if failed := selection.faults.keys() - known:
        return selection.faults[failed.pop()]
    return None if error < TOLERANCE else f"it differs from the reference by {error:.1%}"


def largest_error(name: str, device: torch.device) -> float:
    """Measures the largest error of the results and the gradients, in the device's default dtype."""
    generator = torch.Generator().manual_seed(0)
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = torch.bfloat16 if has_bfloat16 else torch.float16 if device.type == "cuda" else torch.float32

    def new(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype)

    errors = []
    operators = LAYERS | {"sampling": _samplings, "LoRA": _thin_matmuls}
    cases = _matmuls(FORMATS[name], new, generator) if name in FORMATS else operators[name](new)
    for operator, arguments in cases:
        found = _run(operator, tree_map_only(Tensor, lambda x: x.to(device), arguments))
        expected = _run(operator, tree_map_only(Tensor, _widened, arguments), on_reference=True)
        errors += [(ours.cpu() - theirs).norm() / theirs.norm() for ours, theirs in zip(found, expected, strict=True)]
    return float(torch.stack(errors).max())


@contextlib.contextmanager
def _unforced() -> Iterator[None]:
    """Lifts the choice of a back end for a while, so that float64 runs on the reference."""
    forced = os.environ.pop(selection.VARIABLE, None)
    try:
        yield
    finally:
        os.environ.update({} if forced is None else {selection.VARIABLE: forced})


def _widened(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x


def _run(operator: Callable[..., Any], arguments: tuple[Any, ...], on_reference: bool = False) -> list[Tensor]:
    first = arguments[0].detach().requires_grad_(arguments[0].is_floating_point())
    rest = [torch.float64 if on_reference and isinstance(each, torch.dtype) else each for each in arguments[1:]]
    with _unforced() if on_reference else contextlib.nullcontext():
        results = tree_leaves(operator(first, *rest))
        if results[0].requires_grad:
            grad = torch.arange(results[0].numel()).sin().view(results[0].shape).to(results[0])
            results += torch.autograd.grad(results[0], first, grad)
    return [result.detach() for result in results]


def _matmuls(format: Format, new: Random, generator: torch.Generator) -> Iterator[Case]:
    """Yields a format's cases: one token, a few, some dozens and a prompt, which each take another kernel."""
    drawn = torch.randint(256, (1 << 13, format.block_bytes), dtype=torch.uint8, generator=generator)
    largest = reference.dequantize(drawn, format, torch.float32).abs().amax(1)
    usable = drawn[(largest > 0.05) & (largest < 4)]
    stack = usable[torch.randint(len(usable), (2, 64, 512 // format.block_size), generator=generator)].flatten(2)
    yield matmul.embedding, (torch.tensor([63, 0, 5]), stack[0], format.name, new(1).dtype)
    for tokens in (1, 7, 40, 130):
        yield matmul.linear, (new(tokens, 512), stack[0], None, format.name, True)
    yield matmul.experts, (new(1, 2, 512), stack, torch.tensor([[1, 0]]), format.name, True)


def _thin_matmuls(new: Random) -> list[Case]:
    @torch.no_grad()
    def products(x: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
        inner, out = low_rank.shrink(x, a, 0.5), x.new_zeros(len(x), len(b))
        low_rank.expand(out, inner, b)
        return [inner, out, low_rank.outer(inner, x)]

    return [(products, (new(tokens, 208), new(8, 208), new(48, 8))) for tokens in (1, 70)]


def _samplings(new: Random) -> list[Case]:
    draws = torch.arange(1, 16, 2)[None] << (sampling.DRAW_BITS - 4)
    all_rules = sampling.Rules(), sampling.Rules(penalty=1.5, temperature=0.7, top_k=20, top_p=0.8, min_p=0.05)
    return [(functools.partial(_sampled, rules), (draws, new(8, 5000))) for rules in all_rules]


def _sampled(rules: sampling.Rules, draws: Tensor, logits: Tensor) -> Tensor:
    """Each row's token, one-hot, after a text of the likeliest one."""
    zeros, text = draws.new_zeros(len(logits)), logits.argmax(1, keepdim=True).repeat(1, 2)
    state = sampling.State(zeros[:, None].clone(), text, draws.new_ones(1), zeros, draws)
    call = sampling.sampling_call(state, rules, logits)
    extension.run(*call) if isinstance(call, tuple) else call()
    return torch.zeros_like(logits).scatter_(1, state.next_ids, 1)
