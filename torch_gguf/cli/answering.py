"""What `generate` and `chat` share: their arguments, their model, and the printing of an answer."""

import argparse
import contextlib
import gc
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

import torch_gguf
from torch_gguf.cli.arguments import add_lora_argument, load_model, number, open_lora, text
from torch_gguf.errors import naming, printable

if TYPE_CHECKING:
    from torch_gguf.hf.tokenizer.images import Images


def add_answer_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", "--max-new-tokens", type=number(int, 1), default=256, metavar="N", help="default: %(default)s")
    add("--system", metavar="TEXT", type=text, help="a system message")
    add("--temperature", type=number(float, 0), default=0.0, metavar="T", help="default: 0, the likeliest token")
    add("--top-p", type=number(float, 0, 1), default=0.95, metavar="P", help="when sampling; default: %(default)s")
    add("--top-k", type=number(int, 0), default=0, metavar="K", help="when sampling; default: 0, no limit")
    add("--min-p", type=number(float, 0, 1), metavar="P", help="when sampling, as a share of the likeliest token's")
    add("--repetition-penalty", type=number(float, 0.01), metavar="R", help="above 1, discourages repeated tokens")
    add("--seed", type=int, help="makes sampling repeatable")
    add_lora_argument(parser)
    add(
        "--image",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="goes with the first message; repeatable",
    )
    add("--mmproj", metavar="FILE", help="the projector; default: the one beside the model, if there is an image")
    replay = "replay a recorded step, which is faster; default: where the device allows"
    add("--compile", action=argparse.BooleanOptionalAction, help=replay)


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Loading makes a million objects and next to no garbage. Each look for some would take a third of a second."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def load_answerer(options: argparse.Namespace) -> tuple[Any, Any, "Images | None"]:
    """The model, its tokenizer, and the images that it is shown."""
    # Importing transformers would slow every other command by seconds.
    from torch_gguf.hf.decoding.generation import device_obstacle
    from torch_gguf.hf.progress import hide_progress_unless_watched
    from torch_gguf.hf.source_file import source_file_of
    from torch_gguf.hf.tokenizer import read_tokenizer
    from torch_gguf.hf.tokenizer.image_reading import read_image
    from torch_gguf.hf.tokenizer.images import Images

    hide_progress_unless_watched()
    adapter = open_lora(options)
    pictures = [read_image(path) for path in options.image]
    mmproj = options.mmproj or bool(pictures) or (adapter is not None and adapter.changes_towers)
    model = load_model(options, mmproj)
    if pictures:
        images = Images(torch_gguf.load_processor(options.model, mmproj=mmproj), pictures)
        tokenizer = images.processor.tokenizer
    else:
        with naming(options.model):  # parsing a large vocabulary again would take half a second
            images, tokenizer = None, read_tokenizer(source_file_of(model).metadata)
    if adapter is not None:
        from torch_gguf.hf.adapters.applying import apply_adapter

        tokenizer = apply_adapter(model, adapter).tokenizer or tokenizer
    if options.compile or (options.compile is None and model.can_generate() and not device_obstacle(model)):
        torch_gguf.compile(model)
    elif options.compile is False and model.can_generate():
        model.generation_config.disable_compile = True
    if options.seed is not None:
        torch.manual_seed(options.seed)
    return model, tokenizer, images


def generation_settings(options: argparse.Namespace) -> dict[str, Any]:
    settings = {"max_new_tokens": options.max_new_tokens, "repetition_penalty": options.repetition_penalty}
    if options.temperature:
        settings |= {name: getattr(options, name) for name in ("temperature", "top_p", "top_k", "min_p")}
        settings["do_sample"] = True
    return {name: value for name, value in settings.items() if value is not None}


def write(piece: str) -> None:
    print(printable(piece, keep="\n\t"), end="", flush=True)
