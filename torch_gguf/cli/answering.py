"""What `generate`, `chat` and `serve` share: their arguments and their engine."""

import argparse
import contextlib
import gc
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch_gguf
from torch_gguf.cli.arguments import add_lora_argument, load_model, number, open_lora, text
from torch_gguf.errors import naming, printable

if TYPE_CHECKING:
    from torch_gguf.chat.choosing import Sampling
    from torch_gguf.chat.engine import Engine
    from torch_gguf.chat.prefix_cache import PrefixCache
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
    add_engine_arguments(parser)
    add(
        "--image",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="goes with the first message; repeatable",
    )
    add("--mmproj", metavar="FILE", help="the projector; default: the one beside the model, if there is an image")


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    add_lora_argument(parser)
    add = parser.add_argument
    add(
        "--draft",
        default="auto",
        metavar="auto|none|ngram|mtp|FILE",
        help="how to guess tokens, several of which one step then checks; default: %(default)s",
    )
    replay = "replay a recorded step, which is faster; default: where the device allows"
    add("--compile", action=argparse.BooleanOptionalAction, help=replay)


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Pauses the garbage collector. Loading makes a million objects, and each pass takes a third of a second."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def load_parts(options: argparse.Namespace, sees: bool) -> tuple[Any, Any, Any]:
    """The model, its tokenizer, and its processor if it `sees` images."""
    # Importing transformers would slow every other command by seconds.
    from torch_gguf.hf.progress import hide_progress_unless_watched
    from torch_gguf.hf.source_file import source_file_of
    from torch_gguf.hf.tokenizer import read_tokenizer

    hide_progress_unless_watched()
    adapter = open_lora(options)
    mmproj = options.mmproj or sees or (adapter is not None and adapter.changes_towers)
    model = load_model(options, mmproj)
    if processor := torch_gguf.load_processor(options.model, mmproj=mmproj) if sees else None:
        tokenizer = processor.tokenizer
    else:
        with naming(options.model):  # parsing a large vocabulary again would take half a second
            tokenizer = read_tokenizer(source_file_of(model).metadata)
    if adapter is not None:
        from torch_gguf.hf.adapters.applying import apply_adapter

        tokenizer = apply_adapter(model, adapter).tokenizer or tokenizer
    return model, tokenizer, processor


def make_engine(
    options: argparse.Namespace, model: Any, tokenizer: Any, prefixes: "PrefixCache | None", parallel: int = 1
) -> "Engine":
    from torch_gguf.chat.engine import Engine
    from torch_gguf.hf.loading.drafts import runner_with_drafts

    if not model.can_generate():
        raise ValueError(f"this model is an encoder, {type(model).__name__}, which generates no text")
    if options.compile:
        torch_gguf.compile(model)  # which says if the device does not allow it
    replays = options.compile is not False
    runner, drafting = runner_with_drafts(model, options.model, options.draft, options.precision, replays)
    return Engine(runner, tokenizer, parallel, prefixes, drafting)


def load_answerer(options: argparse.Namespace, prefixes: "PrefixCache | None") -> "tuple[Engine, Any, Images | None]":
    """The engine, its tokenizer, and the images that the model is shown."""
    from torch_gguf.hf.tokenizer.image_reading import read_image
    from torch_gguf.hf.tokenizer.images import Images

    pictures = [read_image(path) for path in options.image]
    model, tokenizer, processor = load_parts(options, sees=bool(pictures))
    images = Images(processor, pictures) if pictures else None
    return make_engine(options, model, tokenizer, prefixes), tokenizer, images


def sampling_of(options: argparse.Namespace, engine: "Engine") -> "Sampling":
    from torch_gguf.chat.choosing import Sampling

    names = "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed"
    return Sampling.over(engine.runner.model.generation_config, **{name: getattr(options, name) for name in names})


def write(piece: str) -> None:
    print(printable(piece, keep="\n\t"), end="", flush=True)
