"""The emulators catch planted faults, of the kinds that right results would not show."""

import re
from types import SimpleNamespace

import pytest
import torch
from helpers import metal
from helpers.support import random_blocks, relative_error

from torch_gguf.backends import reference
from torch_gguf.backends.metal import launch as metal_launch
from torch_gguf.backends.metal import layers as metal_layers
from torch_gguf.backends.metal import matmul as metal_matmul
from torch_gguf.formats import FORMATS

pytestmark = pytest.mark.slow
needs_clang = pytest.mark.skipif(not metal.IS_AVAILABLE, reason="needs Clang on Linux")

Q4_K = FORMATS["Q4_K"]


def product_error(multiply, tokens, rows=6, columns=4096):
    blocks, x = random_blocks("Q4_K", rows, columns), torch.randn(tokens, columns).bfloat16()
    return relative_error(multiply(x, blocks), x.double() @ reference.dequantize(blocks, Q4_K, torch.float64).T)


@pytest.fixture
def edit_shaders(monkeypatch):
    def edit(old, new):
        def compile_edited(source):
            assert old in source
            return metal.compile_shader(source.replace(old, new))

        monkeypatch.setattr(torch.mps, "compile_shader", compile_edited)

    metal_launch.kernel.cache_clear()
    yield edit
    metal_launch.kernel.cache_clear()


@needs_clang
@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("metal::min(row, last)", "row", "outside every buffer"),
        ("work.lane < ROWS && row", "row", "race"),
        ("b + f.qs + 32 * (u / 2), 4 * (u % 2), 4));", "b + 4, 4 * (u % 2), 4));", "misaligned"),
        ("float total = metal::simd_sum", "if (work.lane > 3) break; float total = metal::simd_sum", "diverges"),
        ("i < 8; i++) x[i]", "i < 9; i++) x[i]", "past the end of an array"),
    ],
)
def test_a_faulty_shader_is_stopped(edit_shaders, old, new, fault):
    edit_shaders(old, new)
    with pytest.raises(metal.Fault, match=fault):
        product_error(lambda x, blocks: metal_matmul.gemv(x, [(blocks, None, Q4_K)])[0], tokens=1)


@needs_clang
def test_a_shader_without_its_barrier_is_stopped(edit_shaders):
    edit_shaders("metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);", "")
    with pytest.raises(metal.Fault, match="race"):
        metal_layers.rms_norm.__wrapped__(torch.randn(1, 512), None, 0.1, 0.0)


@needs_clang
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("device const uchar* block =", "const uchar* block =", "needs an address space"),
        ("device const uchar* block =", "thread const uchar* block =", "cannot initialize"),
        ("reinterpret_cast<device const ushort*>", "reinterpret_cast<constant ushort*>", "not allowed"),
        ("reinterpret_cast<device const ushort*>", "(constant ushort*)", "old-style cast"),
        ("constant uint POWERS", "const uint POWERS", "must be `constant`"),
        ("float mine = 0.0f", "double mine = 0.0f", "poisoned"),
        ("metal::min(row, last)", "metal::min(row, 3)", "ambiguous"),
        ("float2(pair_of(both, 8, 4))", "pair_of(both, 8, 4)", "cannot initialize"),
    ],
)
def test_what_apples_compiler_refuses_is_refused(old, new, cause):
    macros = {"DTYPE": torch.float32, "HAS_IDS": False, "SIMD_GROUPS": 2, "FORMAT0": Q4_K, "HAS_BIAS0": False}
    source = metal_launch.source_of("gemv", **macros)
    with pytest.raises(SyntaxError, match=cause):
        metal.compile_shader(source.replace(old, new))


@pytest.fixture
def edited_ptx():
    """Gives the error of a matmul on sm_89, whose PTX has a pattern replaced."""
    pytest.importorskip("triton")
    from helpers import offline, ptx

    from torch_gguf.backends import triton as backend

    if backend.INTERPRETED or torch.cuda.is_available():
        pytest.skip("CPU tensors stand in for a GPU's")

    def error(pattern, replacement, tokens, **shape):
        def launch(launched):
            ptx.run(launched, re.sub(pattern, replacement, launched.kernel.asm["ptx"]))

        with offline.compiling_for("sm_89"), offline.listening(SimpleNamespace(append=launch)):
            return product_error(lambda x, blocks: backend.linear(x, blocks, None, Q4_K, True), tokens, **shape)

    return error


@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [
        (r"bar.sync\s+0;", "", "race between warps in shared memory"),
        (r"(ld.global.v4.b32 .*)\+ 0 \]", r"\1+ 4 ]", "misaligned"),
        (r"(ld.global.v4.b32 .*)\+ 0 \]", r"\1+ 4096 ]", "out of bounds"),
        (r"(st.global.*\[ (%rd\d+))", r"and.b64 \2, \2, -8; \1", "race between .* in global memory"),
    ],
)
def test_faulty_ptx_is_stopped(edited_ptx, pattern, replacement, fault):
    assert edited_ptx("$^", "", tokens=1) < 2**-8
    with pytest.raises(Exception, match=fault):
        edited_ptx(pattern, replacement, tokens=1)


def test_ptx_that_does_not_wait_for_its_copies_is_wrong(edited_ptx):
    assert edited_ptx("$^", "", tokens=9, columns=256) < 2**-8
    assert not edited_ptx(r"cp.async.wait_group\s+\d+;", "", tokens=9, columns=256) < 0.5
