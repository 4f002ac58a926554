"""What llama.cpp computes from a file, through a small program of ours over its library."""

import functools
import os
import re
import subprocess
import tempfile
from pathlib import Path

import torch

from helpers.models import peer

_BUILT = tempfile.TemporaryDirectory()


class RefusedError(Exception):
    """llama.cpp did not load the file, or aborted on it."""


@functools.cache
def _program():
    source, libraries = peer("llama_cpp_python-*/vendor/llama.cpp"), peer("build/bin")
    program = Path(_BUILT.name, "llama_outputs")
    headers = [f"-I{source / folder}" for folder in ("include", "ggml/include")]
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama", "-o", program]
    ours = Path(__file__).with_name("llama_outputs.cpp")
    subprocess.run([os.environ.get("CXX", "c++"), "-std=c++17", ours, *headers, *linking], check=True)
    return program


def llama_output(path, ids, kind="logits", adapter=None):
    """For one row of `ids`: each token's "logits" or "states", or the "pooled" embedding or scores."""
    command = [_program(), path, kind, " ".join(map(str, ids.flatten().tolist())), *([adapter] if adapter else [])]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"GGML_NO_BACKTRACE": "1"})
    if done.returncode:
        log = done.stderr.decode(errors="replace")
        raise RefusedError("\n".join(re.findall(r".*(?:error|ASSERT|failed).*", log)) or log[-400:])
    values = torch.frombuffer(bytearray(done.stdout), dtype=torch.float32)
    return values[None] if kind == "pooled" else values.view(1, ids.numel(), -1)
