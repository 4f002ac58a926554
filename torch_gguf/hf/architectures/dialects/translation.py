"""A file's keys and tensors while they are being edited."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torch_gguf.hf.architectures.settings import Settings


class Translation:
    """Edits a copy of a file's keys and tensors. A key that starts with a dot takes the architecture's prefix."""

    def __init__(self, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self.metadata, self.tensors = dict(metadata), dict(tensors)

    @property
    def architecture(self) -> str:
        return Settings(self.metadata, "general.").get("architecture", str, "")

    @property
    def settings(self) -> Settings:
        return Settings(self.metadata, f"{self.architecture}.")

    def rename_architecture(self, name: str) -> None:
        old = f"{self.architecture}."
        self.metadata = {
            f"{name}.{key.removeprefix(old)}" if key.startswith(old) else key: value
            for key, value in self.metadata.items()
        } | {"general.architecture": name}

    def get(self, key: str) -> Any:
        return self.metadata.get(self._whole(key))

    def pop(self, key: str) -> Any:
        return self.metadata.pop(self._whole(key), None)

    def set(self, key: str, value: Any) -> None:
        self.metadata[self._whole(key)] = value

    def assume(self, values: Mapping[str, Any]) -> None:
        """Sets the keys that are absent."""
        for key, value in values.items():
            if value is not None:
                self.metadata.setdefault(self._whole(key), value)

    def rename_keys(self, names: Mapping[str, str]) -> None:
        for old, new in names.items():
            self.assume({new: self.pop(old)})

    def drop_keys(self, pattern: str) -> None:
        """Drops the architecture's keys whose rest matches."""
        whole = re.compile(rf"{re.escape(self.architecture)}\.({pattern})")
        self.metadata = {key: value for key, value in self.metadata.items() if not whole.fullmatch(key)}

    def rename_tensors(self, names: Mapping[str, str]) -> None:
        """Renames by whole names, or by the part after `blk.N.`. A name that is taken is left to be refused."""

        def renamed(name: str) -> str:
            layer = found[0] if (found := re.match(r"blk\.\d+\.", name)) else ""
            new = layer + names.get(name.removeprefix(layer), name.removeprefix(layer))
            return name if new in self.tensors else new

        self.tensors = {renamed(name): tensor for name, tensor in self.tensors.items()}

    def drop_tensors(self, pattern: str) -> None:
        self.tensors = {name: tensor for name, tensor in self.tensors.items() if not re.fullmatch(pattern, name)}

    def rows(self, name: str) -> int | None:
        """The number of rows in a matrix, or in each one of a stack. None if there is no such matrix."""
        tensor = self.tensors.get(name)
        return tensor.shape[-2] if tensor is not None and tensor.dim() > 1 else None

    def _whole(self, key: str) -> str:
        return self.architecture + key if key.startswith(".") else key
