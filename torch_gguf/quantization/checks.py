"""What the encoders refuse."""

import torch
from torch import Tensor

from torch_gguf.formats import Format

_HALF = 65504.0

# The largest magnitude that each format holds with either sign: its largest scale, times multiplier, times code.
LARGEST = {
    "Q1_0": _HALF,
    "Q2_0": _HALF * 2,
    "Q4_0": _HALF * 8,
    "Q4_1": _HALF,  # the offset
    "Q5_0": _HALF * 16,
    "Q5_1": _HALF,
    "Q8_0": _HALF * 127,
    "Q8_1": 2000.0,  # the sum of 32 rounded values is a float16
    "Q2_K": _HALF * 15,
    "Q3_K": _HALF * 32 * 4,
    "Q4_K": _HALF * 63,
    "Q5_K": _HALF * 63,
    "Q6_K": _HALF * 128 * 32,
    "Q8_K": 2.0**127,
    "IQ1_S": _HALF * 15 * 9 / 8,
    "IQ1_M": _HALF * 15 * 9 / 8,
    "IQ2_XXS": _HALF * 31 / 8 * 43,
    "IQ2_XS": _HALF * 31 / 8 * 43,
    "IQ2_S": _HALF * 31 / 8 * 43,
    "IQ3_XXS": _HALF * 31 / 4 * 62,
    "IQ3_S": _HALF * 31 * 15,
    "IQ4_NL": _HALF * 127,
    "IQ4_XS": _HALF * 32 * 127,
    "TQ1_0": _HALF,
    "TQ2_0": _HALF,
    "MXFP4": 2.0**124 * 12,
    "NVFP4": 224.0 * 12,
}


def check_range(values: Tensor, source: Tensor, format: Format) -> None:
    """Raises if a value is not finite, or too large for the format.

    `values` is `source` as float32, which may have overflowed.
    """
    low, high = map(float, values.aminmax())
    limit = LARGEST[format.name]
    if -limit <= low and high <= limit:
        return
    largest = source.double().abs().max()
    if not largest.isfinite():
        raise ValueError(f"cannot encode {'NaN' if largest.isnan() else 'infinity'} as {format.name}")
    raise ValueError(f"a value of {largest:.3g} is too large for {format.name}'s scales, which reach {limit:.3g}")


def checked_importance(importance: Tensor, shape: torch.Size) -> Tensor:
    """Checks and normalizes an importance. As contiguous float32 on the CPU, with at most 1 in each row."""
    allowed = [[shape[-1]], [shape[0], shape[-1]]] if len(shape) == 3 else [[shape[-1]]]
    if list(importance.shape) not in allowed:
        raise ValueError(
            f"the importance of a {list(shape)} tensor must have the shape {' or '.join(map(str, allowed))}, "
            f"not {list(importance.shape)}"
        )
    importance = importance.cpu().double()
    if not importance.isfinite().all():
        raise ValueError("the importance holds NaN or infinity")
    if (importance < 0).any():
        raise ValueError("the importance holds a negative number")
    return (importance / importance.amax(-1, keepdim=True)).nan_to_num().float().contiguous()
