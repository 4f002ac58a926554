"""Hold a conversation with a model. Each line of standard input is a message."""

import argparse
import sys

from torch_gguf.cli.answering import add_answer_arguments, generation_settings, load_answerer, without_collection, write
from torch_gguf.cli.arguments import add_model_arguments, standard_input_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_answer_arguments(parser)


def run(options: argparse.Namespace) -> None:
    with without_collection():
        from torch_gguf.hf.decoding.conversation import Conversation

        conversation = Conversation(*load_answerer(options), options.system)
    _ask()
    for line in standard_input_lines():
        if message := line.strip():
            conversation.answer(message, write, **generation_settings(options))
            print(flush=True)
        _ask()


def _ask() -> None:
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
