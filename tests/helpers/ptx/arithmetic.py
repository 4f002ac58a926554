"""The instructions that a thread computes from its own registers."""

import operator

import numpy as np

from helpers.ptx.memory import Fault
from helpers.ptx.values import bits_in, is_float

_ON_FLOATS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    "div": np.divide,
    "max": np.fmax,
    "min": np.fmin,
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "rcp": np.reciprocal,
    "copysign": lambda a, b: np.copysign(b, a),
}
_ON_INTEGERS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "neg", "abs", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "not": np.invert,
    "max": np.maximum,
    "min": np.minimum,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,  # toward zero
    "rem": np.fmod,
}
_SPREADING_NAN = {"max": np.maximum, "min": np.minimum}
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_UNSIGNED_TESTS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_HARMLESS = {"rn", "rna", "ftz", "approx", "full"}  # the modifiers that change no more than the last bits


def _elementwise(program, instruction):
    kind, (out, *inputs) = instruction.types[0], instruction.operands
    assert _HARMLESS.issuperset(set(instruction.modifiers) - {"NaN", "relu"}) and len(instruction.types) == 1
    table = _SPREADING_NAN if "NaN" in instruction.modifiers else _ON_FLOATS if is_float(kind) else _ON_INTEGERS
    result = table[instruction.name](*(program.get(each, kind) for each in inputs))
    program.put(out, kind, np.maximum(result, 0) if "relu" in instruction.modifiers else result)


def _multiply(program, instruction):
    """`mul` and `mad`."""
    (kind,), (out, a, b, *added) = instruction.types, instruction.operands
    if is_float(kind):
        return _elementwise(program, instruction)
    (part,), bits = instruction.modifiers, bits_in(kind)
    a, b = program.get(a, kind), program.get(b, kind)
    if part == "lo":
        product = a * b
    else:
        exact = a.astype(object if bits == 64 else f"{a.dtype.kind}8") * b
        kind, product = (f"{kind[0]}{2 * bits}", exact) if part == "wide" else (kind, (exact >> bits).astype(a.dtype))
    program.put(out, kind, product + program.get(added[0], kind) if added else product)


def _shift(program, instruction):
    """NumPy too gives 0 or -1 for a count past the width."""
    (kind,), (out, a, count) = instruction.types, instruction.operands
    a = program.get(a, kind)
    count = np.minimum(program.get(count, "u32"), 64).astype(a.dtype)
    program.put(out, kind, a << count if instruction.name == "shl" else a >> count)


def _joined(program, low, high):
    return program.bits(low, "b32").astype(np.uint64) | program.bits(high, "b32").astype(np.uint64) << 32


def _funnel_shift(program, instruction):
    (direction, mode), (out, low, high, count) = instruction.modifiers, instruction.operands
    both, count = _joined(program, low, high), program.get(count, "u32")
    count = count & 31 if mode == "wrap" else np.minimum(count, 32)
    program.put(out, "b32", both << count >> 32 if direction == "l" else both >> count)


def _permute(program, instruction):
    out, low, high, selectors = instruction.operands
    assert not instruction.modifiers
    chosen = program.bits(selectors, "b32")[:, None] >> np.arange(0, 16, 4)
    picked = np.take_along_axis(_joined(program, low, high).view(np.uint8).reshape(-1, 8), chosen & 7, 1)
    program.put_bits(out, np.where(chosen & 8, (picked >> 7) * np.uint8(255), picked).view(np.uint32)[:, 0])


def _extract(program, instruction):
    (kind,), (out, a, start, length) = instruction.types, instruction.operands
    a = program.get(a, kind)
    start, length = (program.get(each, "u32").astype(a.dtype) for each in (start, length))
    program.put(out, kind, a >> start << (bits_in(kind) - length) >> (bits_in(kind) - length))


