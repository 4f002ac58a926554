"""Serve one model over OpenAI's API."""

import argparse
import gc
import os
import sys
from typing import TYPE_CHECKING

from torch_gguf.cli.answering import add_engine_arguments, load_parts, make_engine, without_collection
from torch_gguf.cli.arguments import add_model_arguments, number, size, text

if TYPE_CHECKING:
    from torch_gguf.server.service import Service


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_engine_arguments(parser)
    add = parser.add_argument
    add(
        "--mmproj", nargs="?", const=True, metavar="FILE", help="takes images; without FILE, by the projector beside it"
    )
    add("--alias", type=text, metavar="NAME", help="the model's name in requests; default: MODEL")
    add("--host", default="127.0.0.1", help="default: %(default)s, which only this machine reaches")
    add("--port", type=number(int, 1, 65535), default=8000, metavar="N", help="default: %(default)s")
    add("--api-key", type=_key, metavar="KEY", help="which every request must then bring")
    add("-c", "--context", type=number(int, 2), metavar="N", help="the most tokens in a prompt and its answer")
    add("--parallel", type=number(int, 1), default=8, metavar="N", help="answers at a time; default: %(default)s")
    add("--queue", type=number(int, 0), default=64, metavar="N", help="answers that may wait; default: %(default)s")
    add("--cache-size", type=size, default="2G", metavar="SIZE", help="for known prefixes; default: %(default)s")


def _key(argument: str) -> str:
    if not text(argument).strip():  # as an unset variable gives
        raise argparse.ArgumentTypeError("is empty")
    return argument.strip()


def run(options: argparse.Namespace) -> None:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its threads would not survive the template's fork.
    with without_collection():
        try:
            from torch_gguf.hf.tokenizer.responses import require_response_parser
            from torch_gguf.server.app import listen, serve

            require_response_parser()
        except ImportError as error:
            raise ImportError(f'serving needs `pip install "torch-gguf[serve]"`: {error}') from None
        listener = listen(options.host, options.port)
        service = make_service(options)
    gc.freeze()  # or each look for garbage would hold up every answer
    try:
        serve(service, listener, options.api_key)
    except KeyboardInterrupt:  # A kernel may be running, which Python can neither stop nor outlive.
        service.prompter.close()
        print(file=sys.stderr, flush=True)
        os._exit(130)


def make_service(options: argparse.Namespace) -> "Service":
    from torch_gguf.chat.prefix_cache import PrefixCache
    from torch_gguf.server.service import Service

    model, tokenizer, processor = load_parts(options, sees=bool(options.mmproj))
    context = getattr(model.config.get_text_config(), "max_position_embeddings", tokenizer.model_max_length)
    if options.context and options.context > context:
        raise ValueError(f"--context is {options.context:,}, but the model's context holds only {context:,} tokens")
    if options.context:
        tokenizer.model_max_length = options.context
    engine, prefixes = None, PrefixCache(options.cache_size) if options.cache_size else None
    if model.can_generate():
        engine = make_engine(options, model, tokenizer, prefixes, options.parallel)
        engine.runner.context = options.context or context
    names = [options.alias, options.model] if options.alias else [options.model]
    return Service(model, tokenizer, processor, engine, names, options.parallel + options.queue)
