"""Presets: which format each of a model's tensors gets. The names and the mixes are llama.cpp's."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch_gguf.formats import FORMATS, PLAIN_TYPES, Format, PlainType


class Preset(NamedTuple):
    file_type: int  # the value of general.file_type
    usual: str  # the format of most matrices


PRESETS = {
    "Q8_0": Preset(7, "Q8_0"),
    "Q6_K": Preset(18, "Q6_K"),
    "Q5_K_M": Preset(17, "Q5_K"),
    "Q4_K_M": Preset(15, "Q4_K"),
    "Q4_K_S": Preset(14, "Q4_K"),
    "Q4_0": Preset(2, "Q4_0"),
    "Q3_K_M": Preset(12, "Q3_K"),
    "Q2_K": Preset(10, "Q2_K"),
    "IQ4_XS": Preset(30, "IQ4_XS"),
    "IQ3_M": Preset(27, "IQ3_S"),
    "IQ2_M": Preset(29, "IQ2_S"),
    "BF16": Preset(32, "BF16"),
    "F16": Preset(1, "F16"),
}
# The `general.file_type` of a file that is mostly in one format.
FILE_TYPES = {
    "F32": 0,
    "F16": 1,
    "BF16": 32,
    "Q4_0": 2,
    "Q4_1": 3,
    "Q8_0": 7,
    "Q5_0": 8,
    "Q5_1": 9,
    "Q1_0": 40,
    "Q2_0": 41,
}
FILE_TYPES |= {"Q2_K": 10, "Q3_K": 11, "Q4_K": 14, "Q5_K": 16, "Q6_K": 18, "TQ1_0": 36, "TQ2_0": 37, "MXFP4": 38}
FILE_TYPES |= {"IQ2_XXS": 19, "IQ2_XS": 20, "IQ3_XXS": 23, "IQ1_S": 24, "IQ4_NL": 25, "IQ3_S": 26, "IQ2_S": 28}
FILE_TYPES |= {"IQ4_XS": 30, "IQ1_M": 31, "NVFP4": 39}
TYPES: dict[str, Format | PlainType] = {**FORMATS, **{name: PLAIN_TYPES[name] for name in ("F32", "F16", "BF16")}}

# For rows that are no multiple of 256: blocks of 32, and at least as many bits.
_FALLBACKS = {"Q6_K": "Q8_0", "Q5_K": "Q5_1", "Q4_K": "Q5_0", "Q3_K": "Q4_0", "Q2_K": "Q4_0"}
_FALLBACKS |= {name: "IQ4_NL" for name in FORMATS if name.startswith("IQ")}
_FALLBACKS |= dict.fromkeys(("TQ1_0", "TQ2_0"), "Q4_0")

# Small matrices that llama.cpp reads only as floats, or whose rounding would send tokens to other experts.
_FLOATS = re.compile(
    r"_norm\.|ffn_gate_inp|ffn_gate_tid2eid|position_embd|token_types|attn_rel_b|conv1d|conv\.(conv|weight)|altup|laurel"
    r"|^cls\.|_(ape|fn|query|clip)\.|_ctrl_"
)
_VALUES = re.compile(r"attn_(v|qkv|qkv_gate|kv_b)\.weight")


class Traits(NamedTuple):
    """What a mix depends on, besides the tensors."""

    architecture: str
    layers: int
    queries_per_key: int
    experts: int
    has_importance: bool


def is_quantizable(name: str, shape: Sequence[int]) -> bool:
    """Whether a preset quantizes this tensor. The rest stay float32."""
    return name.endswith(".weight") and sum(size > 1 for size in shape) > 1 and not _FLOATS.search(name)


def choose_formats(preset: str, shapes: Mapping[str, Sequence[int]], model: Traits) -> dict[str, Format | PlainType]:
    """The format of each matrix that the preset quantizes."""
    names = [name for name in shapes if is_quantizable(name, shapes[name]) and "per_layer_model_proj" not in name]
    values = sorted(filter(_VALUES.search, names), key=_layer_of)
    usual, chosen = PRESETS[preset].usual, {}
    for name in names:
        is_embedding = name.endswith("token_embd.weight")
        if usual in PLAIN_TYPES or preset == "Q8_0":
            format = usual
        elif name == "output.weight" or (is_embedding and "output.weight" not in shapes):
            format = _head(preset, model, shapes[name][-1])
        elif is_embedding:
            format = "IQ3_S" if preset == "IQ2_M" else usual
        elif name in values:
            format = _values(preset, model, values.index(name), len(values))
        elif "ffn_down" in name:
            format = _down(preset, model, _layer_of(name))
        elif "attn_output" in name:
            format = _attention_output(preset, model)
        elif "attn_k." in name and model.experts == 8:
            format = "Q4_K" if preset == "IQ2_M" else "Q8_0"
        else:
            format = usual
        chosen[name] = fitting_format(format, shapes[name][-1])
    return chosen


def fitting_format(format: str, columns: int) -> Format | PlainType:
    candidates = (TYPES[name] for name in (format, _FALLBACKS.get(format, "F16"), "F16"))
    return next(each for each in candidates if isinstance(each, PlainType) or not columns % each.block_size)


def _layer_of(name: str) -> int:
    return int(found[1]) if (found := re.search(r"blk\.(\d+)\.", name)) else 0


def _is_sensitive(index: int, count: int) -> bool:
    """Whether a layer gets more bits. The first and the last eighth, and every third between them."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2


