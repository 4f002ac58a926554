"""Gives a TRL trainer the file's tokenizer, where it was given a packed model and no `processing_class`.

A trainer passes the model's name to `AutoTokenizer` or `AutoProcessor`, which cannot read a GGUF file. So the trainers'
modules get proxies of those classes, which answer for the packed models that are loaded and pass on any other name.
"""

import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wrapt

from torch_gguf.hf.tokenizer import load_tokenizer

_TRAINERS = "sft", "dpo", "grpo", "rloo", "kto", "reward"

_loaded: "weakref.WeakSet[Any]" = weakref.WeakSet()


def offer_tokenizer(model: Any) -> None:
    _loaded.add(model)
    _wait_for_trl()


@functools.cache
def _wait_for_trl() -> None:
    for trainer in _TRAINERS:
        wrapt.register_post_import_hook(_add_proxies, f"trl.trainer.{trainer}_trainer")


def _add_proxies(module: Any) -> None:
    from torch_gguf.hf.loading.processor import load_processor  # which imports this module

    for name, load in (("AutoTokenizer", load_tokenizer), ("AutoProcessor", load_processor)):
        if hasattr(module, name):
            setattr(module, name, _AutoClass(getattr(module, name), load))


class _AutoClass(wrapt.ObjectProxy):
    def __init__(self, stock: Any, load: Callable[..., Any]) -> None:
        super().__init__(stock)
        self._self_load = load

    def from_pretrained(self, name: Any, *args: Any, **options: Any) -> Any:
        is_ours = any(model.config.name_or_path == name for model in list(_loaded))
        if not is_ours or Path(name, "tokenizer_config.json").is_file():
            return self.__wrapped__.from_pretrained(name, *args, **options)
        options.pop("trust_remote_code", None)
        try:
            return self._self_load(name, **options)
        except (OSError, ValueError) as error:
            error.add_note("Give the trainer processing_class=torch_gguf.load_tokenizer(...), or another tokenizer.")
            raise
