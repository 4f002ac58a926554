"""The tensor subclass, its pickled form, and the tables in which it looks operations up."""

import copy
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torch_gguf import ops
from torch_gguf.formats import Format, get_format, held_format
from torch_gguf.internals.of_torch import without_subclass_functions
from torch_gguf.tensor import fallback, sharding
from torch_gguf.tensor.addresses import NoAddress, without_memory
from torch_gguf.tensor.strides import mark_packed_views

Precision = Literal["exact", "fast"]
Handler = Callable[..., Any]

PICKLE_VERSION = 1

_handlers: dict[Any, Handler] = {}


def implements(*operations: Any) -> Callable[[Handler], Handler]:
    """Registers `handler(operation, *args, **kwargs)` for torch functions or aten operators.

    A handler returns `NotImplemented` for arguments that it cannot serve from packed bytes.
    """

    def register(handler: Handler) -> Handler:
        _handlers.update(dict.fromkeys(operations, handler))
        return handler

    return register


class Encoding(NamedTuple):
    """Describes how a `GGUFTensor` reads its bytes."""

    format: str
    dtype: torch.dtype
    precision: Precision
    transposed: bool = False  # The last two dimensions are swapped, so blocks run along the last but one.
    # The shape of `w[0]`, if the last dimension is no whole number of blocks, as with a convolution's kernel. Blocks
    # then run on through the values in their order, and each row of `blocks` holds the fewest rows that fill one.
    folded: tuple[int, ...] = ()


class GGUFTensor(NoAddress):
    """A floating-point tensor that is stored as GGUF blocks. `quantize`, `load_file` and `from_blocks` make one.

    Matmuls, embedding, copies and row operations use the packed bytes. Other operations that only read see
    dequantized values and warn once. Operations that write raise, except for copying packed bytes in.

    Args:
        data: a tensor that is packed already. The result is a parameter that shares its blocks.
        requires_grad: as in `nn.Parameter`, though a backward pass that reaches a packed weight raises.

    Attributes:
        blocks: the packed bytes, as uint8 `[..., row_bytes]`.
        format: the block format, with its `name`, `block_size` and `block_bytes`.
        precision: "fast" if matmuls may round their activations to int8, or else "exact".

    Raises:
        TypeError: if `data` is not packed.

    Example:
        >>> weight = tg.quantize(torch.randn(8, 256), "Q4_K")
        >>> (torch.randn(3, 256) @ weight.T).shape
        torch.Size([3, 8])
    """

    blocks: Tensor
    _encoding: Encoding

    def __new__(cls, data: Tensor, requires_grad: bool | None = None, **attributes: Any) -> Any:
        # accelerate rebuilds a parameter as `type(old)(data, requires_grad=..., **vars(old))`, even to make it dense.
        if not isinstance(data, GGUFTensor):
            advice = "pack values with torch_gguf.quantize(dense, format), or wrap bytes with GGUFTensor.from_blocks"
            if requires_grad is None:
                raise TypeError(f"GGUFTensor() takes a tensor that is packed already; {advice}")
            warnings.warn(f"this parameter is dense, since its data is; {advice}", stacklevel=2)
        return torch.nn.Parameter(data, bool(requires_grad))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @staticmethod
    def from_blocks(
        blocks: Tensor, format: str | Format, dtype: torch.dtype = torch.float32, precision: Precision = "exact"
    ) -> "GGUFTensor":
        """Wraps packed bytes as a tensor, without copying them if they are contiguous.

        Args:
            blocks: uint8 `[..., row_bytes]`.
            format: their block format, such as "Q4_K".
            dtype: the floating-point type that the values decode to.
            precision: "fast" lets matmuls round their activations to int8; "exact" does not.

        Returns:
            A tensor of the shape `[..., columns]`.

        Raises:
            TypeError: if `blocks` is not uint8, or `dtype` is no floating-point type.
            ValueError: if the format or the precision is unknown, or a row is no whole number of blocks.

        Example:
            >>> tg.GGUFTensor.from_blocks(torch.zeros(8, 34, dtype=torch.uint8), "Q8_0").shape
            torch.Size([8, 32])
        """
        format = get_format(format)
        if not isinstance(blocks, Tensor) or blocks.dtype != torch.uint8:
            raise TypeError(f"blocks must be a uint8 tensor, not {getattr(blocks, 'dtype', '')} {type(blocks)}")
        if blocks.dim() == 0:
            raise ValueError("blocks must have the shape [..., row_bytes], not that of a scalar")
        if dtype not in ops.FLOAT_DTYPES:
            raise TypeError(f"dtype must be float32, bfloat16, float16 or float64, not {dtype}")
        check_precision(precision)
        return wrap(blocks.contiguous(), Encoding(format.name, dtype, precision))

    @property
    def format(self) -> Format:
        return held_format(self._encoding.format)

    @property
    def precision(self) -> Precision:
        return self._encoding.precision

    def dequantize(self) -> Tensor:
        """Decodes the blocks. In float32 the values are ggml's, bit for bit.

        Returns:
            A new plain tensor of this shape, dtype and device.

        Example:
            >>> type(tg.quantize(torch.randn(8, 32), "Q8_0").dequantize())
            <class 'torch.Tensor'>
        """
        values = ops.dequantize(self.blocks, self._encoding.format, self._encoding.dtype)
        values = values.view(_stored_shape(self.blocks, self._encoding)) if self._encoding.folded else values
        return values.mT if self._encoding.transposed else values

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return (
            f"GGUFTensor({self.format.name}, shape={tuple(self.shape)}, dtype={self.dtype}, "
            f"device='{self.device}', precision='{self.precision}')"
        )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_subclass_functions():
            result = _handlers[func](func, *args, **kwargs) if func in _handlers else NotImplemented
            return func(*args, **kwargs) if result is NotImplemented else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with fallback.mode_of_result(func, args):
            result = _handlers[func](func, *args, **kwargs) if func in _handlers else NotImplemented
            if result is NotImplemented:
                return fallback.run(func, args, kwargs, GGUFTensor)
            if func.is_view:
                mark_packed_views(func, args[0], result)
            return result

    def __tensor_flatten__(self) -> tuple[list[str], Encoding]:
        return ["blocks"], self._encoding

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], encoding: Encoding, shape: Sequence[int] | None, strides: Sequence[int] | None
    ) -> "GGUFTensor":
        return wrap(inner["blocks"], encoding, shape, strides)

    def _stable_hash_for_caching(self) -> str:
        """Lets AOTAutograd reuse its cache across processes."""
        return repr((self._encoding, self.shape, self.stride(), self.device, self.requires_grad))

    def fsdp_pre_all_gather(
        self, mesh: Any, shape: torch.Size, strides: Any, module: Any, policy: Any
    ) -> tuple[tuple[Tensor], torch.Size]:
        """Gives FSDP2 the packed bytes to gather."""
        return (sharding.outgoing(self.blocks, shape, mesh.size()),), shape

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor], shape: torch.Size, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        blocks = sharding.incoming(gathered[0], shape, self.blocks.shape[-1])
        if out is None:
            whole = sharding.mark_gathered(blocks.contiguous())
            return wrap(whole, self._encoding._replace(dtype=dtype)), (whole,)
        sharding.refill(out.blocks, blocks)
        return None

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = wrap(self.blocks.clone(), self._encoding)
        attributes = {name: value for name, value in vars(self).items() if name not in (*vars(twin), "_is_part")}
        vars(twin).update(copy.deepcopy(attributes, memo))
        return twin.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        *encoding, folded = self._encoding
        return rebuild, (PICKLE_VERSION, self.blocks, *encoding, isinstance(self, torch.nn.Parameter), *folded)