def _head(preset: str, model: Traits, columns: int) -> str:
    """The format of the output head. Its errors go straight into the logits."""
    if model.architecture == "falcon" or columns % FORMATS[PRESETS[preset].usual].block_size:
        return "Q8_0"
    return "Q5_K" if preset == "IQ2_M" else "Q6_K"


def _values(preset: str, model: Traits, index: int, count: int) -> str:
    """The format of a value projection.

    Where many heads or experts share them, they are small beside the rest, and more bits cost little.
    """
    is_small = model.queries_per_key >= 4
    if preset == "IQ2_M":
        return "Q4_K" if is_small or model.experts >= 4 else "IQ3_S"
    if model.experts == 8:
        return "Q8_0"
    format = {
        "Q5_K_M": "Q6_K" if _is_sensitive(index, count) else "Q5_K",
        "Q4_K_M": "Q6_K" if _is_sensitive(index, count) else "Q4_K",
        "Q4_K_S": "Q5_K" if index < 4 else "Q4_K",
        "Q3_K_M": "Q5_K" if index < 2 else "Q4_K",
        "Q2_K": "Q4_K" if is_small else "Q3_K",
        "IQ4_XS": "Q5_K" if is_small else "IQ4_XS",
        "IQ3_M": "Q4_K",
    }.get(preset, PRESETS[preset].usual)
    is_70b = model.architecture in ("llama", "qwen2") and model.layers == 80 and model.queries_per_key > 1
    return "Q5_K" if is_70b and format in ("Q3_K", "Q4_K") else format


def _down(preset: str, model: Traits, layer: int) -> str:
    first, early, sensitive = layer < model.layers // 16, layer < model.layers // 8, _is_sensitive(layer, model.layers)
    raised = {
        "Q5_K_M": sensitive and "Q6_K",
        "Q4_K_M": sensitive and "Q6_K",
        "Q4_K_S": early and "Q5_K",
        "Q4_0": early and model.has_importance and "Q4_1",
        "Q3_K_M": "Q5_K" if first else "Q4_K",
        "Q2_K": "Q3_K",
        "IQ4_XS": early and not model.has_importance and "Q5_K",
        "IQ3_M": (early or (sensitive and model.experts == 8)) and "Q4_K",
        "IQ2_M": early and "IQ3_S",
    }
    if model.architecture == "falcon":
        raised |= {
            "Q4_K_M": "Q6_K" if first else sensitive and "Q5_K",
            "Q4_K_S": False,
            "Q3_K_M": "Q5_K" if first else sensitive and "Q4_K",
        }
    return str(raised.get(preset) or PRESETS[preset].usual)


def _attention_output(preset: str, model: Traits) -> str:
    usual = PRESETS[preset].usual
    if model.experts == 8 and preset not in ("Q6_K", "Q4_0"):
        return "Q5_K"
    raised = {} if model.architecture == "falcon" else {"Q3_K_M": "Q4_K", "Q2_K": "Q3_K", "IQ3_M": "Q4_K"}
    return "IQ3_S" if preset == "IQ2_M" else raised.get(preset, usual)
