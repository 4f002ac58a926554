"""The instructions that the lanes of a warp, or the warps of a program, execute together."""

import re

import numpy as np

from helpers.ptx.memory import LANES, Fault
from helpers.ptx.values import bits_in, decode, unsigned

_REDUCTIONS = {"add": np.add, "min": np.minimum, "max": np.maximum}
_REDUCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def _barrier(program, instruction):
    if "warp" not in instruction.modifiers:
        assert len(instruction.operands) == 1 and instruction.modifiers[0] == "sync"
        program.shared_memory.pass_barrier(), program.global_memory.pass_barrier()


def _shuffle(program, instruction):
    (_, mode), (out, source, which, limits, _) = instruction.modifiers, instruction.operands
    lane, which, limits = program.threads % LANES, program.get(which, "s32") & 31, program.get(limits, "s32")
    segment = limits >> 8 & 31
    limit = lane & segment | limits & 31 & ~segment
    other = {"bfly": lane ^ which, "up": lane - which, "down": lane + which, "idx": lane & segment | which & ~segment}
    other = np.where(other[mode] >= limit if mode == "up" else other[mode] <= limit, other[mode], lane)
    program.put_bits(out, program.bits(source, "b32")[program.threads - lane + other])


def _reduce(program, instruction):
    (_, name), (kind,), (out, source, members) = instruction.modifiers, instruction.types, instruction.operands
    assert (program.get(members, "s32") == -1).all()
    program.put(out, kind, _REDUCTIONS[name].reduce(program.get(source, kind).reshape(-1, LANES), 1).repeat(LANES))


def _vote(program, instruction):
    out, flag, _ = instruction.operands
    assert "ballot" in instruction.modifiers and program.active.all()
    flags = program.bits(flag, "pred").reshape(-1, LANES)
    program.put_bits(out, np.packbits(flags, 1, bitorder="little").view(np.uint32)[:, 0].repeat(LANES))


def _matrix_cells(program, instruction, address, count):
    """For `ldmatrix` and `stmatrix`: each thread, and the addresses `[threads, matrices, 2]` of its 16-bit cells.

    Eight lanes give the rows of each 8 by 8 matrix. A lane holds two neighbours in a row, or transposed in a column.
    """
    assert "m8n8" in instruction.modifiers and program.active.all()
    starts, thread = program.address(address, "u32").astype(np.int64), program.threads[:, None, None]
    row, column = thread % LANES // 4, thread % 4 * 2 + np.arange(2)
    row, column = (column, row) if "trans" in instruction.modifiers else (row, column)
    starts = starts[thread - thread % LANES + 8 * np.arange(count)[:, None] + row]
    if (starts % 16).any():
        raise Fault("a misaligned row of a matrix")
    return program.threads.repeat(2 * count), (starts + 2 * column).reshape(-1)


def _load_matrices(program, instruction):
    outs, address = instruction.operands
    cells = program.shared_memory.read(*_matrix_cells(program, instruction, address, len(outs)), 2)
    for out, words in zip(outs, cells.reshape(len(program.threads), -1).view(np.uint32).T.copy(), strict=True):
        program.put_bits(out, words)


def _store_matrices(program, instruction):
    address, sources = instruction.operands
    cells = np.stack([program.bits(source, "b32") for source in sources], 1).view(np.uint8).reshape(-1, 2)
    program.shared_memory.write(*_matrix_cells(program, instruction, address, len(sources)), cells)


def _operand_in_registers(program, registers, kind, rows):
    """`[warps, rows, depth]`. A register is 8 rows of 4 words, and those for lower rows come before deeper ones."""
    warps, words = len(program.threads) // LANES, np.stack([program.bits(register, "b32") for register in registers])
    in_order = words.reshape(-1, rows // 8, warps, 8, 4).transpose(2, 1, 3, 0, 4).copy().reshape(warps, rows, -1)
    return decode(in_order.view(unsigned(kind)), kind)


def _operand_in_shared_memory(program, descriptor, kind, rows, depth, is_transposed):
    """`[warps, rows, depth]`, by the matrix descriptor of `wgmma`. `rows` is `[warps or 1, rows]`."""
    descriptor, size = program.get(descriptor, "s64")[::LANES, None, None], bits_in(kind) // 8
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    swizzle = int(descriptor.flat[0]) >> 62 & 3
    width, row, column = 256 >> swizzle if swizzle else 16, rows[..., None], np.arange(depth)
    along, across = (row * size, column) if is_transposed else (column * size, row)  # the first is contiguous
    if is_transposed and not swizzle:
        leading, stride = stride, leading
    at = start + along % width + along // width * leading + across % 8 * width + across // 8 * stride
    at ^= (at >> 7 & (width // 16 - 1)) << 4
    cells = program.shared_memory.read(program.threads[::LANES].repeat(at[0].size), at.reshape(-1), size)
    return decode(cells.view(unsigned(kind)).reshape(at.shape), kind)


def _accumulate(program, outs, a, b, starts):
    """Adds `a @ b.T` of each warp. Four registers hold 8 columns: two neighbours of a row, then of the row 8 below."""
    product = a.astype(np.float64) @ b.transpose(0, 2, 1)
    by_register = product.reshape(len(a), 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(len(outs), -1)
    for out, values in zip(outs, by_register + starts, strict=True):
        program.put(out, "f32", values)


def _multiply_in_warp(program, instruction):
    (outs, a, b, added), kind = instruction.operands, instruction.types[1]
    assert instruction.modifiers[2].startswith("m16n8") and instruction.types[0] == "f32"
    a, b = _operand_in_registers(program, a, kind, 16), _operand_in_registers(program, b, kind, 8)
    _accumulate(program, outs, a, b, [program.get(each, "f32") for each in added])


def _multiply_in_warp_group(program, instruction):
    """`wgmma`. It finishes at once, so a missing wait goes unnoticed."""
    if instruction.modifiers[0] != "mma_async":
        return
    (outs, a, b, adds, *flags), kind = instruction.operands, instruction.types[1]
    assert flags[:2] == ["1", "1"] and instruction.types[0] == "f32"  # neither is negated
    _, columns, depth = map(int, re.findall(r"\d+", instruction.modifiers[3]))
    transposes_a, transposes_b = (flag == "1" for flag in ["0", "0", *flags[2:]][-2:])
    if isinstance(a, tuple):
        a = _operand_in_registers(program, a, kind, 16)
    else:
        rows = program.threads[::LANES, None] // LANES % 4 * 16 + np.arange(16)
        a = _operand_in_shared_memory(program, a, kind, rows, depth, transposes_a)
    b = _operand_in_shared_memory(program, b, kind, np.arange(columns)[None], depth, transposes_b)
    _accumulate(program, outs, a, b, np.where(program.bits(adds, "pred"), [program.get(x, "f32") for x in outs], 0))


HANDLERS = {"bar": _barrier, "barrier": _barrier, "shfl": _shuffle, "redux": _reduce, "vote": _vote}
HANDLERS |= {"ldmatrix": _load_matrices, "stmatrix": _store_matrices}
HANDLERS |= {"mma": _multiply_in_warp, "wgmma": _multiply_in_warp_group}
