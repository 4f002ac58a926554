"""Measure a model's perplexity on a text file, as llama-perplexity does."""

import argparse

import torch_gguf
from torch_gguf.cli.arguments import add_model_arguments, add_text_arguments, load_model, read_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_text_arguments(parser)


def run(options: argparse.Namespace) -> None:
    # Importing transformers would slow every other command by seconds.
    from torch_gguf.hf.calibration.perplexity import measure_perplexity
    from torch_gguf.hf.progress import hide_progress_unless_watched

    text = read_text(options.text)
    hide_progress_unless_watched()
    tokenizer, model = torch_gguf.load_tokenizer(options.model), load_model(options)
    result = measure_perplexity(model, tokenizer, text, options.context, options.chunks)
    print(f"perplexity: {result.value:.4f} +/- {result.standard_error:.4f} over {result.tokens:,} tokens")
