"""benchmarks/gpu.py must work the first time that it meets a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.slow


def check(*options):
    """The exit status, and the cells of the table's rows."""
    command = [sys.executable, Path(__file__).parents[2] / "benchmarks/gpu.py", *options]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    rows = [line.split("|")[1:-1] for line in result.stdout.splitlines() if line.startswith("|")]
    return result.returncode, [[cell.strip() for cell in row] for row in rows[2:]]


def test_some_parts_run_in_the_interpreter():
    status, rows = check("--tiny", "--only", "gemv", "tests", "--seconds", "1500")
    assert status == 0 and len(rows) == 3, rows
    assert rows[0][1].endswith("µs") and "tests collected" in rows[2][1]


@pytest.mark.exhaustive
def test_every_part_runs_in_the_interpreter():
    status, rows = check("--tiny", "--seconds", "1500")
    assert status == 0 and len(rows) == 25, rows
    assert rows[1][0].startswith("7B Q4_0, decoding") and rows[1][1].endswith("tokens/s")


def test_it_goes_on_after_a_failure():
    status, rows = check("--only", "gemv")  # without a GPU
    assert status == 1 and [row[1] for row in rows] == ["failed"] * 5


def test_it_goes_on_after_a_part_that_takes_too_long():
    status, rows = check("--tiny", "--only", "headline", "lora", "--seconds", "0.5")
    assert status == 1 and [row[1][:7] for row in rows] == ["cut off"] * 2
