"""The files of a checkpoint, in a folder or on the Hub: which hold its weights, and the settings beside them."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from transformers.utils import cached_file

from torch_gguf.file.header import MAGIC
from torch_gguf.internals.of_transformers import RAISES_IF_MISSING
from torch_gguf.sources.json_files import read_json

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in transformers' order
_INDEX = ".index.json"


class Stored(NamedTuple):
    """A checkpoint's tensor, as its file lists it."""

    path: Path
    shape: tuple[int, ...]
    dtype: str  # by safetensors' name


def find(source: str, name: str) -> str | None:
    return cached_file(source, name, **{RAISES_IF_MISSING: False})


def read_settings(source: str, name: str) -> Any:
    """Parses one of a checkpoint's JSON files. None if it has no such file."""
    return read_json(find(source, name))


def processor_template(source: str) -> str | None:
    settings = (read_settings(source, name) or {} for name in ("chat_template.json", "processor_config.json"))
    return next((each["chat_template"] for each in settings if each.get("chat_template")), None)


def image_settings(source: str) -> dict[str, Any]:
    older, newer = (read_settings(source, f"{name}_config.json") or {} for name in ("preprocessor", "processor"))
    return older | newer.get("image_processor", {})


def files_of(folder: Path) -> list[Path]:
    """Lists the files of a checkpoint or an adapter. A GGUF file is left out, as it is an earlier output."""
    if not any((folder / name).is_file() for name in ("config.json", "adapter_config.json")):
        return []
    paths = (path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.is_file())
    return [path for path in paths if path.suffix.lower() != ".gguf" and not _starts_with(path, MAGIC)]


def _starts_with(path: Path, magic: bytes) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(magic)) == magic
    except OSError:
        return False


def stored_tensors(source: str) -> dict[str, Stored]:
    """Lists a checkpoint's tensors. Shards win over a single file, since saving them leaves that in place."""
    named = (read_settings(source, "config.json") or {}).get("transformers_weights")
    for single in [named.removesuffix(_INDEX)] if named else _WEIGHT_FILES:
        places = (read_settings(source, single + _INDEX) or {}).get("weight_map", {})
        if outside := [name for name in (single, *places.values()) if Path(name).anchor or ".." in Path(name).parts]:
            raise ValueError(f"{source} names weights outside its folder, {outside[0]!r:.100}")
        shards = {name: find(source, name) for name in sorted(set(places.values()))}
        if not any(shards.values()) and (path := find(source, single)):  # Saving one file leaves the old index.
            return dict(_listed(Path(path)))
        if absent := [name for name, path in shards.items() if path is None]:
            raise FileNotFoundError(f"{source} lacks {absent[0]}, which {single + _INDEX} names; download it again")
        if shards:
            listed = [(name, *entry) for name, path in shards.items() for entry in _listed(Path(str(path)))]
            listed.sort(key=lambda entry: places.get(entry[1]) == entry[0])  # Of two copies, the index's is meant.
            return {key: stored for _, key, stored in listed}
    raise FileNotFoundError(f"{source} holds no weights: neither {' nor '.join(_WEIGHT_FILES)}, whole or in shards")


def _listed(path: Path) -> Iterator[tuple[str, Stored]]:
    if _starts_with(path, b"version https://git-lfs"):
        raise ValueError(f"{path} is only a pointer of Git LFS; run `git lfs pull`")
    if path.suffix != ".safetensors":
        for name, tensor in torch.load(path, map_location="meta", weights_only=True).items():
            is_float = tensor.is_floating_point() and tensor.itemsize > 1
            yield name, Stored(path, tuple(tensor.shape), "F32" if is_float else str(tensor.dtype))
        return
    try:
        with safetensors.safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                yield name, Stored(path, tuple((part := file.get_slice(name)).get_shape()), part.get_dtype())
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged or cut short ({error}); download it again") from None


def is_from_mlx(tensors: dict[str, Stored]) -> bool:
    if (path := next(iter(tensors.values())).path).suffix != ".safetensors":
        return False
    with safetensors.safe_open(path, "pt") as file:
        return (file.metadata() or {}).get("format") == "mlx"


def link_weights(source: str, tensors: dict[str, Stored], folder: Path) -> None:
    """Links just these weights into `folder`. In the original folder, transformers may load others, or an adapter."""
    paths = dict.fromkeys(stored.path for stored in tensors.values())
    names = {path: f"{index}{path.suffix}" for index, path in enumerate(paths)}
    single = _WEIGHT_FILES[any(path.suffix != ".safetensors" for path in paths)]
    index = {"metadata": {}, "weight_map": {name: names[stored.path] for name, stored in tensors.items()}}
    (folder / (single + _INDEX)).write_text(json.dumps(index), "utf-8")
    names |= {Path(own): name for name in ("config.json", "generation_config.json") if (own := find(source, name))}
    for path, name in names.items():
        try:
            (folder / name).symlink_to(path.resolve())
        except OSError:  # Windows, and FAT
            shutil.copyfile(path, folder / name)
