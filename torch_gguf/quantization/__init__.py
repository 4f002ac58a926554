"""Dense tensors to `GGUFTensor`s."""

from torch import Tensor

from torch_gguf import ops
from torch_gguf.formats import Format, get_format
from torch_gguf.quantization.encoding import encode
from torch_gguf.tensor import GGUFTensor


def quantize(dense: Tensor, format: str | Format, importance: Tensor | None = None) -> GGUFTensor:
    """Quantizes a tensor to a block format, with as little squared error as the search finds.

    Args:
        dense: floating-point values `[..., columns]`, where `columns` is a multiple of the format's block size.
        format: a block format, such as "Q4_K".
        importance: the weight of each column's error: `[columns]`, or `[experts, columns]` for a 3-D stack. The mean
            square of the inputs that a column meets is the usual choice.

    Returns:
        A packed tensor of the same shape, device and dtype.

    Raises:
        TypeError: if `dense` is no floating-point tensor.
        ValueError: for an unknown format, a partial block, a value that is not finite or too large for the format, or
            an importance that is negative, not finite or of another shape.
        RuntimeError: if the format needs the native kernels, and they were not built.

    Example:
        >>> tg.quantize(torch.randn(8, 256), "Q4_K").nbytes
        1152
    """
    format = get_format(format)
    if not isinstance(dense, Tensor) or dense.dtype not in ops.FLOAT_DTYPES:
        found = dense.dtype if isinstance(dense, Tensor) else type(dense).__name__
        raise TypeError(f"quantize takes a float32, bfloat16, float16 or float64 tensor, not {found}")
    return GGUFTensor.from_blocks(encode(dense, format, importance), format, dense.dtype)
