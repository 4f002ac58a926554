"""Measure how far a model's predictions are from a reference's, as llama-perplexity --kl-divergence does."""

import argparse
from typing import Any

import torch_gguf
from torch_gguf.cli.arguments import add_model_arguments, add_text_arguments, load_model, read_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("reference", metavar="REFERENCE", help="the original, as GGUF or as a transformers checkpoint")
    add_text_arguments(parser)


def run(options: argparse.Namespace) -> None:
    # Importing transformers would slow every other command by seconds.
    from torch_gguf.hf.calibration.divergence import compare
    from torch_gguf.hf.progress import hide_progress_unless_watched

    text = read_text(options.text)
    hide_progress_unless_watched()
    tokenizer, model = torch_gguf.load_tokenizer(options.model), load_model(options)
    result = compare(model, _reference(options, tokenizer, text), tokenizer, text, options.context, options.chunks)
    print(f"mean KL: {result.divergence:z.6f} +/- {result.standard_error:.6f} over {result.tokens:,} tokens")
    print(f"same top token: {result.agreement:.2%}")


def _reference(options: argparse.Namespace, tokenizer: Any, text: str) -> Any:
    from torch_gguf.hf.export.checkpoint import load_original
    from torch_gguf.hf.loading.pipeline import open_in_float32
    from torch_gguf.sources.finding import names_gguf

    source = options.reference
    if names_gguf(source):
        model, own = open_in_float32(source, options.device), torch_gguf.load_tokenizer(source)
    else:
        model, own = load_original(source, options.device)
    sample, how = text[:10_000], {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    ids = tokenizer.encode(sample, **how)
    if max(ids, default=0) >= len(own) or str(own.decode(ids)).split() != tokenizer.decode(ids).split():
        raise ValueError(f"{source} has another vocabulary than the model, so their predictions cannot be compared")
    return model
