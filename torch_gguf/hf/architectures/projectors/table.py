"""What describes a projector: the second file of a model that sees or hears, which holds its towers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

from torch_gguf.hf.architectures.keys import Draft, Setting
from torch_gguf.hf.architectures.settings import Contents, Settings
from torch_gguf.hf.architectures.table import Architecture, Table
from torch_gguf.hf.architectures.transforms import Config

ARCHITECTURE = "clip"  # the general.architecture of every projector
PREFIXES = ("v.", "a.", "mm.")  # of its tensors
PIXEL_LIMITS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # Qwen's older names for a `size`


@dataclass(frozen=True)
class Recorded:
    """An argument of the image processor, and the key that records it in a file."""

    key: str
    default: int | float
    spellings: Mapping[int, str] | None = None  # the key's, by the argument's values
    is_one: Callable[[Mapping[str, Any]], bool] = lambda images: False  # whatever these settings give for it

    def read(self, file: Settings) -> Any:
        if self.spellings is None:
            return file.positive(self.key, type(self.default), self.default)
        values = {spelling: value for value, spelling in self.spellings.items()}
        if (spelled := file.get(self.key, str, self.spellings[int(self.default)])) not in values:
            raise file.error(self.key, f"is {spelled!r:.50}, and only {', '.join(values)} are known")
        return values[spelled]

    def stored(self, name: str, images: Mapping[str, Any], own: Any) -> Any:
        """Returns the key's value for a processor's settings, or if they lack it `own`, from the model's file."""
        if (value := 1 if self.is_one(images) else images.get(name)) is None and own is not None:
            return own
        value = type(self.default)(self.default if value is None else value)
        if self.spellings is not None and value not in self.spellings:
            raise ValueError(f"GGUF cannot express the image processor's {name}={value}")
        return value if self.spellings is None else self.spellings[int(value)]


@dataclass(frozen=True)
class Preprocessing:
    """How to set up a family's stock processor. Its functions take the model's config."""

    processor: str  # classes in transformers
    image_processor: str
    colors: tuple[list[float], list[float]]  # the mean and the standard deviation, for a file without them
    # The entries of the image processor's `size` that a key may hold, each with its value for a file without it.
    limits: Mapping[str, tuple[str, Callable[[Config], int]]] = field(default_factory=dict)
    recorded: Mapping[str, Recorded] = field(default_factory=dict)
    for_images: Callable[[Config], dict[str, Any]] = lambda config: {}  # the image processor's other arguments
    arguments: Callable[[Config], dict[str, Any]] = lambda config: {}  # the processor's own
    video_processor: str | None = None
    for_videos: Callable[[Config], dict[str, Any]] = lambda config: {}
    feature_extractor: str | None = None


@dataclass(frozen=True)
class Projector:
    types: Mapping[str, str]  # llama.cpp's name for it, under "vision", and under "audio" if the family can hear
    model_class: str  # in transformers
    text: tuple[str, ...]  # the architectures that it goes with
    settings: tuple[Setting, ...]
    modules: Callable[[Config], Table]
    # The tokens that mark media, by the names that a tokenizer has for them. The config takes their ids.
    tokens: Mapping[str, str]
    preprocessing: Preprocessing
    text_config: Callable[[Config], Any] = lambda text: text  # where the class has a text config of its own
    text_path: str = "model.language_model"
    # Tokens that are never looked up, and that a vocabulary may therefore lack.
    placeholders: tuple[str, ...] = ()
    # As in `Architecture`.
    applies: Callable[[Contents], bool] = lambda file: True
    suits: Callable[[Config], bool] = lambda config: True
    adjust: Callable[[Any], None] = lambda model: None
    # Tensors that copy a token's embedding, for llama.cpp.
    embedded: Mapping[str, str] = field(default_factory=dict)
    # What llama.cpp needs among the text model's keys to join it with this projector.
    text_keys: Callable[[Config], Mapping[str, Any]] = lambda config: {}
    also_saves: tuple[str, ...] = ()  # classes that compute the same under the same names
    since: str = "5.17"

    @property
    def name(self) -> str:
        return self.types["vision"]

    def joined(self, text: Architecture, config: Config) -> Architecture:
        """Returns the architecture of the whole model: the text model's with this projector's."""
        inner = {
            self.text_path + name.removeprefix("model") if name.startswith("model.") else name: entry
            for name, entry in text.modules.items()
        }

        def adjust(model: Any) -> None:
            if text.adjusts_any_class:
                text.adjust(model)
            self.adjust(model)

        return replace(
            text,
            model_class=self.model_class,
            modules={**(text.modules if text.other_configs else inner), **self.modules(config)},
            adjust=adjust,
            spare=(*text.spare, *self.embedded),
        )


class Within:
    """Applies settings to a nested config, such as `vision_config`. With a `sign`, only if that tensor exists."""

    def __init__(self, attribute: str, *settings: Setting, sign: str | None = None) -> None:
        self.attribute, self.settings, self.sign = attribute, settings, sign

    def read(self, file: Contents, config: Config) -> None:
        if self.sign is None or file.has(self.sign):
            setattr(config, self.attribute, part := getattr(config, self.attribute, SimpleNamespace()))
            for setting in self.settings:
                setting.read(file, part)

    def write(self, config: Config, file: Draft) -> None:
        if (part := getattr(config, self.attribute)) is not None:
            for setting in self.settings:
                setting.write(part, file)
