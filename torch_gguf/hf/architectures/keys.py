"""The ways in which a file records a config. Each `Setting` reads one part of the config, and writes it back."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from torch_gguf.errors import GGUFError
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.transforms import Config

_REQUIRED: Any = object()
_MOST_LAYERS = 2**12


class Draft(NamedTuple):
    """A file that is being written."""

    keys: dict[str, Any]  # without the architecture's prefix
    tensors: dict[str, Tensor]  # the weights, on the meta device, and any that settings add


class Setting(Protocol):
    """One part of a config. A class that derives from this may leave out a direction in which it has nothing to do."""

    def read(self, file: Contents, config: Config) -> None:
        return

    def write(self, config: Config, file: Draft) -> None:
        return


def _value(rule: Any, config: Config) -> Any:
    """Evaluates a rule. A rule is a constant, or a function of the config."""
    return rule(config) if callable(rule) else rule


@dataclass(frozen=True)
class Key:
    """A positive number or a boolean in the metadata, and the config's attribute that equals it."""

    name: str
    attribute: str
    kind: type = int
    default: Any = _REQUIRED  # the rule for a key that is absent or zero; never the config class's default

    def read(self, file: Contents, config: Config) -> None:
        value = file.optional(self.name, self.kind)
        if self.default is not _REQUIRED and (value is None or (value == 0 and self.kind is not bool)):
            value = _value(self.default, config)
        else:
            value = (file.get if self.kind is bool else file.positive)(self.name, self.kind)
        setattr(config, self.attribute, value)

    def write(self, config: Config, file: Draft) -> None:
        value = getattr(config, self.attribute, None)
        if isinstance(value, list):  # one for each layer
            if len(set(value)) > 1:
                raise ValueError(f"GGUF cannot express {self.attribute}={value} for this architecture")
            value = value[0]
        if value is None and callable(self.default):
            value = self.default(config)
        if value is not None:
            file.keys[self.name] = self.kind(value)
        elif self.default:
            raise ValueError(f"GGUF cannot express {self.attribute}=None for this architecture")


@dataclass(frozen=True)
class Number(Key):
    """A number that may be zero or negative. It is None if the key is absent."""

    kind: type = float
    default: Any = None

    def read(self, file: Contents, config: Config) -> None:
        setattr(config, self.attribute, file.optional(self.name, self.kind))


@dataclass(frozen=True)
class PerLayer:
    """A list with a number for each layer. It is None if the key is absent."""

    name: str
    attribute: str

    def read(self, file: Contents, config: Config) -> None:
        values = file.numbers_per_layer(self.name, config.num_hidden_layers) if self.name in file else None
        setattr(config, self.attribute, values)

    def write(self, config: Config, file: Draft) -> None:
        if values := getattr(config, self.attribute):
            file.keys[self.name] = [float(value or 0) for value in values[: config.num_hidden_layers]]


@dataclass(frozen=True)
class Choice:
    """An attribute with a few values, each of which the key has its own spelling for."""

    name: str
    attribute: str
    spellings: Mapping[Any, Any]  # by the attribute's values. The first is that of a file without the key.

    def read(self, file: Contents, config: Config) -> None:
        default = next(iter(self.spellings.values()))
        spelled = file.get(self.name, type(default), default)
        if not (values := [value for value, spelling in self.spellings.items() if spelling == spelled]):
            raise file.error(self.name, f"is {spelled!r:.50}, which transformers cannot express for this model")
        setattr(config, self.attribute, values[0])

    def write(self, config: Config, file: Draft) -> None:
        if (value := getattr(config, self.attribute)) not in self.spellings:
            raise ValueError(f"GGUF cannot express {self.attribute}={value!r} for this architecture")
        file.keys[self.name] = self.spellings[value]


@dataclass(frozen=True)
class Implied:
    """A key that adds nothing to the config, since the class allows only one value for it."""

    name: str
    rule: Any

    def read(self, file: Contents, config: Config) -> None:
        value = _value(self.rule, config)
        if isinstance(value, bool) or file.optional(self.name, type(value)):  # zero means unset
            file.require(self.name, value)

    def write(self, config: Config, file: Draft) -> None:
        file.keys[self.name] = _value(self.rule, config)


