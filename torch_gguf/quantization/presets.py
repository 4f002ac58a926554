"""Presets: which format each of a model's tensors gets. The names and the mixes are llama.cpp's."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch_gguf.formats import FORMATS, PLAIN_TYPES, Format, PlainType


class Preset(NamedTuple):
    file_type: int  # the value of general.file_type
    usual: str  # the format of most matrices


PRESETS = {
    "F32": Preset(0, "F32"),
    "BF16": Preset(32, "BF16"),
    "F16": Preset(1, "F16"),
    "Q8_0": Preset(7, "Q8_0"),
    "Q6_K": Preset(18, "Q6_K"),
    "Q5_1": Preset(9, "Q5_1"),
    "Q5_K_M": Preset(17, "Q5_K"),
    "Q5_K_S": Preset(16, "Q5_K"),
    "Q5_0": Preset(8, "Q5_0"),
    "Q4_1": Preset(3, "Q4_1"),
    "Q4_K_M": Preset(15, "Q4_K"),
    "Q4_K_S": Preset(14, "Q4_K"),
    "Q4_0": Preset(2, "Q4_0"),
    "IQ4_NL": Preset(25, "IQ4_NL"),
    "IQ4_XS": Preset(30, "IQ4_XS"),
    "MXFP4_MOE": Preset(38, "MXFP4"),
    "Q3_K_L": Preset(13, "Q3_K"),
    "Q3_K_M": Preset(12, "Q3_K"),
    "Q3_K_S": Preset(11, "Q3_K"),
    "IQ3_M": Preset(27, "IQ3_S"),
    "IQ3_S": Preset(26, "IQ3_S"),
    "IQ3_XS": Preset(22, "IQ3_S"),
    "IQ3_XXS": Preset(23, "IQ3_XXS"),
    "Q2_K": Preset(10, "Q2_K"),
    "Q2_K_S": Preset(21, "Q2_K"),
    "IQ2_M": Preset(29, "IQ2_S"),
    "IQ2_S": Preset(28, "IQ2_XS"),
    "IQ2_XS": Preset(20, "IQ2_XS"),
    "IQ2_XXS": Preset(19, "IQ2_XXS"),
    "Q2_0": Preset(41, "Q2_0"),
    "TQ2_0": Preset(37, "TQ2_0"),
    "IQ1_M": Preset(31, "IQ1_M"),
    "TQ1_0": Preset(36, "TQ1_0"),
    "IQ1_S": Preset(24, "IQ1_S"),
    "Q1_0": Preset(40, "Q1_0"),
}
EFFORTS = ("quick", "high", "max")
ALIASES = {"Q5_K": "Q5_K_M", "Q4_K": "Q4_K_M", "Q3_K": "Q3_K_M", "COPY": None}
# The smallest presets have rules of their own, which raise a few tensors to one format.
_RAISED = {"IQ2_M": "IQ3_S", "IQ2_S": "IQ3_S"} | dict.fromkeys(("IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"), "Q2_K")
_EMBEDDINGS = _RAISED | {"IQ3_XXS": "IQ3_S"} | dict.fromkeys(("TQ1_0", "TQ2_0", "Q2_0"), "Q4_K")
_NARROWER = {"IQ3_XS": "IQ3_XXS", "IQ3_XXS": "IQ2_S"}  # for queries and keys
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
_FALLBACKS |= dict.fromkeys(("TQ1_0", "TQ2_0", "Q2_0"), "Q4_0")

# Small matrices that llama.cpp reads only as floats, or whose rounding would send tokens to other experts.
_FLOATS = re.compile(
    r"_norm\.|ffn_gate_inp|ffn_gate_tid2eid|position_embd|token_types|attn_rel_b|conv1d|conv\.(conv|weight)|altup|laurel"
    r"|^cls\.|_(ape|fn|query|clip)\.|_ctrl_|indexer\.[qk]_proj"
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


def matrices_among(shapes: Mapping[str, Sequence[int]]) -> list[str]:
    """The tensors that a mix gives a format."""
    return [name for name in shapes if is_quantizable(name, shapes[name]) and "per_layer_model_proj" not in name]


def choose_formats(preset: str, shapes: Mapping[str, Sequence[int]], model: Traits) -> dict[str, Format | PlainType]:
    """The format of each matrix that the preset quantizes."""
    names = matrices_among(shapes)
    values = sorted(filter(_VALUES.search, names), key=_layer_of)
    usual, chosen = PRESETS[preset].usual, {}
    for name in names:
        is_embedding = name.endswith("token_embd.weight")
        if usual in PLAIN_TYPES or preset == "Q8_0":
            format = usual
        elif model.architecture == "glm5-next" and re.search(r"attn_q_[ab]|nextn\.eh_proj", name):
            format = "Q8_0"
        elif preset == "MXFP4_MOE":
            format = usual if "_exps." in name else "Q8_0"
        elif name == "output.weight" or (is_embedding and "output.weight" not in shapes):
            format = _head(preset, model, shapes[name][-1])
        elif is_embedding:
            format = _EMBEDDINGS.get(preset, usual)
        elif name in values:
            format = _values(preset, model, values.index(name), len(values))
        elif "ffn_down" in name:
            format = _down(preset, model, _layer_of(name))
        elif "attn_output" in name:
            format = _attention_output(preset, model)
        elif "attn_k." in name and model.experts == 8:
            format = "Q4_K" if preset in _RAISED else "Q8_0"
        elif "attn_k." in name or "attn_q." in name:
            format = _NARROWER.get(preset, usual)
        elif preset == "IQ3_XS" and ("ffn_gate" in name or "ffn_up" in name):
            format = "IQ3_XXS" if model.layers // 8 <= _layer_of(name) < 7 * model.layers // 8 else usual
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
    return "Q5_K" if preset in (*_RAISED, "IQ3_XXS") else "Q6_K"


def _values(preset: str, model: Traits, index: int, count: int) -> str:
    """The format of a value projection.

    Where many heads or experts share them, they are small beside the rest, and more bits cost little.
    """
    is_small = model.queries_per_key >= 4
    if preset in _RAISED:
        return "Q4_K" if is_small or model.experts >= 4 else _RAISED[preset]
    if model.experts == 8:
        return "Q8_0"
    format = {
        "Q5_K_M": "Q6_K" if _is_sensitive(index, count) else "Q5_K",
        "Q4_K_M": "Q6_K" if _is_sensitive(index, count) else "Q4_K",
        "Q4_K_S": "Q5_K" if index < 4 else "Q4_K",
        "Q3_K_M": "Q5_K" if index < 2 else "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q2_K": "Q3_K",
        "IQ3_M": "Q4_K",
        "IQ3_XXS": "IQ3_XXS" if model.has_importance else "IQ3_S",
    }.get(preset, PRESETS[preset].usual)
    if is_small and preset in ("Q2_K", "Q2_K_S", "IQ3_XXS", "IQ3_XS", "IQ3_S", "IQ4_NL", "IQ4_XS"):
        format = "Q5_K" if preset.startswith("IQ4") else "Q4_K"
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
        "Q5_0": early and model.has_importance and "Q5_1",
        "IQ4_NL": early and not model.has_importance and "Q5_K",
        "Q3_K_L": "Q5_K",
        "Q2_K_S": early and "Q4_K",
        "IQ3_XXS": not model.has_importance and ("Q4_K" if early else "Q3_K"),
        **{name: early and format for name, format in _RAISED.items()},
    }
    if model.architecture == "falcon":
        raised |= {
            "Q4_K_M": "Q6_K" if first else sensitive and "Q5_K",
            "Q4_K_S": False,
            "Q3_K_L": "Q4_K",
            "Q3_K_M": "Q5_K" if first else sensitive and "Q4_K",
        }
    return str(raised.get(preset) or PRESETS[preset].usual)


def _attention_output(preset: str, model: Traits) -> str:
    usual = PRESETS[preset].usual
    if model.experts == 8:
        stays = ("Q6_K", "Q3_K_L", "Q2_K_S", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "Q2_0", "Q1_0", "TQ2_0", "TQ1_0")
        return usual if preset in stays else "Q5_K"
    raised = {"IQ2_M": "IQ3_S", "IQ2_S": "IQ3_S", "IQ1_M": "IQ2_XXS", "IQ1_S": "IQ2_XXS", "Q3_K_L": "Q4_K"}
    if model.architecture != "falcon":
        raised |= {"Q3_K_L": "Q5_K", "Q3_K_M": "Q4_K", "Q2_K": "Q3_K", "IQ3_M": "Q4_K", "IQ3_XXS": "IQ3_S"}
    return raised.get(preset, usual)
