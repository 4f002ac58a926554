"""Our tensors' values lie at no address. Code that asks for one gets an error here, and not a null pointer."""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor

_ADVICE = "use .dequantize() for its values, or .blocks for its bytes"


class NoAddress(Tensor):
    """A base for wrappers, which refuses the ways of sharing memory that go around torch's dispatcher."""

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise BufferError(f"DLPack cannot share a packed tensor; {_ADVICE}")

    @property
    def __cuda_array_interface__(self) -> NoReturn:  # type: ignore[override]
        raise AttributeError(f"a packed tensor has no array in memory; {_ADVICE}")

    def storage(self) -> NoReturn:  # safetensors and accelerate ask, once the untyped storage has refused them
        raise RuntimeError(
            "a packed tensor has no storage of values, so safetensors cannot hold it. Save with "
            f"safe_serialization=False, torch.save or torch_gguf.save_file; or {_ADVICE}"
        )

    def as_subclass(self, cls: Any) -> NoReturn:
        raise TypeError(f"a packed tensor cannot become a {cls.__name__}; {_ADVICE}")


def without_memory(cls: type[NoAddress], *layout: Any, **options: Any) -> Any:
    """A wrapper tensor with this shape and these strides."""
    _guard_assignment()
    tensor = Tensor._make_wrapper_subclass(cls, *layout, **options)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


@functools.cache
def _guard_assignment() -> torch.library.Library:
    """Makes `dense.data = packed` raise, which would leave `dense` with a null pointer.

    A subclass hears nothing of that assignment. torch does ask this operator first, and the key is one that only calls
    with a subclass have.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def is_compatible(target: Tensor, source: Tensor) -> bool:
        if isinstance(source, NoAddress) and not isinstance(target, type(source)):
            return False
        return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, target, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl(op, is_compatible, "PythonTLSSnapshot")
    return library
