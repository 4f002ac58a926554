"""Serve one model over OpenAI's API, with transformers' own server."""

import argparse

from torch_gguf.cli.arguments import add_lora_argument, add_model_arguments, number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_lora_argument(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s, which only this machine reaches")
    parser.add_argument("--port", type=number(int, 1, 65535), default=8000, metavar="N", help="default: %(default)s")


def run(options: argparse.Namespace) -> None:
    from torch_gguf.hf.progress import hide_progress_unless_watched

    try:
        from torch_gguf.hf.serving import serve
    except ImportError as error:
        raise ImportError(f'serving needs `pip install "torch-gguf[serve]"`: {error}') from None
    hide_progress_unless_watched()
    serve(options.model, options.host, options.port, options.device, options.dtype, options.precision, options.lora)
