"""Presets: which format each of a model's tensors gets."""

from collections.abc import Sequence

from torch_gguf.formats import FORMATS, PLAIN_TYPES, Format, PlainType

FILE_TYPES = {"Q8_0": 7, "Q4_0": 2}  # each preset's value of general.file_type


def choose_format(preset: str, shape: Sequence[int], *, is_head: bool) -> Format | PlainType:
    if len(shape) < 2:
        return PLAIN_TYPES["F32"]
    format = FORMATS["Q8_0" if is_head else preset]  # errors in the head go straight into the logits
    return PLAIN_TYPES["F16"] if shape[-1] % format.block_size else format
