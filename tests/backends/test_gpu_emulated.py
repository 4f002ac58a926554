"""Runs the tests of the GPU kernels under emulators, where there is no GPU. `helpers.gpu` describes them."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import metal

pytestmark = pytest.mark.slow

TESTS = Path(__file__).parents[1]
KERNELS, LAYERS, PROVING, SAMPLING, CHAINS = (
    f"backends/test_gpu_{name}.py" for name in ("kernels", "layers", "proving", "sampling", "chains")
)
MODELS = "hf/test_on_gpu.py"

# An emulator, files, an expression for -k, and one in how many cases of each function it runs.
SAMPLES = {
    "metal, every format": ("metal", [KERNELS], "decode_bit or test_gemv", 1),
    "metal, the rest": ("metal", [KERNELS, LAYERS, PROVING, MODELS], "not (decode_bit or test_gemv)", 7),
    "interpreter, every format": ("interpreter", [KERNELS], "decode_bit", 1),
    "interpreter, kernels": ("interpreter", [KERNELS, LAYERS], "not (decode_bit or one_launch or chunks_of)", 11),
    "sm_89, sampling and small batches": ("sm_89", [KERNELS, SAMPLING], "small_batch or same_draws and not equal", 7),
    "sm_90, chains": ("sm_90", [CHAINS], "not float32", 1),
    "interpreter, models": ("interpreter", [PROVING, MODELS], "not (goes_on or a_prompt or adapter or qwen3_5)", 7),
}


def run(emulator, files, *options):
    """In another process, since Triton chooses between interpreter and compiler when a kernel is defined."""
    if not (metal.IS_AVAILABLE if emulator == "metal" else importlib.util.find_spec("triton")):
        pytest.skip("needs Clang on Linux" if emulator == "metal" else "needs Triton")
    chosen = {"TRITON_INTERPRET": "1"} if emulator == "interpreter" else {"TORCH_GGUF_EMULATE": emulator}
    command = [sys.executable, "-m", "pytest", "-q", *options, *(TESTS / file for file in files)]
    result = subprocess.run(command, env=os.environ | chosen, capture_output=True, text=True)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize(("emulator", "files", "names", "one_in"), SAMPLES.values(), ids=SAMPLES)
def test_a_sample(emulator, files, names, one_in):
    run(emulator, files, "-m", "not exhaustive", "-k", names, "-p", "helpers.thinning", f"--one-in={one_in}")


@pytest.mark.exhaustive
@pytest.mark.parametrize("file", [KERNELS, LAYERS, PROVING, MODELS])
@pytest.mark.parametrize("emulator", ["metal", "interpreter"])
def test_every_case(emulator, file):
    run(emulator, [file], "-m", "")


@pytest.mark.exhaustive
@pytest.mark.parametrize("file", [KERNELS, LAYERS, SAMPLING, CHAINS])
@pytest.mark.parametrize("card", ["sm_75", "sm_89", "sm_90"])
def test_every_format_and_operator_as_ptx(card, file):
    """`test_ptx.py` has the sample."""
    run(card, [file], "-m", "not exhaustive")
