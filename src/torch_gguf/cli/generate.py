"""Stream a model's answer to a prompt."""

import argparse
import functools
import math
import sys
from collections.abc import Callable

import torch

import torch_gguf
from torch_gguf.cli.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a file, a folder or a Hub repository, as in org/repo:Q4_K_M")
    add("prompt", metavar="PROMPT", help="a message for the model, or - to read it from standard input")
    add("-n", "--max-new-tokens", type=_number(int, 1), default=256, metavar="N", help="default: %(default)s")
    add("--system", metavar="TEXT", help="a system message")
    add("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    add("--temperature", type=_number(float, 0), default=0.0, metavar="T", help="default: 0, the likeliest token")
    add("--top-p", type=_number(float, 0, 1), default=0.95, metavar="P", help="when sampling; default: %(default)s")
    add("--seed", type=int, help="makes sampling repeatable")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="default: %(default)s")
    add("--dtype", choices=("auto", "float32", "bfloat16", "float16"), default="auto", help="of the activations")
    add("--precision", choices=("fast", "exact"), default="fast", help="default: %(default)s")
    add("--compile", action="store_true", help="decode faster, after a wait for the compiler")


def run(options: argparse.Namespace) -> None:
    # Importing transformers would slow every other command by seconds.
    from torch_gguf.hf.streaming import encode_prompt, stream

    tokenizer = torch_gguf.load_tokenizer(options.model)
    prompt = sys.stdin.read() if options.prompt == "-" else options.prompt
    ids = encode_prompt(tokenizer, prompt, options.system, options.raw)
    model = torch_gguf.from_pretrained(
        options.model, dtype=options.dtype, device_map=options.device, precision=options.precision
    )
    if options.compile:
        model = torch_gguf.compile(model)
        model.generate(torch.tensor([ids[:1]], device=model.device), min_new_tokens=2, max_new_tokens=2)
    if options.seed is not None:
        torch.manual_seed(options.seed)
    sampling = {"do_sample": True, "temperature": options.temperature, "top_p": options.top_p, "top_k": 0}
    settings = sampling if options.temperature else {}
    timing = stream(model, tokenizer, ids, _write, options.max_new_tokens, **settings)

    print(flush=True)
    report = f"prompt: {len(ids)} tokens, {len(ids) / timing.first_token_seconds:.1f} tokens/s"
    if timing.tokens > 1:
        report += f"; answer: {timing.tokens} tokens, {(timing.tokens - 1) / timing.decoding_seconds:.1f} tokens/s"
    print(report, file=sys.stderr)


def _write(text: str) -> None:
    print(printable(text, keep="\n\t"), end="", flush=True)


def _number(kind: type, low: float, high: float = math.inf) -> Callable[[str], float]:
    @functools.wraps(kind, updated=())  # argparse puts the name in its messages
    def parse(text: str) -> float:
        if not (low <= (value := kind(text)) <= high and math.isfinite(value)):
            raise argparse.ArgumentTypeError(f"must be at least {low}" + f" and at most {high}" * (high < math.inf))
        return value

    return parse
