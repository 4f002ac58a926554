"""The parts of gpu.py, which runs each in a process of its own. A part yields labels, and functions that measure."""

import os
import subprocess
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import experts_model
import gpu_models as models
import torch
import transformers
import triton
from gpu_timing import DEVICE, TINY, copy_bandwidth, random_blocks, rotation, seconds

from torch_gguf import ops
from torch_gguf.backends import reference
from torch_gguf.cli.bench import SAMPLED
from torch_gguf.cli.llama_bench import Peer, Test
from torch_gguf.formats import FORMATS

ROWS, COLUMNS = (32, 256) if TINY else (14336, 4096)
CONTEXTS = (5,) if TINY else (4096, 8192)
MAIN_FORMATS = ("Q4_0",) if TINY else ("Q4_0", "Q4_K", "Q6_K", "Q8_0")
OTHER_FORMATS = ("IQ4_NL",) if TINY else tuple(name for name in FORMATS if name not in MAIN_FORMATS)
BATCHES = (2,) if TINY else (4, 16, 64)
TOKENS = (2, 16) if TINY else (2, 4, 8, 16, 32, 64, 128, 512)
TESTS = ["backends/test_gpu_kernels.py", "backends/test_gpu_layers.py", "hf/test_on_gpu.py"]
TESTS += ["backends/test_gpu_proving.py", "backends/test_gpu_sampling.py", "hf/decoding/test_loop.py"]
TESTS += ["backends/test_sampling.py", "hf/decoding/test_cuda_graph.py", "hf/loading/test_gpu_placement.py"]
TESTS += ["backends/test_gpu_chains.py", "hf/decoding/test_prompts.py"]

Figures = tuple[str, str]  # ours, and what to set beside it
Rows = Iterator[tuple[str, Callable[[], Figures]]]


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def microseconds(time: float) -> str:
    return f"{time * 1e6:,.1f} µs"


def decoding(model: torch.nn.Module, context: int, options: dict = SAMPLED, batch: int = 1) -> Figures:
    rate, wait = models.decode_rate(model, context, batch, **options)
    return f"{rate:,.0f} tokens/s", f"{wait:.2f} s for the prompt and the first token"


def whole_model(name: str, model: torch.nn.Module, path: Path | None = None) -> Rows:
    """With the model's file, llama.cpp takes turns with it."""
    program = os.environ.get("LLAMA_BENCH")
    peer = Peer(Path(program), path, torch.get_num_threads(), uses_gpu=True) if program and path else None

    def measure(test: Test) -> Figures:
        found = models.bench_figures(model, test, peer)
        theirs = "{ratio:.2f} times llama.cpp's {llama_cpp:,.0f}".format(**found) if peer else ""
        return f"{found['rate']:,.0f} tokens/s", theirs

    yield f"{name}, decoding {models.NEW_TOKENS} tokens", partial(measure, Test(generate=models.NEW_TOKENS))
    yield f"{name}, a prompt of {models.PROMPT}", partial(measure, Test(prompt=models.PROMPT))


def headline() -> Rows:
    versions = f"torch {torch.__version__}, triton {triton.__version__}, transformers {transformers.__version__}"
    yield "Card", lambda: (torch.cuda.get_device_name(), versions)
    model, loading = models.load(path := models.llama_file(models.LLAMA_2_7B, models.q4_0))
    yield from whole_model("7B Q4_0", model, path)
    yield "7B Q4_0, greedy decoding", partial(decoding, model, 1, {})
    for context in CONTEXTS:
        yield f"7B Q4_0, decoding after {context:,} tokens", partial(decoding, model, context)
    yield "7B Q4_0, loading a file in the page cache", lambda: (f"{loading:.1f} s", "")
    for peer, make in (("dense bfloat16", models.dense_linear), ("torch's int4", models.Int4Linear)):
        models.replace_linears(model, make)
        yield from whole_model(f"The same model with matmuls in {peer}", model)


def k_quants() -> Rows:
    model, _ = models.load(path := models.llama_file(models.LLAMA_3_8B, models.q4_k_m))
    yield from whole_model("8B Q4_K_M", model, path)
    for batch in BATCHES:
        yield f"8B Q4_K_M, decoding a batch of {batch}", partial(decoding, model, 1, batch=batch)
    yield f"8B Q4_K_M, decoding after {CONTEXTS[-1]:,} tokens", partial(decoding, model, CONTEXTS[-1])


def small() -> Rows:
    path = models.llama_file(models.LLAMA_3_1B, models.q4_k_m)
    yield from whole_model("1B Q4_K_M", models.load(path)[0], path)


def experts() -> Rows:
    if not TINY:
        path = models.new_file(partial(experts_model.write, layers=12))
        yield from whole_model("A quarter of Qwen3-30B-A3B", models.load(path)[0], path)


