"""What a calibration measures, as digests that tell whether kept work is of the same model and text."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from torch_gguf.checkpoint.tensors import map_tensors, stored
from torch_gguf.file import GGUFFile


class Subject(NamedTuple):
    weights: str
    text: str | None
    settings: Mapping[str, str]  # a digest of each key that shapes the model or its tokens


def subject_of(path: Path, text: str | None) -> Subject:
    """Identifies the model in a file, and a text. The model's name, licence and sampling settings do not count."""
    file, weights = GGUFFile(path), hashlib.sha256()
    for name, tensor in sorted(map_tensors(file).items()):
        weights.update(name.encode())
        weights.update(stored(tensor).flatten().view(torch.uint8).numpy().data)
    prefixes = f"{file.metadata['general.architecture']}.", "tokenizer."
    settings = {key: digest_of(json.dumps(value)) for key, value in file.metadata.items() if key.startswith(prefixes)}
    return Subject(weights.hexdigest(), text and digest_of(text), dict(sorted(settings.items())))


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