def _insert(program, instruction):
    (kind,), (out, *inputs) = instruction.types, instruction.operands
    field, base, start, length = (program.bits(each, kind) for each in inputs)
    mask = ((1 << length) - 1) << start
    program.put(out, kind, base & ~mask | field << start & mask)


def _dot_pairs(program, instruction):
    """`dp2a`: two int16 times two of four int8."""
    (half,), (out, pair, codes, total) = instruction.modifiers, instruction.operands
    assert instruction.types == ("s32", "s32")
    codes = program.bits(codes, "b32").view(np.int8).reshape(-1, 2, 2)[:, int(half == "hi")]
    products = program.get(pair, "s16x2").astype(np.int32) * codes.T
    program.put(out, "s32", program.get(total, "s32") + products.sum(0))


def _count_bits(program, instruction):
    (kind,), (out, a) = instruction.types, instruction.operands
    program.put(out, "u32", np.unpackbits(program.bits(a, kind)[:, None].copy().view(np.uint8), 1).sum(1))


def _move(program, instruction):
    (kind,), (out, source) = instruction.types, instruction.operands
    if isinstance(source, tuple):
        parts = np.stack([program.bits(each, f"b{bits_in(kind) // len(source)}") for each in source], 1)
        program.put_bits(out, parts.view(f"u{bits_in(kind) // 8}")[:, 0])
    elif isinstance(out, tuple):
        parts = program.bits(source, kind).view(f"u{bits_in(kind) // 8 // len(out)}").reshape(-1, len(out))
        for register, part in zip(out, parts.T.copy(), strict=True):
            program.put_bits(register, part)
    else:
        program.put_bits(out, program.bits(source, kind))


def _convert(program, instruction):
    (target, kind), (out, *inputs) = instruction.types, instruction.operands
    values = np.stack([program.get(each, kind) for each in inputs[::-1]]) if inputs[1:] else program.get(*inputs, kind)
    for modifier in set(instruction.modifiers) - _HARMLESS:
        values = _ROUNDINGS[modifier](values)
    if target[0] in "su" and is_float(kind):  # It saturates, and NaN is zero.
        limits = np.iinfo(f"{target[0].replace('s', 'i')}{bits_in(target) // 8}")
        values = np.nan_to_num(values.astype(np.float64)).clip(limits.min, limits.max).astype(limits.dtype)
    if target[0] == "s":  # The sign fills a register that is wider than the type.
        target, values = "s64", values.astype(f"i{bits_in(target) // 8}")
    program.put(out, target, values)


def _compare(program, instruction):
    (test,), (kind,), (out, a, b) = instruction.modifiers, instruction.types, instruction.operands
    assert not kind.endswith("x2")
    a, b = program.get(a, kind), program.get(b, kind)
    is_unordered = (a != a) | (b != b)
    if test in ("nan", "num"):
        return program.put_bits(out, is_unordered == (test == "nan"))
    result = getattr(operator, _UNSIGNED_TESTS.get(test, test[:2]))(a, b)
    program.put_bits(out, np.where(is_unordered, test.endswith("u"), result))


def _select(program, instruction):
    (kind,), (out, a, b, condition) = instruction.types, instruction.operands
    program.put_bits(out, np.where(program.bits(condition, "pred"), program.bits(a, kind), program.bits(b, kind)))


def _assert(program, instruction):
    assert instruction.name == "trap" or instruction.operands[0] == "__assertfail"
    raise Fault("a device-side assertion")


HANDLERS = dict.fromkeys(_ON_FLOATS | _ON_INTEGERS, _elementwise)
HANDLERS |= {"mul": _multiply, "mad": _multiply, "shl": _shift, "shr": _shift, "shf": _funnel_shift, "prmt": _permute}
HANDLERS |= {"bfe": _extract, "bfi": _insert, "dp2a": _dot_pairs, "mov": _move, "cvta": _move, "cvt": _convert}
HANDLERS |= {"setp": _compare, "selp": _select, "call": _assert, "trap": _assert, "popc": _count_bits}
