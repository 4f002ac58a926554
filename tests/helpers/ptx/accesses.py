"""The instructions by which a thread reads and writes memory."""

import numpy as np

from helpers.ptx.memory import Fault
from helpers.ptx.values import bits_in, decode, unsigned


def _space(program, instruction):
    """The memory, and the type of its addresses."""
    if "shared" in instruction.modifiers:
        return program.shared_memory, "u32"
    assert "global" in instruction.modifiers
    return program.global_memory, "u64"


def _each(operand):
    return operand if isinstance(operand, tuple) else (operand,)


def _load(program, instruction):
    (kind,), (outs, source), active = instruction.types, instruction.operands, program.active
    values = np.zeros((len(_each(outs)), len(active)), unsigned(kind))
    if "param" in instruction.modifiers:
        index = program.bits(source.strip("[]"), "b32")[active]
        # Triton adds two pointers to scratch memory, which our kernels have none of.
        values[:, active] = np.array([*program.parameters, 0, 0], np.uint64)[index].astype(values.dtype)
    else:
        memory, width = _space(program, instruction)
        found = memory.read(program.threads[active], program.address(source, width)[active], values[:, 0].nbytes)
        values[:, active] = found.view(values.dtype).T
    for out, bits in zip(_each(outs), values, strict=True):  # A sign fills a register that is wider than the type.
        program.put(out, "s64", decode(bits, kind)) if kind[0] == "s" else program.put_bits(out, bits)


def _store(program, instruction):
    if "param" in instruction.modifiers:  # for an assertion
        return
    (kind,), (target, sources), active = instruction.types, instruction.operands, program.active
    memory, width = _space(program, instruction)
    values = np.stack([program.bits(source, kind) for source in _each(sources)], 1)[active]
    memory.write(program.threads[active], program.address(target, width)[active], values.view(np.uint8))


def _add_atomically(program, instruction):
    (kind,), (out, target, amounts) = instruction.types, instruction.operands
    assert {"global", "add"} <= set(instruction.modifiers) and kind[0] in "su" and bits_in(kind) == 32
    addresses, amounts = program.address(target, "u64"), program.bits(amounts, kind)
    olds, is_ordering = np.zeros_like(amounts), "acq_rel" in instruction.modifiers
    for thread in program.threads[program.active]:
        olds[thread] = program.global_memory.add_atomically(addresses[thread], amounts[thread], is_ordering)
    program.put_bits(out, olds)


def _copy(program, instruction):
    """`cp.async`. A copy lands as late as it may, so a missing wait leaves NaN."""
    modifiers, operands = instruction.modifiers, instruction.operands
    if "prefetch" in modifiers:
        _prefetch(program, instruction)
    elif "commit_group" in modifiers:
        program.copies.append([])
    elif "wait_group" in modifiers or "wait_all" in modifiers:
        pending = int(operands[0]) + 1 if operands else 0
        while len(program.copies) > pending:
            for copy in program.copies.pop(0):
                program.shared_memory.write(*copy)
        program.copies = program.copies or [[]]
    else:
        assert "bulk" not in modifiers
        size, active, read = int(operands[2], 0), program.active, program.get(operands[-1], "u32")
        values, reads = np.zeros((len(active), size), np.uint8), active & (read > 0)
        if reads.any():
            sources = program.address(operands[1], "u64")[reads]
            values[reads] = program.global_memory.read(program.threads[reads], sources, size)
        values[np.arange(size) >= read[:, None]] = 0
        targets = program.address(operands[0], "u32")[active]
        program.copies[-1].append((program.threads[active], targets, values[active]))


def _prefetch(program, instruction):
    """A hint, which may leave its buffer, but whose address and size must be multiples of 16."""
    start, size = instruction.operands
    if ((program.address(start, "u64") | program.bits(size, "u64")) % 16)[program.active].any():
        raise Fault("a misaligned prefetch")


HANDLERS = {"ld": _load, "st": _store, "atom": _add_atomically, "cp": _copy}
HANDLERS |= dict.fromkeys(["fence", "griddepcontrol"], lambda program, instruction: None)  # Launches run in turn.
