"""`GGUFTensor`, and how each torch operation treats it."""

from torch_gguf.tensor import matmul, movement  # noqa: F401  (importing them registers their handlers)
from torch_gguf.tensor.packed import GGUFTensor

__all__ = ["GGUFTensor"]
