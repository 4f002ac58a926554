"""Kernels, with plain tensors in and out. Each back end is a module that satisfies `Backend`."""

from typing import Protocol

from torch import Tensor, dtype

from torch_gguf.formats import Format

Layer = tuple[Tensor, Tensor | None, Format]  # the blocks, bias and format of a linear layer


class Backend(Protocol):
    """What `ops` asks of a back end.

    `ops` has checked shapes, dtypes and devices and, on the CPU, that every id is in range. Each tensor is contiguous
    and not empty, but `blocks` may start at any address. Floats are float32, bfloat16 or float16, ids are int64, and
    results are new, contiguous and of the input's dtype.
    """

    def dequantize(self, blocks: Tensor, format: Format, dtype: dtype) -> Tensor:
        """`[rows, row_bytes]` to `[rows, columns]`: ggml's float32 values, rounded once to `dtype`."""

    def gather(self, blocks: Tensor, ids: Tensor, format: Format, dtype: dtype) -> Tensor:
        """The rows `ids` (one dimension) of `dequantize`, decoding no others."""

    def linear(self, x: Tensor, blocks: Tensor, bias: Tensor | None, format: Format, fast: bool) -> Tensor:
        """`x @ W.T + bias`, from `[..., columns]` to `[..., rows]`. With `fast`, `x` may be rounded to int8."""

    def linear_backward(self, grad: Tensor, blocks: Tensor, format: Format, fast: bool) -> Tensor:
        """`grad @ W`, from `[tokens, rows]` to `[tokens, columns]`. With `fast`, `grad` may be rounded to int8."""

    def experts(self, x: Tensor, blocks: Tensor, ids: Tensor, format: Format, fast: bool) -> Tensor:
        """`out[t, s] = W[ids[t, s]] @ x[t, s]` for a stack `[experts, rows, row_bytes]`.

        `x` is `[tokens, slots, columns]`, or `[tokens, 1, columns]` when a token's slots share their input.
        """

    def experts_backward(self, grad: Tensor, blocks: Tensor, ids: Tensor, format: Format, fast: bool) -> Tensor:
        """`out[t, s] = grad[t, s] @ W[ids[t, s]]`, from `[tokens, slots, rows]` to `[tokens, slots, columns]`."""
