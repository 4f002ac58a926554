"""What importing the package costs, and how it runs without its extension. `.ci/install` tests real installs."""

import importlib.resources
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers.models import tiny_file


def python(script, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TORCH_GGUF_")}
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_importing_adds_no_package_and_no_compiler_to_torch():
    script = "import sys, torch; before = set(sys.modules); import torch_gguf; print(*set(sys.modules) - before)"
    added = set(python(script).stdout.split())
    assert "torch_gguf.ops" in added
    assert {name.partition(".")[0] for name in added} <= {
        "torch_gguf",
        "_torch_gguf_kernels",
        "torch",
        *sys.stdlib_module_names,
    }
    assert not added & {"torch._dynamo", "torch._inductor", "torch.distributed.tensor", "torch_gguf.hf"}


def test_the_package_is_marked_as_typed():
    assert (importlib.resources.files("torch_gguf") / "py.typed").is_file()


WITHOUT_THE_EXTENSION = """
import sys, warnings
sys.modules["_torch_gguf_kernels"] = None  # importing it now fails
import torch
with warnings.catch_warnings(action="error"):
    import torch_gguf as tg
warnings.simplefilter("always")
for dtype in (torch.float32, torch.bfloat16, torch.float16):
    dense = torch.randn(8, 64, dtype=dtype)
    product = torch.eye(64, dtype=dtype) @ tg.quantize(dense, "Q8_0").T
    torch.testing.assert_close(product, dense.T, atol=0.1, rtol=0)
"""


@pytest.mark.parametrize(
    "compiler",
    ["missing", pytest.param("failing", marks=pytest.mark.skipif(sys.platform == "win32", reason="needs a shell"))],
)
@pytest.mark.slow
def test_without_a_working_compiler_the_first_use_warns_once(compiler, tmp_path):
    path = tmp_path / "g++"
    if compiler == "failing":
        path.write_text('#!/bin/sh\necho "g++ (GCC) 8.5.0"\ncase $1 in --version | -v) ;; *) exit 1 ;; esac\n')
        path.chmod(0o755)
    errors = python(WITHOUT_THE_EXTENSION, CXX=str(path), TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache")).stderr
    [warning] = [line for line in errors.splitlines() if "torch_gguf is using" in line]
    assert "slower reference back end: the native CPU kernels were not built. Install a C++20 compiler" in warning


@pytest.mark.slow
def test_compiled_generation_needs_no_compiler(tmp_path):
    script = f"""
import sys, torch, warnings, torch_gguf as tg
model, ids = tg.from_pretrained({str(tiny_file(tmp_path))!r}), torch.tensor([[5, 6, 7]])
expected = model.generate(ids, max_new_tokens=6)
warnings.filterwarnings("error", "this generation is not compiled")
assert torch.equal(tg.compile(model).generate(ids, max_new_tokens=6), expected)
"""
    python(script, CXX="no-such-compiler", PATH="")


def test_the_kernels_serve_in_the_root_of_a_clone(monkeypatch):
    """There the source folder hides the installed package."""
    monkeypatch.chdir(root := Path(__file__).parents[2])
    if not (root / "torch_gguf").is_dir():
        pytest.skip("these tests were copied out of the clone")
    script = "import torch_gguf as tg; print(tg.ops.describe_backend('cpu'), tg.__file__)"
    backend, path = python(script).stdout.strip().split(") ", 1)
    assert backend.startswith("native") and Path(path).parent == root / "torch_gguf"