@dataclass(frozen=True)
class Idle:
    """A key that this architecture ignores when it is read. llama.cpp may still need it written."""

    name: str
    rule: Any = None

    def read(self, file: Contents, config: Config) -> None:
        file.skip(self.name)

    def write(self, config: Config, file: Draft) -> None:
        if self.rule is not None:
            file.keys[self.name] = _value(self.rule, config)


class Fixed:
    """Attributes that no file records, and the rule that every model of the family follows."""

    def __init__(self, **rules: Any) -> None:
        self.rules = rules

    def read(self, file: Contents, config: Config) -> None:
        for attribute, rule in self.rules.items():
            setattr(config, attribute, _value(rule, config))

    def write(self, config: Config, file: Draft) -> None:
        for attribute, rule in self.rules.items():
            value = _value(rule, config)
            if (actual := getattr(config, attribute, value)) != value and (actual or value):
                raise ValueError(
                    f"a file of this kind always means {attribute}={value!r}, but the model has {actual!r}"
                )


class Revealed(Setting):
    """Attributes that are inferred from the tensors: by whether the named one exists, or through a function."""

    def __init__(self, **signs: str | Callable[[Contents, Config], Any]) -> None:
        self.signs = signs

    def read(self, file: Contents, config: Config) -> None:
        for attribute, sign in self.signs.items():
            setattr(config, attribute, file.has(sign) if isinstance(sign, str) else sign(file, config))


@dataclass(frozen=True)
class LayerCount(Key):
    """The number of layers. Some files count their multi-token-prediction layers too, which are not loaded."""

    name: str = "block_count"
    attribute: str = "num_hidden_layers"
    prefix: str = "blk"  # of the layers' tensors

    def read(self, file: Contents, config: Config) -> None:
        super().read(file, config)
        count = getattr(config, self.attribute)
        layers = count - file.get("nextn_predict_layers", int, 0)
        if not 0 < layers <= count:
            raise file.error("nextn_predict_layers", f"does not fit a {self.name} of {count}")
        # Building even an empty model takes time for each layer.
        if count > _MOST_LAYERS:
            raise GGUFError(f"{self.name} is {count}; the limit is {_MOST_LAYERS:,} layers")
        by_layer = file.by_layer(self.prefix)
        if empty := [layer for layer in range(layers) if layer not in by_layer]:
            raise GGUFError(f"{self.name} is {count}, but the tensors of {self.prefix}.{empty[0]} are missing")
        file.take(name for layer in range(layers, count) for name in by_layer.get(layer, ()))
        setattr(config, self.attribute, layers)


@dataclass(frozen=True)
class Quotient:
    """An attribute that the file records only as its product with another."""

    name: str
    attribute: str
    other: str

    def read(self, file: Contents, config: Config) -> None:
        quotient, remainder = divmod(file.positive(self.name, int), getattr(config, self.other))
        if remainder:
            raise file.error(self.name, f"is no multiple of {self.other}, which is {getattr(config, self.other)}")
        setattr(config, self.attribute, quotient)

    def write(self, config: Config, file: Draft) -> None:
        file.keys[self.name] = getattr(config, self.attribute) * getattr(config, self.other)


@dataclass(frozen=True)
class LayerPattern:
    """Which layers are of the usual kind. The key holds a flag for each, or a period whose last layer is unusual."""

    name: str
    period: Any  # the rule for a file without the key
    usual: Any = "sliding_attention"
    unusual: Any = "full_attention"
    attribute: str = "layer_types"
    period_name: str | None = None  # where the period has a key of its own
    shift: int = 1  # 0 where a period's first layer is the unusual one

    def read(self, file: Contents, config: Config) -> None:
        layers = range(config.num_hidden_layers)
        period = _value(self.period, config)
        if self.period_name:
            period = file.positive(self.period_name, int, period)
        if file.is_list(self.name):
            flags = file.per_layer(self.name, len(layers))
        else:
            period = file.get(self.name, int, period) or math.inf
            flags = [(layer + self.shift) % period != 0 for layer in layers]
        setattr(config, self.attribute, [self.usual if flag else self.unusual for flag in flags])

    def write(self, config: Config, file: Draft) -> None:
        file.keys[self.name] = [
            kind == self.usual for kind in getattr(config, self.attribute)[: config.num_hidden_layers]
        ]
