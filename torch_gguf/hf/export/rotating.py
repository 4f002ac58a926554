"""Puts the tensors of a file that is being written in its rotated basis, or back in the true one."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_gguf.hf.architectures.settings import Settings
from torch_gguf.hf.architectures.table import generalize
from torch_gguf.hf.export.tensors import Source, rebased, rotation_of
from torch_gguf.hf.loading import rotation
from torch_gguf.hf.loading.rotation import EMBEDDING, HEAD, PREFIX, Rotation
from torch_gguf.hf.source_file import SourceFile
from torch_gguf.tensor import GGUFTensor

WARNING = (
    "the file is rotated. A reader that does not know the keys prism.hadamard.*, such as an older llama.cpp, loads it "
    "without an error and gives nonsense."
)
_SMALLEST_BLOCK = 32  # A matrix whose rows are no multiple of it cannot be quantized, and so gains nothing.
_LARGEST_BLOCK = 1024  # the values of one Triton program, and what the CPU kernel keeps in its first cache


def with_rotation(
    metadata: dict[str, Any], sources: Mapping[str, Source], source_file: SourceFile, rotate: bool | None
) -> tuple[dict[str, Any], dict[str, Source]]:
    """Rotates a file's tensors or undoes that, and updates its keys. With None, follows the source file."""
    own = rotation_of(source_file)
    chosen = Rotation() if rotate is False else new_rotation(metadata, sources) if rotate and not own.names else own
    bases = chosen.bases(sources)
    if not rotate:  # What has been quantized in the true basis since is not quantized again unasked.
        kept = {name for name, each in sources.items() if each.basis is None and isinstance(each.like, GGUFTensor)}
        bases = {name: basis for name, basis in bases.items() if name not in kept}
    bases = bases if bases.keys() - {EMBEDDING} else {}  # llama.cpp takes no file in which only that is rotated.

    is_tied = EMBEDDING in bases and HEAD not in sources
    if bases.keys() != set(own.names) or is_tied != own.is_tied:
        others = {key: value for key, value in metadata.items() if not key.startswith(PREFIX)}
        metadata = others | chosen._replace(names=tuple(bases), is_tied=is_tied).keys()
    return metadata, {name: rebased(source, bases.get(name)) for name, source in sources.items()}


def rebased_importance(
    importance: Mapping[str, Tensor], sources: Mapping[str, Source], source_file: SourceFile
) -> dict[str, Tensor]:
    """Converts an importance from the basis of the model's file to that of `sources`.

    Each column of a block takes an equal share of every other's input, so all that carries over is the block's mean.
    """
    measured_in, moved = rotation_of(source_file).bases(sources), dict(importance)
    for name, values in importance.items():
        if (old := measured_in.get(name)) == (new := sources[name].basis):
            continue
        if old:
            values = _block_means(values, old.block)[..., old.column_order(values.shape[-1]).argsort()]
        moved[name] = _block_means(values[..., new.column_order(values.shape[-1])], new.block) if new else values
    return moved


def _block_means(values: Tensor, block: int) -> Tensor:
    return values.unflatten(-1, (-1, block)).mean(-1).repeat_interleave(block, -1)


def new_rotation(metadata: Mapping[str, Any], sources: Mapping[str, Source | Tensor]) -> Rotation:
    """Plans to rotate every matrix for which llama.cpp allows it, in the largest blocks that fit them all."""
    if (architecture := metadata["general.architecture"]) not in rotation.ARCHITECTURES:
        raise ValueError(
            f"llama.cpp refuses a rotated {architecture} file, and runs only {', '.join(rotation.ARCHITECTURES)} so; "
            "write this model without rotating it"
        )
    keys = Settings(metadata, f"{architecture}.")
    # llama.cpp may not load the prediction layers at all, and then misses their rotated tensors.
    layers = keys.get("block_count", int) - (predicting := keys.get("nextn_predict_layers", int, 0))
    names = [name for name in sources if rotation.ROTATABLE.fullmatch(name) and (generalize(name)[1] or 0) < layers]
    if HEAD not in sources and not predicting:  # An embedding alone gains little, and could then take no adapter.
        names.append(EMBEDDING)
    widths = {name: width for name in names if not (width := sources[name].shape[-1]) % _SMALLEST_BLOCK}
    if not widths.keys() - {EMBEDDING}:
        raise ValueError(f"this model cannot be rotated, since none of its widths is a multiple of {_SMALLEST_BLOCK}")
    signs = {width: _signs(width) for width in sorted(set(widths.values()))}
    heads = rotation.read_heads(keys) if architecture in ("qwen35", "qwen35moe") else None  # as converters have it
    return Rotation(tuple(widths), math.gcd(_LARGEST_BLOCK, *widths.values()), signs, heads, EMBEDDING in widths)


def _signs(width: int) -> tuple[int, ...]:
    """Draws random signs. They are the same in every run, so that a calibration can resume."""
    bits = torch.randint(2, (width,), generator=torch.Generator().manual_seed(width), device="cpu")
    return tuple((2 * bits - 1).tolist())
