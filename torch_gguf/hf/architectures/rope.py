"""RoPE and its scalings: a file's keys and tensors as transformers' `rope_parameters`, and back.

Everything ends up in the config, so it survives whatever rebuilds or copies the model.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_gguf.errors import GGUFError
from torch_gguf.hf.architectures.settings import Settings

# Each holds one divisor for each frequency.
ROPE_TENSORS = _DIVISORS, _SHORT, _LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"

_ORIGINAL_LENGTH = "rope.scaling.original_context_length"
_YARN_OPTIONS = {
    "attention_factor": ("rope.scaling.yarn_attn_factor", float),
    "beta_fast": ("rope.scaling.yarn_beta_fast", float),
    "beta_slow": ("rope.scaling.yarn_beta_slow", float),
    "truncate": ("rope.scaling.yarn_truncate", bool),
}


def read_rope(settings: Settings, tensors: Mapping[str, Tensor], head_dim: int, context: int) -> dict[str, Any]:
    theta = settings.positive("rope.freq_base", float, 10000.0)
    kind = settings.get("rope.scaling.type", str, "linear")
    old_factor = settings.get("rope.scale_linear", float, 0.0)
    factor = settings.get("rope.scaling.factor", float, old_factor) or 1.0  # zero means unset
    original = settings.get(_ORIGINAL_LENGTH, int, 0) or context
    gain = settings.positive("rope.scaling.attn_factor", float, 1.0)
    divisors = {name: _read_divisors(name, tensors[name], head_dim) for name in ROPE_TENSORS if name in tensors}
    if factor < 0 or original < 0:
        raise GGUFError("the RoPE scaling has a negative factor or context length")

    if kind == "yarn" and not divisors:
        scaling = _read_yarn(settings, factor, original, gain)
    elif kind in ("longrope", "linear") and divisors.keys() == {_SHORT, _LONG}:
        scaling = _longrope(divisors[_SHORT] * factor, divisors[_LONG] * factor, original, context, gain)
    elif kind in ("none", "linear") and divisors.keys() <= {_DIVISORS} and gain == 1:
        factor = factor if kind == "linear" else 1.0
        if divisors:
            each = divisors[_DIVISORS] * factor
            scaling = _fit_llama3(each, theta) or _longrope(each, each, context, context, gain)
        else:
            scaling = {"rope_type": "linear", "factor": factor} if factor != 1 else {"rope_type": "default"}
    else:
        raise GGUFError(
            f"RoPE scaling of type {kind!r:.50} with the tensors {list(divisors)} and an attention factor of {gain} "
            "is incomplete, or beyond what transformers can express"
        )
    return {"rope_theta": theta, **scaling}


def write_rope(parameters: Mapping[str, Any], head_dim: int, context: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Converts `rope_parameters` to a file's keys, without the architecture's prefix, and its tensors."""
    kind, theta = parameters["rope_type"], float(parameters["rope_theta"])
    keys: dict[str, Any] = {"rope.freq_base": theta}
    divisors = {}
    if parameters.get("mscale_all_dim"):
        raise ValueError("a file of this architecture cannot express this mscale_all_dim")
    original = parameters.get("original_max_position_embeddings", context)
    factor = float(parameters.get("factor") or context / original)
    if kind == "linear":
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
    elif kind == "yarn":
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": factor, _ORIGINAL_LENGTH: original}
        options = {name: value for name, value in parameters.items() if name in _YARN_OPTIONS and value is not None}
        keys |= {_YARN_OPTIONS[name][0]: _YARN_OPTIONS[name][1](value) for name, value in options.items()}
        if "attention_factor" in options:  # llama.cpp reads only this form
            keys["rope.scaling.attn_factor"] = options["attention_factor"] / yarn_gain(factor)
    elif kind == "llama3":
        divisors = {_DIVISORS: _llama3_divisors(parameters, _wavelengths(theta, head_dim))}
    elif kind == "longrope":
        default_gain = math.sqrt(1 + math.log(max(factor, 1), original))
        gain = float(parameters.get("attention_factor") or default_gain)
        keys |= {"rope.scaling.type": kind, "rope.scaling.attn_factor": gain, _ORIGINAL_LENGTH: original}
        divisors = {_SHORT: parameters["short_factor"], _LONG: parameters["long_factor"]}
    elif kind != "default":
        raise ValueError(f"GGUF cannot express RoPE scaling of type {kind!r}")
    return keys, {name: torch.tensor(values, dtype=torch.float32) for name, values in divisors.items()}


