"""The sums over experts that run on the CPU kernels, with the same bits whether or not autograd records them."""

import torch
from torch import Tensor, nn

from torch_gguf.backends.extension import run
from torch_gguf.backends.native_operators.sums import weighted_sum
from torch_gguf.backends.selection import is_native
from torch_gguf.ops.dispatch import is_traced, is_transformed


def mixed(outputs: Tensor, weights: Tensor) -> Tensor:
    """The sum of `outputs[tokens, slots, width]` over the slots, times `weights[tokens, slots]`."""

    def in_torch() -> Tensor:
        return (outputs * weights.unsqueeze(2)).sum(1)

    is_plain = not (is_traced() or is_transformed()) and are_plain_float32(outputs, weights)
    if not (is_plain and outputs.numel() and is_native(outputs)):
        return in_torch()
    found = outputs.new_empty(len(outputs), outputs.shape[2])
    run(*weighted_sum(found[None], outputs.detach()[None], weights.detach()[None])[0])
    return with_values(in_torch(), found) if is_traced(outputs, weights) else found


def are_plain_float32(*tensors: Tensor) -> bool:
    return all(type(tensor) in (Tensor, nn.Parameter) and tensor.dtype == torch.float32 for tensor in tensors)


def with_values(traced: Tensor, values: Tensor) -> Tensor:
    """Gives a result of torch's the values that a kernel found for it."""
    traced.detach().copy_(values)
    return traced
