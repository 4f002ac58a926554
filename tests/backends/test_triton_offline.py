"""The Triton kernels without a GPU: run in the interpreter, and compiled for cards that are not here."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from torch_gguf.formats import FORMATS

pytest.importorskip("triton")

from helpers import offline

from torch_gguf.backends import triton as backend

if backend.INTERPRETED:
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)

pytestmark = pytest.mark.slow

ROWS, COLUMNS = 1024, 4096
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
CAPABILITIES = (80, 90)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the same tests run on the GPU")
@pytest.mark.parametrize("part", ["gemv and not experts", "experts", "not gemv and not experts"])
@pytest.mark.parametrize("cases", ["not exhaustive", pytest.param("exhaustive", marks=pytest.mark.exhaustive)])
def test_kernels_in_the_interpreter(part, cases):
    """In another process, since Triton chooses between interpreter and compiler when a kernel is defined."""
    tests = Path(__file__).with_name("test_triton_kernels.py")
    command = [sys.executable, "-m", "pytest", "-q", "-m", cases, "-k", part, tests]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def compile_work(work, tokens, name, dtype, capability, columns=COLUMNS):
    """The kernels that the back end launches for one of its operations."""
    format = FORMATS[name]
    stack = torch.empty(2, ROWS, format.row_bytes(columns), dtype=torch.uint8)
    x, grad = torch.empty(tokens, 1, columns, dtype=dtype), torch.empty(tokens, 1, ROWS, dtype=dtype)
    ids = torch.zeros(tokens, 1, dtype=torch.int64)
    arguments = {
        "dequantize": (stack[0], format, dtype),
        "gather": (stack[0], ids[:, 0], format, dtype),
        "linear": (x, stack[0], None, format, True),
        "linear_backward": (grad[:, 0], stack[0], format),
        "experts": (x, stack, ids, format, True),
        "experts_backward": (grad, stack, ids, format),
    }
    with offline.compiling_for(capability) as kernels:
        getattr(backend, work)(*arguments[work])
    return kernels


# Each count of tokens has a tile of its own. The stack has two experts.
WORK = [
    ("dequantize", 1),
    ("gather", 8),
    *[("linear", tokens) for tokens in (1, 2, 3, 4, 16, 32, 64, 128)],
    *[("linear_backward", tokens) for tokens in (16, 32, 64, 128)],
    ("experts", 1),
    *[(work, tokens) for work in ("experts", "experts_backward") for tokens in (32, 64, 128)],
]


def configurations():
    """In CI each format meets one kind of work, one dtype and one card, in turn."""
    for i, name in enumerate(FORMATS):
        sampled = WORK[i % len(WORK)], DTYPES[i % 3], CAPABILITIES[i % 2]
        for case in ((work, dtype, card) for work in WORK for dtype in DTYPES for card in CAPABILITIES):
            (work, tokens), dtype, card = case
            marks = () if case == sampled else pytest.mark.exhaustive
            yield pytest.param(
                work, tokens, name, dtype, card, marks=marks, id=f"{name}-{work}-{tokens}-{dtype}-{card}"
            )


@pytest.mark.parametrize(("work", "tokens", "name", "dtype", "capability"), list(configurations()))
def test_compiles_without_spills(work, tokens, name, dtype, capability):
    kernels = compile_work(work, tokens, name, dtype, capability)
    assert kernels
    for kernel in kernels:
        opcodes = {opcode.split(".")[0] for opcode in offline.instructions(kernel)}
        assert not opcodes & {"STL", "LDL"}
        assert kernel.metadata.shared <= 99 << 10  # the least that a card since Ampere offers
        if kernel.name == "gemm_kernel":
            assert opcodes & {"HMMA", "HGMMA"}


@pytest.mark.parametrize(
    ("name", "instructions_per_weight", "loads_per_unit"),
    [("Q4_0", 5.25, 6), ("Q4_K", 5.6, 3), ("Q6_K", 7, 20), ("Q8_0", 5, 10)],
)
def test_gemv_instruction_budget(name, instructions_per_weight, loads_per_unit):
    """With a unit for each thread the kernel is straight code, so this counts all that a thread executes."""
    (kernel,) = compile_work("linear", 1, name, torch.bfloat16, 90)
    rows = backend.gemv.choose_tile(1, ROWS, COLUMNS).rows
    opcodes = offline.instructions(kernel)
    loads = Counter(opcode for opcode in opcodes if opcode.startswith("LDG"))
    loads["LDG.E.128"] -= 4  # the token
    assert len(opcodes) <= instructions_per_weight * 32 * rows
    assert min(loads.values()) >= 0 and loads.total() <= loads_per_unit * rows
    assert loads["LDG.E.U16"] <= 2 * rows and not loads["LDG.E.U8"]  # Only scales are read in less than a word.
