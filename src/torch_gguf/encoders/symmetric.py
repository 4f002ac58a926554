"""The formats with one float16 scale for each block and no offset. They round as ggml does, to the same bytes."""

import torch
from torch import Tensor


def encode_q8_0(values: Tensor) -> dict[str, Tensor]:
    scale = values.abs().amax(1, keepdim=True) / 127
    steps = _in_steps(values, scale)
    codes = steps.trunc() + (2 * steps.frac()).trunc()  # halves round away from zero
    return {"d": scale.half(), "qs": codes.to(torch.int8)}


def encode_q4_0(values: Tensor) -> dict[str, Tensor]:
    # The codes run from -8 to 7, so the scale takes the sign that puts the largest value at -8.
    scale = values.gather(1, values.abs().argmax(1, keepdim=True)) / -8
    low, high = (_in_steps(values, scale) + 8.5).clamp(max=15).to(torch.uint8).chunk(2, 1)
    return {"d": scale.half(), "qs": low | high << 4}


def _in_steps(values: Tensor, scale: Tensor) -> Tensor:
    return values * scale.reciprocal().nan_to_num(posinf=0, neginf=0)
