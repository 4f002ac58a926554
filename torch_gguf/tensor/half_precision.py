"""F16 and BF16 matrices as packed tensors, so that they stay in a file's map under activations of any dtype."""

import torch
from torch import Tensor

from torch_gguf.formats import HALVES, PLAIN_TYPES
from torch_gguf.tensor.packed import Encoding, GGUFTensor, Precision, wrap

NAMES = {PLAIN_TYPES[name].dtype: name for name in HALVES}


def as_packed(tensor: Tensor, precision: Precision) -> GGUFTensor:
    return wrap(tensor.view(torch.uint8), Encoding(NAMES[tensor.dtype], torch.float32, precision))


def as_plain(tensor: Tensor) -> Tensor:
    """Undoes `as_packed`, without a copy. Any other tensor stays as it is."""
    if not isinstance(tensor, GGUFTensor) or tensor.format.name not in HALVES:
        return tensor
    values = tensor.blocks.view(PLAIN_TYPES[tensor.format.name].dtype)
    return values.mT if tensor._encoding.transposed else values.view(tensor.shape)
