"""sentence-transformers over a GGUF file, with the pooling and the linear layers that the file holds."""

import os
from collections.abc import Callable
from typing import Any

from sentence_transformers.base.modules import Dense
from sentence_transformers.sentence_transformer.modules import Pooling

from torch_gguf.hf.architectures.classifier import POOLING
from torch_gguf.hf.by_name.auto import is_ours
from torch_gguf.hf.loading import projections
from torch_gguf.hf.loading.origin import origin_of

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
    is_local = settings["local_files_only"] or os.path.exists(source)  # or it asks the Hub for a model card
    modules, _ = model._load_default_modules(source, **settings | {"local_files_only": is_local})
    if not isinstance(modules[-1], Pooling):
        return modules
    encoder = modules[0].auto_model
    metadata = origin_of(encoder).metadata
    if mode := _MODES.get(metadata.get(f"{metadata['general.architecture']}.pooling_type", -1)):
        modules[-1] = Pooling(modules[0].get_embedding_dimension(), mode)
    for layer in filter(None, (getattr(encoder, name, None) for name in projections.NAMES)):
        modules.append(dense := Dense(layer.in_features, layer.out_features, layer.bias is not None, None))
        dense.linear = layer
    return modules