def _read_divisors(name: str, tensor: Tensor, head_dim: int) -> np.ndarray:
    if tensor.shape != (head_dim // 2,):
        raise GGUFError(f"tensor {name!r} has the shape {tuple(tensor.shape)}, but the heads need ({head_dim // 2},)")
    divisors = np.array(tensor.double().tolist())
    if not (divisors > 0).all():
        raise GGUFError(f"tensor {name!r} holds values that are not positive")
    return divisors


def _read_yarn(settings: Settings, factor: float, original: int, gain: float) -> dict[str, Any]:
    settings.require("rope.scaling.yarn_ext_factor", 1.0)
    yarn: dict[str, Any] = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
    yarn |= {name: settings.get(key, kind) for name, (key, kind) in _YARN_OPTIONS.items() if key in settings}
    if gain != 1:
        yarn.setdefault("attention_factor", gain * yarn_gain(factor))
    return yarn


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    """Returns YaRN's default attention factor."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _longrope(short: np.ndarray, long: np.ndarray, original: int, context: int, gain: float) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
        "original_max_position_embeddings": original,
        "factor": max(context / original, 1.0),
        "attention_factor": gain,
    }


def _wavelengths(theta: float, head_dim: int) -> np.ndarray:
    return 2 * math.pi * theta ** (np.arange(0, head_dim, 2) / head_dim)


def _llama3_divisors(parameters: Mapping[str, Any], wavelengths: np.ndarray) -> np.ndarray:
    """What Llama 3's scaling divides each frequency by.

    Fast rotations keep their frequency, slow ones are slowed by `factor`, and those between get a blend.
    """
    turns = parameters["original_max_position_embeddings"] / wavelengths
    kept = np.interp(turns, [parameters["low_freq_factor"], parameters["high_freq_factor"]], [0, 1])
    return 1 / (kept + (1 - kept) / parameters["factor"])


def _fit_llama3(divisors: np.ndarray, theta: float) -> dict[str, Any] | None:
    """Recovers Llama 3's scaling from `divisors`, if they fit it. longrope would add a check to every forward."""
    wavelengths, factor = _wavelengths(theta, 2 * len(divisors)), divisors.max()
    blended = (divisors > 1) & (divisors < factor)
    if theta <= 1 or not 1 < factor < math.inf:
        return None
    # The share that is kept rises in a straight line from 0 at `low` turns in the original context to 1 at `high`.
    kept = (factor / divisors - 1) / (factor - 1)
    if blended.sum() > 1:
        slope, intercept = np.polyfit(kept[blended], 1 / wavelengths[blended], 1)
    else:  # In a small head, any line will do that is steep enough to pass between the neighbouring frequencies.
        first = np.argmax(divisors > 1)
        slope = (1 - theta ** (-1 / len(divisors))) / wavelengths[first]
        intercept = 1 / wavelengths[first] - kept[first] * slope
    if slope <= 0 or not 2**-31 < intercept < 1:
        return None
    original, digits = round(1 / intercept), 5 if blended.sum() > 1 else 12
    fitted = {
        "rope_type": "llama3",
        "factor": float(factor),
        "original_max_position_embeddings": original,
        "low_freq_factor": round(float(original * intercept), digits),
        "high_freq_factor": round(float(original * (intercept + slope)), digits),
    }
    return fitted if np.allclose(_llama3_divisors(fitted, wavelengths), divisors, rtol=1e-5, atol=0) else None
