"""Refuses a release of sentence-transformers that `sentences` cannot hook, and that would lose a file's pooling."""

from collections.abc import Callable
from typing import Any

from torch_gguf.hf.by_name.auto import is_ours
from torch_gguf.versions import require


def sentence_transformers(stock: Callable[..., None], model: Any, /, *args: Any, **options: Any) -> None:
    if is_ours(args[0] if args else options.get("model_name_or_path"), options):
        require("sentence-transformers")
    return stock(*args, **options)
