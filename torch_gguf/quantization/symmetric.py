"""Q8_0 and Q4_0 in torch, for an install without the native encoders. They round as ggml does, to the same bytes."""

import torch
from torch import Tensor

from torch_gguf.formats import Format


def _q8_0(values: Tensor) -> dict[str, Tensor]:
    scale = values.abs().amax(1, keepdim=True) / 127
    steps = _in_steps(values, scale)
    codes = steps.trunc() + (2 * steps.frac()).trunc()  # halves round away from zero
    return {"d": scale.half(), "qs": codes.to(torch.int8)}


def _q4_0(values: Tensor) -> dict[str, Tensor]:
    # The codes run from -8 to 7, so the scale takes the sign that puts the largest value at -8.
    scale = values.gather(1, values.abs().argmax(1, keepdim=True)) / -8
    low, high = (_in_steps(values, scale) + 8.5).clamp(max=15).to(torch.uint8).chunk(2, 1)
    return {"d": scale.half(), "qs": low | high << 4}


def _in_steps(values: Tensor, scale: Tensor) -> Tensor:
    return values * scale.reciprocal().nan_to_num(posinf=0, neginf=0)


# Each takes float32 `[blocks, block_size]` and returns the format's fields.
FIELDS = {"Q4_0": _q4_0, "Q8_0": _q8_0}


def encode(values: Tensor, format: Format) -> Tensor:
    fields = FIELDS[format.name](values.view(-1, format.block_size))
    return torch.cat([fields[name].view(torch.uint8) for name in format.fields], 1).view(len(values), -1)