def families() -> Rows:
    for name in () if TINY else models.FAMILIES:
        path = models.new_file(partial(models.write_family, name=name))
        yield from whole_model(f"{name} Q4_K_M", models.load(path)[0], path)


def lora() -> Rows:
    def step(is_dense: bool) -> Figures:
        model, _ = models.load(models.llama_file(models.LLAMA_2_7B, models.q4_0))
        if is_dense:
            models.replace_linears(model, models.dense_linear)
        time, peak = models.lora_step(model)
        return f"{time * 1e3:,.0f} ms", f"{peak / 1e9:.1f} GB at the peak"

    yield f"7B Q4_0, a LoRA step on {models.LORA_TOKENS:,} tokens", partial(step, False)
    yield "The same step over dense bfloat16", partial(step, True)


def soak() -> Rows:
    def measure() -> Figures:
        generations, growth = models.recapture_with_lora(
            models.load(models.llama_file(models.LLAMA_2_7B._replace(layers=1), models.q4_0))[0]
        )
        return (
            f"{generations} generations are right",
            f"reserved memory grew by {growth / 1e6:.0f} MB in the second half",
        )

    yield "New graphs over a LoRA, while the last ones are freed", measure


def product_seconds(name: str, tokens: int) -> float:
    """Only of a product that is right."""
    blocks, x = random_blocks(name, ROWS, COLUMNS), randn(tokens, COLUMNS)
    run = partial(ops.linear, x, bias=None, format=name, fast=True)
    expected = x.float() @ reference.dequantize(blocks, FORMATS[name], torch.float32).T
    if not (run(blocks) - expected).norm() < 2**-8 * expected.norm():
        raise ArithmeticError("the product is wrong")
    return seconds(run, rotation(blocks))


def peers(tokens: int) -> str:
    x, layers = randn(tokens, COLUMNS), [models.Int4Linear(ROWS, COLUMNS) for _ in range(12)]
    dense = seconds(lambda weight: x @ weight.T, rotation(randn(ROWS, COLUMNS) * 0.02))
    return f"dense bfloat16 {microseconds(dense)}, torch's int4 {microseconds(seconds(lambda f: f(x), layers))}"


def one_token(names: tuple[str, ...]) -> Rows:
    bandwidth = cache(copy_bandwidth)

    def measure(name: str) -> Figures:
        time = product_seconds(name, 1)
        rate = ROWS * FORMATS[name].row_bytes(COLUMNS) / time
        return microseconds(time), f"{rate / 1e9:,.0f} GB/s, {rate / bandwidth():.0%} of a copy's bandwidth"

    for name in names:
        yield f"{ROWS:,} x {COLUMNS:,} {name}, 1 token", partial(measure, name)


def gemv() -> Rows:
    yield from one_token(MAIN_FORMATS)
    yield "Other matmuls of that shape, 1 token", lambda: ("", peers(1))


def formats() -> Rows:
    return one_token(OTHER_FORMATS)


def gemm() -> Rows:
    def measure(tokens: int) -> Figures:
        return microseconds(product_seconds("Q4_K", tokens)), peers(tokens)

    for tokens in TOKENS:
        yield f"{ROWS:,} x {COLUMNS:,} Q4_K, {tokens} tokens", partial(measure, tokens)


def tests() -> Rows:
    def run(file: str) -> Figures:
        options = ["--collect-only"] if TINY else ["-n", "auto"]  # CI runs them in the interpreter already
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *options, folder / file]
        result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        *details, summary = result.stdout.splitlines()
        if result.returncode:
            print(*details, sep="\n", file=sys.stderr)
            raise AssertionError(summary)
        return summary, ""

    folder = Path(__file__).parents[1] / "tests"
    for file in TESTS[:1] if TINY else TESTS:
        yield f"`{file}`", partial(run, file)


def report(label: str, error: Exception) -> None:
    traceback.print_exception(error)
    print(f"| {label} | failed | {type(error).__name__}: {' '.join(str(error).split())[:200]} |", flush=True)


def print_rows(name: str, rows: Rows) -> bool:
    """Whether every row has its figures."""
    is_whole = True
    try:
        for label, measure in rows:
            try:
                print("|", " | ".join((label, *measure())), "|", flush=True)
            except Exception as error:
                is_whole = False
                report(label, error)
    except Exception as error:
        report(f"The rest of `{name}`", error)
        return False
    return is_whole


if __name__ == "__main__":
    warnings.filterwarnings("error", "this generation is not compiled|torch_gguf is using its much slower")
    transformers.logging.disable_progress_bar()
    if TINY:
        from gpu_rehearsal import stand_in_for_cuda

        stand_in_for_cuda()
    sys.exit(not print_rows(sys.argv[1], globals()[sys.argv[1]]()))
