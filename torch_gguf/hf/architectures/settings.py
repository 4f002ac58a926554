"""Typed access to a file's metadata, which remembers the keys that nobody asked for."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from torch_gguf.errors import GGUFError
from torch_gguf.hf.architectures.regrouping import fused_parts

T = TypeVar("T")

_KINDS = {int: "an integer", float: "a finite number", bool: "a boolean", str: "a string", list: "a list"}


class Settings:
    """The keys under one prefix, such as `llama.` or `tokenizer.ggml.`. A value of the wrong kind is an error."""

    def __init__(self, metadata: Mapping[str, Any], prefix: str) -> None:
        self.prefix = prefix
        self._values = {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def optional(self, key: str, kind: type[T]) -> T | None:
        self._read.add(key)
        if key not in self._values:
            return None
        value = self._values[key]
        if kind in (int, float) and isinstance(value, list) and value:  # one for each layer
            if value.count(value[0]) < len(value):
                raise self.error(key, "differs between layers, which transformers cannot express for this model")
            value = value[0]
        if kind is float and isinstance(value, int | float):
            value = float(str(np.float32(value)))  # 1e-05 rather than 9.999999747378752e-06
        if not isinstance(value, kind) or (isinstance(value, float) and not math.isfinite(value)):
            raise self.error(key, f"must be {_KINDS[kind]}, not {value!r:.50}")
        return kind(value)  # type: ignore[call-arg]

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """The value of a key, which must be present unless there is a `default`."""
        value = self.optional(key, kind)
        if value is None and (value := default) is None:
            raise self.error(key, "is missing")
        return value

    def positive(self, key: str, kind: type[T], default: T | None = None) -> T:
        value: Any = self.get(key, kind, default)
        if not 0 < value < 2**31 and not (kind is float and value > 0):
            raise self.error(key, f"cannot be {value}")
        return value

    def list_of(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        values = self.get(key, list, default)
        if values and not isinstance(values[0], (int, float) if kind is float else kind):  # a list is of one type
            raise self.error(key, f"must be a list in which each element is {_KINDS[kind]}")
        return values

    def require(self, key: str, supported: Any) -> None:
        """Refuses a key that is present with any value but the one that is implemented."""
        if (value := self.get(key, type(supported), supported)) != supported:
            raise self.error(key, f"is {value!r:.50}, but only {supported!r} is supported for this model")

    def is_list(self, key: str) -> bool:
        return isinstance(self._values.get(key), list)

    def per_layer(self, key: str, layers: int, default: int | None = None) -> list[int]:
        """One integer or flag for each layer. A file may give one for all."""
        values = self.list_of(key, int) if self.is_list(key) else [self.get(key, int, default)] * layers
        return [int(value) for value in self.of_layers(key, values, layers)]

    def numbers_per_layer(self, key: str, layers: int) -> list[float]:
        """One finite number for each layer. A file may give one for all."""
        values = self.list_of(key, float) if self.is_list(key) else [self.get(key, float)] * layers
        if not all(map(math.isfinite, values)):
            raise self.error(key, "must hold finite numbers")
        return [float(value) for value in self.of_layers(key, values, layers)]

    def of_layers(self, key: str, values: list[T], layers: int) -> list[T]:
        """The values of a key's list for the first `layers`. The list may not be longer than the file is deep."""
        problem = f"has {len(values)} values for {layers} layers"
        if len(values) < layers:
            raise self.error(key, problem)
        if len(values) > max(layers, self.get("block_count", int, 0)) and len(set(values)) > 1:
            raise self.error(
                key,
                f"{problem}, so it does not say which is whose. If layers were pruned, drop their values too: "
                "torch_gguf.save_file writes the tensors of torch_gguf.load_file with other metadata",
            )
        return values[:layers]

    def skip(self, key: str) -> None:
        self._read.add(key)

    def unread(self) -> dict[str, Any]:
        return {key: value for key, value in self._values.items() if key not in self._read}

    def error(self, key: str, problem: str) -> GGUFError:
        return GGUFError(f"the key {self.prefix + key!r:.200} {problem}")


class Contents(Settings):
    """An architecture's keys, and the tensors that are left to become weights."""

    def __init__(self, metadata: Mapping[str, Any], architecture: str, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(metadata, f"{architecture}.")
        self.metadata, self.tensors = metadata, dict(tensors)

    def has(self, name: str) -> bool:
        """Whether a tensor is there, alone or fused with others. `{}` stands for any layer."""
        pattern = re.compile(r"\d+".join(map(re.escape, name.split("{}"))))
        return any(pattern.fullmatch(each) for tensor in self.tensors for each in (tensor, *fused_parts(tensor)))

    def rows(self, name: str, default: int) -> int:
        return self.tensors[name].shape[:-1].numel() if name in self.tensors else default

    def take(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Removes and returns those of the named tensors that exist. They hold settings, and not weights."""
        return {name: self.tensors.pop(name) for name in names if name in self.tensors}

    def by_layer(self, prefix: str) -> dict[int, list[str]]:
        """The names of the tensors that start with `prefix` and a layer's number."""
        pattern, names = re.compile(rf"{re.escape(prefix)}\.([0-9]{{1,9}})\."), dict[int, list[str]]()
        for name in self.tensors:
            if found := pattern.match(name):
                names.setdefault(int(found[1]), []).append(name)
        return names
