"""Runs the tests of the Triton kernels in Triton's interpreter, where there is no GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="the same tests run on the GPU")]

TESTS = Path(__file__).parents[1]
PARTS = [
    ("backends/test_triton_kernels.py", "gemv and not experts"),
    ("backends/test_triton_kernels.py", "experts"),
    ("backends/test_triton_kernels.py", "not gemv and not experts"),
    ("backends/test_triton_layers.py", ""),
    ("backends/test_triton_proving.py", ""),
    ("hf/test_on_triton.py", ""),
]


@pytest.mark.parametrize(("file", "names"), PARTS)
@pytest.mark.parametrize("cases", ["not exhaustive", pytest.param("exhaustive", marks=pytest.mark.exhaustive)])
def test_in_the_interpreter(file, names, cases):
    """In another process, since Triton chooses between interpreter and compiler when a kernel is defined."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", cases, "-k", names, TESTS / file]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
