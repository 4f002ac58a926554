"""Counts and times the Triton kernels that a Llama 3 8B in Q4_K_M compiles on an RTX 4090. It needs no GPU.

    python benchmarks/gpu_compiling.py

The kernels are compiled from a cold cache and never run. Two layers, one of each kind, take all that 32 would.
"""

import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import gpu_models as models
import pytest
import torch
import triton

import torch_gguf as tg
from torch_gguf.backends import selection
from torch_gguf.formats import FORMATS
from torch_gguf.hf.decoding import sampler
from torch_gguf.hf.loading import precompiling

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers import offline, simulated_cuda

SHAPE = models.LLAMA_3_8B._replace(vocabulary=16384, layers=2)
OTHER_CALLS = [*((1, tokens) for tokens in (1, 3, 6, 16, 40, 128, 300)), (2, 21), (3, 1), (8, 21)]  # batch and length

seconds: list[float] = []  # of each kernel, without its assembler


def timed_compile(*arguments: object, compile=triton.compiler.compile, **options: object) -> object:
    start, kernel = time.thread_time(), compile(*arguments, **options)
    seconds.append(time.thread_time() - start)
    return kernel


def zero_blocks(format: str, rows: int, columns: int) -> torch.Tensor:
    return torch.zeros(rows, FORMATS[format].row_bytes(columns), dtype=torch.uint8)


def stand_in_for_a_card(patch: pytest.MonkeyPatch) -> None:
    simulated_cuda.install(patch)
    patch.setattr(selection, "_why_triton_unsupported", lambda device: None)
    patch.setattr(precompiling, "gpus_in", lambda device_map: ["cuda:0"])
    patch.setattr(sampler, "FAILED", None)  # Nothing runs, so the logits are whatever memory held.
    patch.setattr(torch, "mm", lambda *arguments, **options: None)
    patch.setattr(triton.compiler, "compile", timed_compile)


def main(folder: Path) -> None:
    def report(moment: str) -> None:
        assembling = sum(os.times()[2:4]) - children
        print(f"| {moment} | {len(seconds)} | {sum(seconds) + assembling:.1f} |", flush=True)

    def generate(*shape: int) -> None:
        ids = torch.ones(shape, dtype=torch.int64)
        model.generate(ids, attention_mask=ids, max_new_tokens=2, eos_token_id=None, pad_token_id=0)

    with mock.patch.object(models, "random_blocks", zero_blocks):
        models.write(folder / "model.gguf", SHAPE, lambda stem, layer: models.q4_k_m(stem, 4 * layer))
    children = sum(os.times()[2:4])
    print("| Up to | Kernels | CPU seconds of compiling |\n|---|--:|--:|")
    model = tg.from_pretrained(folder / "model.gguf", dtype=torch.bfloat16)
    report("The end of the load")
    os.environ["TORCH_GGUF_BACKEND"] = "triton"
    generate(1, 21)
    report("The second token")
    for shape in OTHER_CALLS:
        generate(*shape)
    report("Any prompt and batch")


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        os.environ["TRITON_CACHE_DIR"] = folder = stack.enter_context(tempfile.TemporaryDirectory())
        for context in (offline.compiling_for("sm_89"), offline.listening(None), offline.with_flash_attention()):
            stack.enter_context(context)
        stand_in_for_a_card(stack.enter_context(pytest.MonkeyPatch.context()))
        main(Path(folder))
