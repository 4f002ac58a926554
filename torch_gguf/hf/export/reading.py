"""The first step of an export: a model in memory, a checkpoint or a GGUF file as an `Input`, any adapter merged."""

import contextlib
import copy
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from transformers import PreTrainedModel, PreTrainedTokenizerFast, ProcessorMixin

from torch_gguf.errors import GGUFError
from torch_gguf.file import GGUFFile
from torch_gguf.file.reader import shard_names
from torch_gguf.hf.architectures.dialects.ollama import OTHER_PARTS
from torch_gguf.hf.architectures.dialects.projectors import holds_towers
from torch_gguf.hf.architectures.projectors import projector_of_config
from torch_gguf.hf.export.checkpoint import open_checkpoint
from torch_gguf.hf.export.checkpoint_files import files_of
from torch_gguf.hf.loading.opening import table_of
from torch_gguf.hf.loading.pipeline import load, open_in_float32, open_projector
from torch_gguf.hf.loading.request import LoadRequest
from torch_gguf.hf.source_file import source_file_of
from torch_gguf.hf.tokenizer.export import checkpoint_tokenizer
from torch_gguf.sources.finding import find_file, names_gguf
from torch_gguf.tensor import GGUFTensor

if TYPE_CHECKING:
    from torch_gguf.hf.adapters.applying import Adapter


class Input(NamedTuple):
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerFast | None = None  # None keeps that of the model's file
    images: Mapping[str, Any] = {}  # the settings of the image processor
    base: PreTrainedModel | None = None  # the model as it was read, if an adapter has been merged since
    formats: Mapping[str, str] = {}  # patterns for the tensors that were trained in a format, which beats any preset
    left_out: Sequence[str] = ()  # the parts of the source that no file holds
    files: Sequence[Path] = ()  # those that the export must not replace

    @property
    def with_towers(self) -> PreTrainedModel:
        """Returns the model that has the towers. That is the base, if an adapter was merged into text alone."""
        return self.model if self.base is None or projector_of_config(self.model.config) else self.base


def read_model(model: PreTrainedModel, tokenizer: Any) -> Input:
    """Reads a model in memory. It may be saved over its own GGUF file, but not over its checkpoint."""
    if not isinstance(model, PreTrainedModel) or any(hasattr(module, "base_layer") for module in model.modules()):
        raise TypeError("save_model takes a transformers model with no adapter; call merge_and_unload() on a PeftModel")
    files = files_of(Path(model.name_or_path)) if model.name_or_path else []
    if not isinstance(tokenizer, ProcessorMixin):
        return Input(model, tokenizer, files=files)
    processor: Any = tokenizer
    own = copy.copy(processor.tokenizer)
    own.chat_template = processor.chat_template or own.chat_template  # which knows images
    return Input(model, own, processor.image_processor.to_dict(), files=files)


def read_source(source: str, lora: Path | None, others: Sequence[Path], scratch: Path) -> Input:
    """Reads the checkpoint or file given to `torch-gguf convert`. `others` are the files that its options name."""
    adapter = None
    if lora is not None:
        from torch_gguf.hf.adapters.applying import open_adapter  # PEFT is optional.

        adapter = open_adapter(lora)
        others = [*others, *(files_of(lora) if lora.is_dir() else [lora])]
    given = _read_gguf(source) if names_gguf(source) else _read_checkpoint(source, scratch)
    given = given._replace(files=[*given.files, *others])
    return given if adapter is None else _with_adapter(given, source, adapter, scratch)


def _read_gguf(source: str) -> Input:
    model, first = load(LoadRequest(source)).model, find_file(source)
    names = GGUFFile(first).tensors
    prefixes = {found[1] for name in names if (found := re.fullmatch(OTHER_PARTS, name))}
    if holds_towers(names):
        try:
            model, prefixes = load(LoadRequest(source, mmproj=True)).model, prefixes & {"mtp"}
        except GGUFError as error:
            warnings.warn(f"only the text model is written, without a projector: {error}", stacklevel=1)
    left_out = [f"the tensors `{prefix}.*`" for prefix in sorted(prefixes)]
    given = Input(model, left_out=left_out, files=[*_shards(first), *_table_beside(source, first)])
    if (tokenizer := _newer_tokenizer(source, first.parent, source_file_of(model).metadata)) is None:
        return given
    beside = [*given.files, *first.parent.glob("tokenizer*.json"), *first.parent.glob("chat_template.*")]
    return given._replace(tokenizer=tokenizer, files=beside)


def _newer_tokenizer(source: str, folder: Path, metadata: Mapping[str, Any]) -> PreTrainedTokenizerFast | None:
    """Loads the tokenizer that a trainer saved beside the file, if the file has none or lacks added tokens."""
    tokens = metadata.get("tokenizer.ggml.tokens")
    if not (folder / "tokenizer.json").is_file() or (tokens and not Path(source).is_dir()):
        return None
    tokenizer = checkpoint_tokenizer(folder)
    added = tokenizer.get_added_vocab().items()
    return tokenizer if not tokens or any(id < len(tokens) and tokens[id] != token for token, id in added) else None


def _shards(file: Path) -> list[Path]:
    return [path for name in shard_names(file.name) if (path := file.with_name(name)).exists()]


def _table_beside(source: str, first: Path) -> list[Path]:
    table = table_of(GGUFFile(first), LoadRequest(source))
    return [table.path] if table else []


def _read_checkpoint(source: str, scratch: Path) -> Input:
    model, tokenizer, left_out, images, files = open_checkpoint(source, scratch)
    is_mxfp4 = any(isinstance(weight, GGUFTensor) for weight in model.parameters())
    formats = {r"_exps\.weight": "MXFP4"} if is_mxfp4 else {}
    return Input(model, tokenizer, images, formats=formats, left_out=left_out, files=files)


def _with_adapter(given: Input, source: str, adapter: "Adapter", scratch: Path) -> Input:
    from torch_gguf.hf.adapters.applying import apply_adapter
    from torch_gguf.hf.adapters.merging import merged
    from torch_gguf.hf.export import save_model

    base: str | Path = source
    if given.tokenizer is not None:  # A checkpoint's weights are offloaded, and only a file's can be replaced singly.
        base = save_model(given.model, scratch / "base.gguf", given.tokenizer, torch_only=True)
    elif adapter.saved and adapter.saved.is_for_multimodal:
        given = _with_projector(given, source)
    tuned = apply_adapter(open_in_float32(base, mmproj=adapter.changes_towers), adapter)
    return given._replace(model=merged(tuned.wrapper, scratch), tokenizer=tuned.tokenizer, base=given.model)


def _with_projector(given: Input, source: str) -> Input:
    """Loads a GGUF model again with its towers, if their file is at hand."""
    with contextlib.suppress(FileNotFoundError, GGUFError):
        files = [*given.files, *_shards(open_projector(LoadRequest(source, mmproj=True))[0].path)]
        return given._replace(model=load(LoadRequest(source, mmproj=True)).model, files=files)
    return given
