"""sentence-transformers over a GGUF file, with the pooling and the linear layers that the file holds."""

import json
import os
import re
from collections.abc import Callable
from typing import Any

from sentence_transformers.base.modules import Dense
from sentence_transformers.sentence_transformer.modules import Pooling

from torch_gguf.file.shard import Shard
from torch_gguf.hf.architectures.classifier import POOLING
from torch_gguf.hf.by_name.auto import is_ours
from torch_gguf.hf.loading import projections
from torch_gguf.hf.loading.source import find_first_shard

_MODES = {POOLING[mode]: mode for mode in ("mean", "cls", "lasttoken")}


def construct(stock: Callable[..., None], model: Any, /, model_name_or_path: Any = None, **options: Any) -> None:
    source = model_name_or_path
    if not is_ours(source, options) or os.path.isfile(os.path.join(source, "modules.json")):
        return stock(source, **options)
    # The class refuses a name that is neither a folder nor a repository, so it is shown a folder that it never opens.
    vars(model)["_load_modules"] = lambda _, **settings: (_modules(model, os.fspath(source), settings), {})
    try:
        return stock(os.curdir, **options)
    finally:
        del vars(model)["_load_modules"]


def _modules(model: Any, source: str, settings: dict[str, Any]) -> list[Any]:
    hub = {name: settings[name] for name in ("token", "revision", "local_files_only")}
    metadata = Shard(find_first_shard(source, cache_dir=settings["cache_folder"], **hub)).header.metadata
    pooling = metadata.get(f"{metadata.get('general.architecture')}.pooling_type", -1)
    if pooling != -1:  # llama.cpp puts no text of such a model through its chat template.
        template = metadata.get("tokenizer.chat_template.rerank")
        own = {"chat_template": template and _as_chat_template(template)}
        settings = settings | {"processor_kwargs": own | (settings["processor_kwargs"] or {})}
    is_local = settings["local_files_only"] or os.path.exists(source)  # or it asks the Hub for a model card
    modules, _ = model._load_default_modules(source, **settings | {"local_files_only": is_local})
    encoder, tokenizer = modules[0].auto_model, modules[0].tokenizer
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if not isinstance(modules[-1], Pooling):
        return modules
    if pooling in _MODES:
        modules[-1] = Pooling(modules[0].get_embedding_dimension(), _MODES[pooling])
    for layer in filter(None, (getattr(encoder, name, None) for name in projections.NAMES)):
        modules.append(dense := Dense(layer.in_features, layer.out_features, layer.bias is not None, None))
        dense.linear = layer
    return modules


def _as_chat_template(rerank: str) -> str:
    """A reranker's prompt, which has `{query}` and `{document}`, as a template over a pair of messages."""
    slots = {"{query}": "messages[-2].content", "{document}": "messages[-1].content"}
    pieces = re.split(r"(\{query\}|\{document\})", rerank)
    return "".join(f"{{{{ {slots.get(piece) or json.dumps(piece, ensure_ascii=False)} }}}}" for piece in pieces)
