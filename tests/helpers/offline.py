"""Compiles the Triton kernels for a GPU that is not there, and reads the machine code."""

import contextlib
import re
import subprocess
import tempfile
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from torch_gguf.backends import proving
from torch_gguf.backends.triton import card, launch
from torch_gguf.backends.triton.card import Card
from torch_gguf.backends.triton.layers import softmax_attention

# Each card, and the shared memory that one program may have.
CARDS = {
    "sm_75": (Card(75, 40), 64 << 10),  # T4
    "sm_80": (Card(80, 108), 163 << 10),  # A100
    "sm_89": (Card(89, 128), 99 << 10),  # RTX 4090
    "sm_90": (Card(90, 132), 227 << 10),  # H100
    "sm_120": (Card(120, 170), 99 << 10),  # RTX 5090
    "gfx1100": (Card("gfx1100", 48), 64 << 10),  # RX 7900 XTX
    "gfx942": (Card("gfx942", 304, lanes=64), 64 << 10),  # MI300X
}


@contextlib.contextmanager
def standing_in_for(stand_in):
    """Meanwhile CPU tensors are taken to lie on this card."""
    try:
        with mock.patch.object(card, "STAND_IN", stand_in):
            launch.plans.clear()
            yield
    finally:
        launch.plans.clear()


class Launched(NamedTuple):
    kernel: Any
    grid: tuple
    arguments: tuple
    stream: int
    handles: tuple  # the function and the packed metadata that the driver is given


_listeners = []


def _load(kernel):
    """Gives a kernel a launcher that tells the innermost listener, if there is one."""

    def launcher(x, y, z, stream, function, metadata, details, before, after, *arguments):
        if (launches := _listeners[-1]) is not None:
            launches.append(Launched(kernel, (x, y, z), arguments, stream, (function, metadata)))
        for hook in (before, after):
            if hook is not None:
                hook(details)

    kernel._run, kernel.function = launcher, id(kernel)


@contextlib.contextmanager
def listening(launches):
    _listeners.append(launches)
    try:
        yield launches
    finally:
        _listeners.pop()


@contextlib.contextmanager
def compiling_for(name, current_stream=lambda device: 0):
    """Yields a list that collects each launch. Kernels are compiled as usual, and stop short of the driver."""
    nothing_to_prove = mock.patch.object(proving, "passes", lambda *arguments: True)
    with driving(name, CARDS[name][0], current_stream), nothing_to_prove, listening([]) as launches:
        yield launches


def with_flash_attention():
    """Meanwhile torch is taken to have it for CPU tensors, as it does for 16-bit ones on a card from sm_80 on."""
    return mock.patch.object(softmax_attention, "has_flash_attention", lambda *arguments: True)


@contextlib.contextmanager
def driving(name, stand_in, current_stream=lambda device: 0):
    """Stands in for a card's driver, which hands each launch to the `append` of the innermost listener."""
    target = GPUTarget("hip" if stand_in.is_amd else "cuda", stand_in.architecture, stand_in.lanes)
    driver = SimpleNamespace(
        get_current_device=lambda: name,  # Triton keeps a cache, and a target, per device.
        get_current_stream=current_stream,
        get_current_target=lambda: target,
    )
    with (
        standing_in_for(stand_in),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.compiler.CompiledKernel, "_init_handles", lambda self: self._run or _load(self)),
    ):
        yield


def _dump(kernel, what):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, what, file.name], text=True)


def instructions(kernel):
    """The opcodes of NVIDIA's machine code, with their modifiers, in program order."""
    return re.findall(r"^\s+/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+ )?(?!NOP)([A-Z][\w.]*)", _dump(kernel, "-sass"), re.M)


def registers_and_spills(kernel):
    """A thread's registers, and the bytes of memory that it needs for want of more."""
    if code := kernel.asm.get("amdgcn"):
        return [int(re.search(rf"\.{name}:\s+(\d+)", code)[1]) for name in ("vgpr_count", "private_segment_fixed_size")]
    return [int(count) for count in re.search(r"REG:(\d+) STACK:(\d+)", _dump(kernel, "-res-usage")).groups()]


def spilled_bytes(kernel):
    return registers_and_spills(kernel)[1]


def uses_tensor_cores(kernel):
    return bool(re.search(r"\b(wgmma|mma)\.|\bv_(mfma|wmma)_", kernel.asm.get("amdgcn") or kernel.asm["ptx"]))
