"""Measure a model's perplexity on a text file, as llama-perplexity does."""

import argparse
from pathlib import Path

import torch_gguf
from torch_gguf.cli.arguments import add_model_arguments, load_model, number, read_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("text", metavar="TEXT", type=Path, help="a UTF-8 file")
    add("-c", "--context", type=number(int, 4), metavar="N", help="the tokens in a chunk; default: 512")
    add("--chunks", type=number(int, 1), metavar="N", help="the most chunks to read; default: all")


def run(options: argparse.Namespace) -> None:
    # Importing transformers would slow every other command by seconds.
    from torch_gguf.hf.calibration.perplexity import measure_perplexity
    from torch_gguf.hf.progress import hide_progress_unless_watched

    text = read_text(options.text)
    hide_progress_unless_watched()
    tokenizer, model = torch_gguf.load_tokenizer(options.model), load_model(options)
    result = measure_perplexity(model, tokenizer, text, options.context, options.chunks)
    print(f"perplexity: {result.value:.4f} +/- {result.standard_error:.4f} over {result.tokens:,} tokens")
