"""A projector's file, and the config that it makes together with a text model's."""

import dataclasses
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from transformers import PreTrainedConfig

from torch_gguf.checkpoint.tensors import map_tensors
from torch_gguf.errors import GGUFError, naming
from torch_gguf.file import GGUFFile
from torch_gguf.hf.architectures import model_class_of
from torch_gguf.hf.architectures.dialects.projectors import holds_towers, translate_projector
from torch_gguf.hf.architectures.projectors import projector_of_file
from torch_gguf.hf.architectures.projectors.table import ARCHITECTURE
from torch_gguf.hf.architectures.settings import Contents, Settings
from torch_gguf.hf.loading.config import expressing
from torch_gguf.hf.loading.opening import ModelFile
from torch_gguf.hf.loading.request import LoadRequest
from torch_gguf.hf.source_file import SourceFile, UntouchedTensors
from torch_gguf.hf.tokenizer.vocabulary import PREFIX
from torch_gguf.sources.projectors import find_projector
from torch_gguf.tensor.packed import Precision

_FOR_THE_PROCESSOR = re.compile(r"vision\.(image_|preproc_).*")
_CHANGING_THE_TOWER = re.compile(r"use_.*|.*\.(feature_layer|attention\.|rope\.|wa_|projector\.|expert_).*")
_FOREIGN = "this projector is of another model"


class ProjectorFile:
    """An opened projector, checked against the text model whose metadata is `text`."""

    def __init__(self, path: Path, text: Mapping[str, Any], precision: Precision = "exact") -> None:
        self.path, self.text, self._file = path, text, GGUFFile(path)
        self._text_keys = Settings(text, f"{text['general.architecture']}.")
        with naming(path):
            self.metadata, tensors = translate_projector(
                self._file.metadata, map_tensors(self._file, precision=precision)
            )
            self.contents, self._names = Contents(self.metadata, ARCHITECTURE, tensors), frozenset(tensors)
            self.table = projector_of_file(self.contents, text["general.architecture"])
            self._check_widths()

    def source_file(self) -> SourceFile:
        return SourceFile(self.metadata, self._names, None, UntouchedTensors(self._file, translate_projector))

    def config(self, text: PreTrainedConfig, reads_tokens: bool = True) -> PreTrainedConfig:
        """The config of the whole model, around that of the text model."""
        config_class, text = model_class_of(self.table).config_class, text.get_text_config()
        values = SimpleNamespace(text_config=self._for_images(text))
        with naming(self.path):
            for setting in self.table.settings:
                setting.read(self.contents, values)
            self._check_unread()
            parts = {name: vars(part) for name, part in vars(values).items() if isinstance(part, SimpleNamespace)}
            with expressing(self.table):
                parts["text_config"] = self.table.text_config(values.text_config)
                attributes = vars(values) | parts | {"tie_word_embeddings": text.tie_word_embeddings}
                config = config_class(**attributes, architectures=[self.table.model_class])
        fields = {field.name for field in dataclasses.fields(config)}
        for name, id in self.token_ids().items() if reads_tokens else ():
            config.update(dict.fromkeys(fields & {f"{name}_id", f"{name}_index"}, id))
        return config

    def token_ids(self) -> dict[str, int]:
        """The id of each of the table's tokens. A placeholder that the vocabulary lacks comes after its end.

        For a file with no vocabulary there are none, and the config's class knows the family's.
        """
        if not (vocabulary := Settings(self.text, PREFIX).list_of("tokens", str, [])):
            return {}
        lacking = {name: token for name, token in self.table.tokens.items() if token not in vocabulary}
        if needed := [token for name, token in lacking.items() if name not in self.table.placeholders]:
            raise GGUFError(f"{self.path}: {_FOREIGN}, since this one's vocabulary lacks {needed[0]}")
        whole = [*vocabulary, *lacking.values()]
        return {name: whole.index(token) for name, token in self.table.tokens.items()}

    def _check_widths(self) -> None:
        width = self._text_keys.get("embedding_length", int)
        for modality in ("vision", "audio"):
            if (own := self.contents.optional(f"{modality}.projection_dim", int)) and own != width:
                raise GGUFError(f"{_FOREIGN}: it gives embeddings of {own:,} values, and this one takes {width:,}")
        own = len(self.contents.by_layer("v.deepstack"))
        if own != (taken := self._text_keys.get("n_deepstack_layers", int, own)):
            raise GGUFError(f"{_FOREIGN}: it feeds {own} of the text model's layers, and this one expects {taken}")

    def _for_images(self, text: PreTrainedConfig) -> Any:
        """The text model's config as the multimodal class takes it. Qwen's gains RoPE's sections for images."""
        if self.text["general.architecture"] not in ("qwen2vl", "qwen3vl", "qwen3vlmoe"):
            return text
        values = {name: value for name, value in text.to_dict().items() if name not in ("model_type", "architectures")}
        sections = self._text_keys.list_of("rope.dimension_sections", int)[:3]
        return values | {"rope_parameters": values["rope_parameters"] | {"mrope_section": sections}}

    def _check_unread(self) -> None:
        for key, value in self.contents.unread().items():
            if value and _CHANGING_THE_TOWER.fullmatch(key):
                raise self.contents.error(key, f"is {value!r:.50}, a setting that transformers cannot express")
            if value and not key.startswith("has_") and not _FOR_THE_PROCESSOR.fullmatch(key):
                warnings.warn(f"ignoring the key {self.contents.prefix + key!r:.200}", stacklevel=2)


def open_projector_of(model: ModelFile, request: LoadRequest) -> ProjectorFile:
    """The projector that the request names, or else the model's own: inside its file, or near it."""

    def check(path: Path) -> None:
        ProjectorFile(path, model.metadata).token_ids()

    if request.mmproj is True and holds_towers(model.header.tensors):
        return ProjectorFile(model.header.path, model.metadata, request.precision)
    path = find_projector(request.source, model.header, request.mmproj, request.hub, check)
    return ProjectorFile(path, model.metadata, request.precision)
