"""The settings for a key and an attribute of which one is a multiple of the other."""

from dataclasses import dataclass

from torch_gguf.hf.architectures.keys import Draft
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.transforms import Config


@dataclass(frozen=True)
class Product:
    """An attribute that the file records only as a multiple of another."""

    name: str
    attribute: str
    other: str

    def read(self, file: Contents, config: Config) -> None:
        setattr(config, self.attribute, file.positive(self.name, int) * getattr(config, self.other))

    def write(self, config: Config, file: Draft) -> None:
        file.keys[self.name], remainder = divmod(getattr(config, self.attribute), getattr(config, self.other))
        if remainder:
            raise ValueError(f"GGUF cannot express a {self.attribute} that is no multiple of {self.other}")


@dataclass(frozen=True)
class Multiple:
    """A key that holds an attribute times a constant. Any remainder has no effect."""

    name: str
    attribute: str
    factor: int

    def read(self, file: Contents, config: Config) -> None:
        setattr(config, self.attribute, file.positive(self.name, int) // self.factor)

    def write(self, config: Config, file: Draft) -> None:
        file.keys[self.name] = getattr(config, self.attribute) * self.factor
