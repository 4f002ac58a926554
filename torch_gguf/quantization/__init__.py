"""Dense tensors to `GGUFTensor`s."""

from torch import Tensor

from torch_gguf import ops
from torch_gguf.formats import Format, get_format
from torch_gguf.quantization.encoding import encode
from torch_gguf.tensor import GGUFTensor


def quantize(dense: Tensor, format: str | Format, importance: Tensor | None = None) -> GGUFTensor:
    """Packs `[..., columns]` with as little squared error as the search finds, keeping its shape, device and dtype.

    `importance` weighs each column's error: `[columns]`, or `[experts, columns]` for a 3-D stack. The mean square of
    the inputs that a column meets is the usual choice.
    """
    format = get_format(format)
    if not isinstance(dense, Tensor) or dense.dtype not in ops.FLOAT_DTYPES:
        found = dense.dtype if isinstance(dense, Tensor) else type(dense).__name__
        raise TypeError(f"quantize takes a float32, bfloat16, float16 or float64 tensor, not {found}")
    return GGUFTensor.from_blocks(encode(dense, format, importance), format, dense.dtype)
