"""Metadata values: Python's numbers, strings and lists, which remember the type that a file gave them.

llama.cpp refuses a key of the wrong integer width, so the type has to survive a load and a save.
"""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from torch_gguf.pickling import restore


class ValueType(enum.IntEnum):
    UINT8 = 0
    INT8 = 1
    UINT16 = 2
    INT16 = 3
    UINT32 = 4
    INT32 = 5
    FLOAT32 = 6
    BOOL = 7
    STRING = 8
    ARRAY = 9
    UINT64 = 10
    INT64 = 11
    FLOAT64 = 12

    @property
    def dtype(self) -> np.dtype:
        """The layout of a number or a boolean."""
        return np.dtype(self.name.lower()).newbyteorder("<")


class _Typed:
    stored_as: ValueType  # in a list, the type of the elements

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = type(self).__bases__[-1]
        return restore, ("remember_type", plain(self), int(self.stored_as))


class _Int(_Typed, int):
    pass


class _Float(_Typed, float):
    pass


class _List(_Typed, list):
    pass


def remember_type(value: int | float | list, stored_as: int) -> Any:
    """`value`, marked so that it is written back as `stored_as`."""
    if isinstance(value, bool):
        return value
    typed = _List(value) if isinstance(value, list) else _Int(value) if isinstance(value, int) else _Float(value)
    typed.stored_as = ValueType(stored_as)
    return typed


def type_of(value: Any) -> ValueType:
    """The type to store a value as. Python's own numbers get the types that llama.cpp expects for most keys."""
    if isinstance(value, list | tuple | np.ndarray | bytes):
        return ValueType.ARRAY
    if isinstance(value, _Typed):
        return value.stored_as
    if isinstance(value, str):
        return ValueType.STRING
    if isinstance(value, np.generic):
        return _numpy_type(value.dtype)
    if isinstance(value, bool):
        return ValueType.BOOL
    if isinstance(value, int):
        return _first_that_holds(value, value, ValueType.UINT32, ValueType.INT32, ValueType.UINT64, ValueType.INT64)
    if isinstance(value, float):
        return ValueType.FLOAT64 if float(np.finfo(np.float32).max) < abs(value) < np.inf else ValueType.FLOAT32
    raise TypeError(f"GGUF has no type for a {type(value).__name__}")


def element_type_of(values: Sequence | np.ndarray) -> ValueType:
    """The type to store a list's elements as."""
    if isinstance(values, _Typed):
        return values.stored_as
    if isinstance(values, bytes):
        return ValueType.UINT8
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind not in "UO":
        return _numpy_type(values.dtype)
    if all(type(value) is int for value in values):
        low, high = min(values, default=0), max(values, default=0)
        return _first_that_holds(low, high, ValueType.INT32, ValueType.INT64, ValueType.UINT64)
    types = {type_of(value) for value in values}
    if len(types) == 1:
        return types.pop()
    if types & {ValueType.STRING, ValueType.ARRAY, ValueType.BOOL}:
        raise TypeError("the elements of a list must be of one type")
    if floats := types & {ValueType.FLOAT32, ValueType.FLOAT64}:
        return max(floats)
    return element_type_of([int(value) for value in values])


def _numpy_type(dtype: np.dtype) -> ValueType:
    if dtype.name.upper() not in ValueType.__members__:
        raise TypeError(f"GGUF has no type for {dtype.name}")
    return ValueType[dtype.name.upper()]


def _first_that_holds(low: int, high: int, *candidates: ValueType) -> ValueType:
    for candidate in candidates:
        if np.iinfo(candidate.dtype).min <= low and high <= np.iinfo(candidate.dtype).max:
            return candidate
    raise ValueError("an integer does not fit in 64 bits")
