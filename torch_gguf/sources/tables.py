"""Finds a model's per-layer embedding, which llama.cpp's converter can write as a file of its own."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from torch_gguf.errors import GGUFError
from torch_gguf.file import GGUFFile
from torch_gguf.file.reader import shard_stem
from torch_gguf.file.shard import Shard
from torch_gguf.sources.finding import find_header
from torch_gguf.sources.nearby import Source, Surroundings

TABLE = "per_layer_token_embd.weight"
_WITH_TABLE = ("gemma3n", "gemma4", "qwen4exp")
_TABLE_NAME = re.compile(r"(?<!no[-_])(?<![a-z])ple(?![a-z])", re.IGNORECASE)


def lacks_table(model: GGUFFile) -> bool:
    architecture = model.metadata.get("general.architecture")
    has_width = architecture in _WITH_TABLE and model.metadata.get(f"{architecture}.embedding_length_per_layer_input")
    return bool(has_width) and TABLE not in model.tensors


def find_table(source: Source, model: GGUFFile, named: Source | None, hub: Mapping[str, Any]) -> Shard:
    """The header of the table's file that is `named`, or else of the one near `model`."""
    near = Surroundings(source, model.path, hub, _has_table_name)
    if named is not None:
        table = near.named(named, find_header)
        if not _fits(table, model):
            raise GGUFError(f"{table.path}: this is no per-layer embedding for the model {model.path.name}")
        return table
    tables = {name: near.get(name, find_header) for name in near.names() if _has_table_name(name)}
    fitting = [name for name, table in tables.items() if _fits(table, model)]
    twin = re.sub(r"(?i)no[-_](?=ple)", "", shard_stem(model.path.name) or model.path.stem)
    if len(fitting := [name for name in fitting if PurePosixPath(name).stem == twin] or fitting) == 1:
        return tables[fitting[0]]
    found = f"{near.place} holds {'several: ' + ', '.join(sorted(fitting)) if fitting else 'none'}"
    raise GGUFError(
        f"{model.path}: the tensor {TABLE!r} is missing. It may be in a file of its own, of which {found}. "
        "Put the one that you mean beside the model, or name it, as in ple='ple-model.gguf'"
    )


def _has_table_name(name: str) -> bool:
    return bool(_TABLE_NAME.search(base := PurePosixPath(name).name)) and not base.startswith(".")


def _fits(table: Shard, model: GGUFFile) -> bool:
    architecture = model.metadata["general.architecture"]
    return [*table.header.tensors] == [TABLE] and table.header.metadata.get("general.architecture") == architecture
