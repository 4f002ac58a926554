"""Makes code that asks a packed tensor for its memory raise, where it would get a null pointer."""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_gguf.internals.of_torch import MAY_ASSIGN_DATA, without_storage

_ADVICE = "use .dequantize() for its values, or .blocks for its bytes"


class _NoStorage(torch.UntypedStorage):
    """A storage on the meta device, which no tensor with memory accepts. Unlike others there, it refuses access."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"a packed tensor has no storage of values; {_ADVICE}")

    data_ptr = clone = copy_ = fill_ = share_memory_ = __getitem__ = __setitem__ = __reduce__ = _refuse

    def __deepcopy__(self, memo: dict[int, Any]) -> "_NoStorage":  # with the attributes of its tensor
        return _NoStorage(self.nbytes(), device="meta")


class NoAddress(Tensor):
    """A base for wrappers, which refuses the ways of sharing memory that go around torch's dispatcher."""

    # Whether this is cut out of a larger tensor. Its dense twin would then begin somewhere inside that one's memory.
    _is_part = False
    _is_moved = False  # whether its strides are those of a decoded copy, and not the dense twin's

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

    def untyped_storage(self) -> torch.UntypedStorage:
        """A stand-in for the wrapper's storage, whose null pointer `set_` would give to a plain tensor unchecked."""
        own = super().untyped_storage()
        if not isinstance(own.nbytes(), int):  # while it is traced with symbolic sizes
            return own
        if "_stand_in" not in vars(own):  # torch tells aliases by the identity of their storages
            vars(own)["_stand_in"] = _NoStorage(own.nbytes(), device="meta")
        return vars(own)["_stand_in"]

    def as_subclass(self, cls: Any) -> NoReturn:
        raise TypeError(f"a packed tensor cannot become a {cls.__name__}; {_ADVICE}")


def without_memory(cls: type[NoAddress], *layout: Any, **options: Any) -> Any:
    """A wrapper tensor with this shape and these strides."""
    _guard_assignment()
    return without_storage(cls, *layout, **options)


@functools.cache
def _guard_assignment() -> torch.library.Library:
    """Makes `dense.data = packed` raise, which would leave `dense` with a null pointer.

    A subclass hears nothing of that assignment. torch does ask this operator first, and the key is one that only calls
    with a subclass have.
    """

    def is_compatible(target: Tensor, source: Tensor) -> bool:
        if isinstance(source, NoAddress) and not isinstance(target, type(source)):
            return False
        return MAY_ASSIGN_DATA.decompose(target, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl(MAY_ASSIGN_DATA, is_compatible, "PythonTLSSnapshot")
    return library
