"""The sums over experts that run on our kernels, with the same bits whether or not autograd records them."""

import torch
from torch import Tensor, nn

from torch_gguf.backends.extension import run
from torch_gguf.backends.native_operators.sums import weighted_sum
from torch_gguf.backends.reference_layers import mix
from torch_gguf.backends.selection import kernels_for, layer_kernels
from torch_gguf.ops.dispatch import is_traced, is_transformed


def mixed(outputs: Tensor, weights: Tensor) -> Tensor:
    """Sums each token's expert outputs times the router's weights, on a kernel where there is one."""
    is_plain = not (is_traced() or is_transformed()) and outputs.numel() and _are_plain(outputs, weights)
    kernels = kernels_for(outputs) if is_plain and weights.shape == outputs.shape[:2] else None
    if kernels == "triton" and not outputs.is_meta:
        found = layer_kernels(kernels).mix(outputs.detach(), weights.detach())
    elif kernels == "native" and are_plain_float32(outputs, weights):
        found = outputs.new_empty(len(outputs), outputs.shape[2])
        run(*weighted_sum(found[None], outputs.detach()[None], weights.detach()[None])[0])
    else:
        return mix(outputs, weights)
    return with_values(mix(outputs, weights), found) if is_traced(outputs, weights) else found


def _are_plain(*tensors: Tensor) -> bool:
    return all(type(tensor) in (Tensor, nn.Parameter) for tensor in tensors)


def are_plain_float32(*tensors: Tensor) -> bool:
    return _are_plain(*tensors) and all(tensor.dtype == torch.float32 for tensor in tensors)


def with_values(traced: Tensor, values: Tensor) -> Tensor:
    """Gives a result of torch's the values that a kernel found for it."""
    traced.detach().copy_(values)
    return traced
