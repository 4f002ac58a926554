"""Hold a conversation with a model. Each line of standard input is a message."""

import argparse
import contextlib
import sys

from torch_gguf.cli.answering import add_answer_arguments, load_answerer, sampling_of, without_collection, write
from torch_gguf.cli.arguments import add_model_arguments, standard_input_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_answer_arguments(parser)


def run(options: argparse.Namespace) -> None:
    with without_collection():
        from torch_gguf.chat.conversation import Conversation
        from torch_gguf.chat.prefix_cache import PrefixCache
        from torch_gguf.hf.tokenizer.prompting import Prompter

        engine, tokenizer, images = load_answerer(options, PrefixCache(sys.maxsize, most_sequences=1))
    with contextlib.closing(Prompter(tokenizer)) as prompter:
        conversation = Conversation(engine, prompter, images, options.system)
        _ask()
        for line in standard_input_lines():
            if message := line.strip():
                conversation.answer(message, write, sampling_of(options, engine), options.max_new_tokens)
                print(flush=True)
            _ask()


def _ask() -> None:
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
