"""Keeps a sentence-transformers model's extra settings in keys of our own, which llama.cpp ignores.

| Key, after `sentence_transformers.` | Holds |
|---|---|
| `model` | JSON: prompts, the similarity, a reranker's activation, and the like |
| `transformer` | JSON: the longest input, and other arguments of the first module |
| `modules` | For each later module, JSON: its `kind`, its `arguments`, and the `shapes` of its weights |
| `weights.INDEX.NAME` | The values of a weight, unless the file has it among its tensors |
"""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_gguf.hf.architectures.settings import Settings

_PREFIX = "sentence_transformers."
KINDS = ("Pooling", "Dense", "Normalize", "LayerNorm", "Dropout", "LogitScore")


class Module(NamedTuple):
    kind: str
    arguments: dict[str, Any]
    weights: dict[str, Tensor]


class Setup(NamedTuple):
    model: dict[str, Any]
    transformer: dict[str, Any]
    modules: list[Module]


def write_setup(setup: Setup) -> dict[str, Any]:
    keys: dict[str, Any] = {"model": json.dumps(setup.model), "transformer": json.dumps(setup.transformer)}
    for index, (kind, arguments, weights) in enumerate(setup.modules):
        shapes = {name: list(weight.shape) for name, weight in weights.items()}
        keys.setdefault("modules", []).append(json.dumps({"kind": kind, "arguments": arguments, "shapes": shapes}))
        keys |= {f"weights.{index}.{name}": weight.float().flatten().tolist() for name, weight in weights.items()}
    return {_PREFIX + key: value for key, value in keys.items()}


def read_setup(metadata: Mapping[str, Any]) -> Setup | None:
    """Reads those settings from a file's keys. None for a file that has none, such as another converter's."""
    if "model" not in (keys := Settings(metadata, _PREFIX)):
        return None
    model, transformer = (_parsed(keys, key, keys.get(key, str)) for key in ("model", "transformer"))
    modules = []
    for index, text in enumerate(keys.list_of("modules", str, [])):
        match _parsed(keys, "modules", text):
            case {"kind": str(kind), "arguments": dict(arguments), "shapes": dict(shapes)} if kind in KINDS:
                weights = {name: _weight(keys, f"weights.{index}.{name}", shape) for name, shape in shapes.items()}
                modules.append(Module(kind, arguments, weights))
            case _:
                raise keys.error("modules", f"has a module that this torch_gguf does not know: {text!r:.100}")
    return Setup(model, transformer, modules)


def _parsed(keys: Settings, key: str, text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        raise keys.error(key, "must hold a JSON object") from None


def _weight(keys: Settings, key: str, shape: Any) -> Tensor:
    values = keys.list_of(key, float)
    is_shape = isinstance(shape, list) and all(isinstance(size, int) and size > 0 for size in shape)
    if not is_shape or math.prod(shape) != len(values):
        raise keys.error(key, f"has {len(values)} values for the shape {shape!r:.50}")
    return torch.tensor(values, dtype=torch.float32).view(shape)
