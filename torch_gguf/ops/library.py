"""The `torch_gguf::` namespace, and what all of its operators share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

Shape = Sequence[int]
library = torch.library.Library("torch_gguf", "DEF")
KERNELS: dict[Any, Callable[..., Any]] = {}  # by operator, for a recording that wants the calls inside one


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Registers an operator with its kernel, and with the `fake` that gives compilers the shape of its result."""
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"torch_gguf::{name}", fake, lib=library)
    KERNELS[op := getattr(torch.ops.torch_gguf, name).default] = kernel
    return op


def readable(tensor: Tensor) -> Tensor:
    """`tensor` as a kernel can read it.

    Contiguous, and with all its bytes behind its address. FSDP frees a storage while its tensors live on.
    """
    tensor = tensor.contiguous()
    if tensor.is_cpu or tensor.is_cuda or tensor.is_mps:  # elsewhere no kernel of ours takes an address
        storage = tensor.untyped_storage()
        if not (start := storage.data_ptr()) or tensor.data_ptr() + tensor.nbytes > start + storage.nbytes():
            raise RuntimeError(f"the memory of a {tensor.dtype} {list(tensor.shape)} is freed or was never allocated")
    return tensor