def check_precision(precision: str) -> None:
    if precision not in ("exact", "fast"):
        raise ValueError(f"precision must be 'exact' or 'fast', not {precision!r}")


def wrap(
    blocks: Tensor, encoding: Encoding, shape: Sequence[int] | None = None, strides: Sequence[int] | None = None
) -> GGUFTensor:
    if shape is None or strides is None:
        format = held_format(encoding.format)
        shape = _stored_shape(blocks, encoding)
        if encoding.folded:
            strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        else:  # They mirror the blocks', so that torch knows which reshapes are views.
            strides = [*(stride // format.block_bytes * format.block_size for stride in blocks.stride()[:-1]), 1]
        if encoding.transposed:
            shape[-2:], strides[-2:] = shape[:-3:-1], strides[:-3:-1]
    tensor = without_memory(GGUFTensor, shape, strides, dtype=encoding.dtype, device=blocks.device)
    tensor.blocks, tensor._encoding = blocks, encoding
    return tensor


def _stored_shape(blocks: Tensor, encoding: Encoding) -> list[int]:
    """The shape of the values, before any transposition."""
    columns = held_format(encoding.format).columns(blocks.shape[-1])
    if encoding.folded:
        return [blocks.shape[0] * (columns // math.prod(encoding.folded)), *encoding.folded]
    return [*blocks.shape[:-1], columns]


def rows_to_fill_blocks(format: Format, row: Sequence[int]) -> int:
    """The fewest rows of this shape that make whole blocks."""
    return format.block_size // math.gcd(format.block_size, math.prod(row))


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """`tensor.reshape(shape)`, except that a packed one stays packed even where its blocks straddle the new rows."""
    if not isinstance(tensor, GGUFTensor) or tensor._encoding.transposed:
        return tensor.reshape(shape)
    format = tensor.format
    folded = tuple(shape[1:]) if shape[-1] % format.block_size else ()
    if folded:
        rows = rows_to_fill_blocks(format, folded)
        shape = shape[0] // rows, rows * math.prod(folded)
    blocks = tensor.blocks.reshape(*shape[:-1], format.row_bytes(shape[-1]))
    return wrap(blocks, tensor._encoding._replace(folded=folded))


def rebuild(version: int, *state: Any) -> Tensor:
    """Unpickles a `GGUFTensor`. Saved files refer to this function by its module and name, so it must stay here."""
    if version != PICKLE_VERSION:
        raise ValueError(f"this GGUFTensor was saved in version {version} of the pickled form; upgrade torch_gguf")
    blocks, format, dtype, precision, transposed, is_parameter, *folded = state
    tensor: Tensor = GGUFTensor.from_blocks(blocks, held_format(format), dtype, precision)
    tensor = reshaped(tensor, [tensor.numel() // math.prod(folded), *folded]) if folded else tensor
    tensor = tensor.mT.detach() if transposed else tensor
    return torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


torch.serialization.add_safe_globals([rebuild])
