"""Presets: which format each of a model's tensors gets."""

import re
from collections.abc import Sequence

from torch_gguf.formats import FORMATS, PLAIN_TYPES, Format, PlainType

FILE_TYPES = {"Q8_0": 7, "Q4_0": 2}  # each preset's value of general.file_type

# Small matrices that llama.cpp reads only as floats, or whose rounding would send tokens to other experts.
_UNROUNDED = re.compile(r"bias$|_norm\.|ffn_gate_inp|position_embd|token_types|attn_rel_b|ssm_(a|d)$|conv1d|conv\.conv")


def choose_format(preset: str, name: str, shape: Sequence[int], *, is_head: bool) -> Format | PlainType:
    if len(shape) < 2 or _UNROUNDED.search(name):
        return PLAIN_TYPES["F32"]
    format = FORMATS["Q8_0" if is_head else preset]  # errors in the head go straight into the logits
    return PLAIN_TYPES["F16"] if shape[-1] % format.block_size else format
