"""Compiles the Triton kernels for a GPU that is not there, and reads the machine code."""

import contextlib
import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from torch_gguf.backends.triton import gemm


@contextlib.contextmanager
def compiling_for(capability):
    """Yields a list that collects the kernel of each launch, compiled but not run."""
    kernels, run = [], JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps a cache, and a target, per device.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def compile_only(self, *args, warmup, **kwargs):
        kernels.append(run(self, *args, warmup=True, **kwargs))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(gemm, "multiprocessors", lambda device: 132),
    ):
        yield kernels


def _dump(kernel, what):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, what, file.name], text=True)


def instructions(kernel):
    """The opcodes, with their modifiers, in program order."""
    return re.findall(r"^\s+/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+ )?(?!NOP)([A-Z][\w.]*)", _dump(kernel, "-sass"), re.M)


def resources(kernel):
    """Such as REG, and STACK, where spilled registers go."""
    return {name: int(count) for name, count in re.findall(r"([A-Z]+):(\d+)", _dump(kernel, "-res-usage"))}
