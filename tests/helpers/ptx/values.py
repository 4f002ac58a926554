"""PTX's types as NumPy's. A register holds the unsigned bits of each thread."""

import functools

import numpy as np


@functools.cache
def bits_in(kind):
    width = int(kind.removesuffix("x2").lstrip("bsuft"))
    return 2 * width if kind.endswith("x2") else width


@functools.cache
def unsigned(kind):
    return np.dtype(bool if kind == "pred" else f"u{bits_in(kind) // 8}")


def is_float(kind):
    return "f" in kind


def decode(bits, kind):
    """Integers of the type's sign, or float32. A packed pair gives two rows."""
    if kind.endswith("x2"):
        return decode(bits.view(unsigned(kind[:-2])).reshape(-1, 2).T.copy(), kind[:-2])
    if kind == "bf16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    if kind == "f16":
        return bits.view(np.float16).astype(np.float32)
    if kind == "tf32":  # Tensor cores ignore the lowest bits.
        return (bits & np.uint32(0xFFFFE000)).view(np.float32)
    return bits if kind[0] in "bup" else bits.view(f"{'f' if is_float(kind) else 'i'}{bits.itemsize}")


def encode(values, kind):
    """The bits of the nearest value of a type. Integers wrap around."""
    if kind.endswith("x2"):
        return np.ascontiguousarray(encode(values, kind[:-2]).T).view(unsigned(kind)).reshape(-1)
    if kind in ("bf16", "tf32"):
        bits = values.astype(np.float32).view(np.uint32)
        if kind == "tf32":
            return np.where(np.isfinite(values), (bits + 0x1000) & np.uint32(0xFFFFE000), bits)
        return np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    if is_float(kind):
        return values.astype(f"f{bits_in(kind) // 8}", copy=False).view(unsigned(kind))
    return values.astype(unsigned(kind), copy=False)
