"""Which back end serves a device, and what a user is told when it is a slow one."""

import importlib.util
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from torch_gguf import ops
from torch_gguf.backends import native, selection


@pytest.fixture(autouse=True)
def nothing_forced(monkeypatch):
    monkeypatch.delenv("TORCH_GGUF_BACKEND", raising=False)
    monkeypatch.delenv("TORCH_GGUF_ISA", raising=False)
    selection._warn_once.cache_clear()


@pytest.mark.parametrize(
    ("forced", "device", "message"),
    [
        ("fast", "cpu", "must be one of"),
        ("native", "cuda", "takes CPU tensors"),
        ("triton", "mps", "cannot run"),
        ("metal", "cpu", "takes MPS tensors"),
    ],
)
def test_a_forced_back_end_never_falls_back(forced, device, message, monkeypatch):
    monkeypatch.setenv("TORCH_GGUF_BACKEND", forced)
    with pytest.raises((ValueError, RuntimeError), match=message):
        ops.describe_backend(device)


def test_mps_has_metal_until_a_kernel_fails(monkeypatch):
    monkeypatch.setattr(selection, "faults", {})
    x = SimpleNamespace(dtype=torch.float16, device=torch.device("mps"), is_cpu=False)
    assert selection.describe_backend("mps") == selection.kernels_for(x) == "metal"
    with pytest.warns(match="slower compiled back end, since Metal's failed: its linear is wrong"):
        selection.give_up("metal", "its linear is wrong")
    assert (selection.describe_backend("mps"), selection.kernels_for(x)) == ("compiled", None)
    assert selection.describe_backend("cpu").startswith("native")
    selection._runs.cache_clear()


def test_a_missing_extension_is_announced(monkeypatch):
    monkeypatch.setattr(native, "unavailable_reason", lambda: "it was not built")
    with pytest.warns(UserWarning, match="slower compiled back end: it was not built"):
        assert selection.describe_backend("cpu") == "compiled"
    monkeypatch.setenv("TORCH_GGUF_ISA", "avx2")
    with pytest.raises(RuntimeError, match="TORCH_GGUF_ISA=avx2 cannot run"):
        selection.describe_backend("cpu")


def test_with_no_compiler_either_the_eager_decoders_serve(monkeypatch):
    monkeypatch.setattr(native, "unavailable_reason", lambda: "it was not built")
    no_compiler = torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)})
    with no_compiler, pytest.warns(UserWarning, match="slower reference back end: it was not built"):
        assert selection.describe_backend("cpu") == "reference"


@pytest.mark.parametrize(
    ("platform", "hip", "advice"),
    [("win32", None, "triton-windows"), ("linux", "7.0", "ROCm index"), ("linux", None, "install --upgrade triton`")],
)
def test_without_triton_the_warning_names_the_right_package(monkeypatch, platform, hip, advice):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(torch.version, "hip", hip)
    with mock.patch.object(sys, "platform", platform), pytest.warns(match=f"Triton is not installed.*{advice}"):
        assert selection.describe_backend("cuda") == "reference"


def test_triton_without_a_c_compiler_is_announced_and_not_used(monkeypatch):
    triton = pytest.importorskip("triton")
    driver = mock.Mock(**{"get_current_target.side_effect": RuntimeError("Failed to find C compiler")})
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    with pytest.warns(match="slower reference back end: .*needs a C compiler.*Failed to find C compiler"):
        assert selection.describe_backend("cuda") == "reference"
