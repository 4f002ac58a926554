"""Stream a model's answer to a prompt."""

import argparse
import gc
import sys

import torch

import torch_gguf
from torch_gguf.cli.arguments import (
    add_model_arguments,
    load_model,
    number,
    read_standard_input,
    text,
)
from torch_gguf.errors import naming, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("prompt", metavar="PROMPT", type=text, help="a message for the model, or - to read it from standard input")
    add("-n", "--max-new-tokens", type=number(int, 1), default=256, metavar="N", help="default: %(default)s")
    add("--system", metavar="TEXT", type=text, help="a system message")
    add("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    add("--temperature", type=number(float, 0), default=0.0, metavar="T", help="default: 0, the likeliest token")
    add("--top-p", type=number(float, 0, 1), default=0.95, metavar="P", help="when sampling; default: %(default)s")
    add("--seed", type=int, help="makes sampling repeatable")
    replay = "replay a recorded step, which is faster; default: where the device allows"
    add("--compile", action=argparse.BooleanOptionalAction, help=replay)


def run(options: argparse.Namespace) -> None:
    # Loading makes a million objects and next to no garbage. Each look for some would take a third of a second.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        _answer(options)
    finally:
        if was_enabled:
            gc.enable()


def _answer(options: argparse.Namespace) -> None:
    # Importing transformers would slow every other command by seconds.
    from torch_gguf.hf.generation.generation import device_obstacle
    from torch_gguf.hf.generation.prompting import encode_prompt
    from torch_gguf.hf.generation.streaming import stream
    from torch_gguf.hf.loading.origin import origin_of
    from torch_gguf.hf.progress import hide_progress_unless_watched
    from torch_gguf.hf.tokenizer import read_tokenizer

    prompt = read_standard_input() if options.prompt == "-" else options.prompt
    hide_progress_unless_watched()
    model = load_model(options)
    with naming(options.model):  # parsing a large vocabulary again would take half a second
        tokenizer = read_tokenizer(origin_of(model).metadata)
    ids = encode_prompt(tokenizer, prompt, options.system, options.raw)
    if options.compile or (options.compile is None and model.can_generate() and not device_obstacle(model)):
        model = torch_gguf.compile(model)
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


def _write(piece: str) -> None:
    print(printable(piece, keep="\n\t"), end="", flush=True)
