"""One program of a launch: its threads' registers, and which of them run next."""

import functools
import re

import numpy as np

from helpers.ptx import accesses, arithmetic, collectives
from helpers.ptx.memory import LANES, Fault, SharedMemory
from helpers.ptx.values import decode, encode, unsigned

_HANDLERS = arithmetic.HANDLERS | accesses.HANDLERS | collectives.HANDLERS


@functools.cache
def _literal(text, threads, dtype):
    """A number, or the address of a symbol. Shared memory starts at 0, and nothing reads an assertion's text."""
    if re.fullmatch(r"global_smem|assert\w+", text):
        number = 0
    elif parameter := re.fullmatch(r"\w+_param_(\d+)", text):  # A parameter's address is its index.
        number = int(parameter[1])
    elif text[0] == "%":  # a register that has not been written, which is NaN
        if "." in text:
            raise KeyError(text)
        number = -1
    else:
        number = int(text[2:], 16) if text[:2].lower() in ("0f", "0d") else int(text.rstrip("U"), 0)
    return np.full(threads, number % 2**64, np.uint64).astype(dtype)


class Program:
    """Runs all its threads at once, as arrays. `active` says which of them the current instruction is for."""

    def __init__(self, metadata, parameters, place, grid, memory):
        self.threads = np.arange(metadata.num_warps * LANES)
        self.parameters, self.global_memory, self.shared_memory = parameters, memory, SharedMemory(metadata.shared)
        self.copies = [[]]  # the groups of `cp.async` that have yet to land. The last is still open.
        self.active = self._everyone = np.ones(len(self.threads), bool)
        special = {"%tid.x": self.threads, "%laneid": self.threads % LANES, "%ntid.x": len(self.threads)}
        for axis, index, size in zip("xyz", place, grid, strict=True):
            special |= {f"%ctaid.{axis}": index, f"%nctaid.{axis}": size}
        self._registers = {name: np.full(len(self.threads), value, np.uint32) for name, value in special.items()}

    def bits(self, operand, kind):
        dtype = unsigned(kind)
        if (found := self._registers.get(operand)) is not None:
            return found.astype(dtype, copy=False)
        return ~self.bits(operand[1:], kind) if operand[0] == "!" else _literal(operand, len(self.threads), dtype)

    def get(self, operand, kind):
        return decode(self.bits(operand, kind), kind)

    def put_bits(self, register, bits):
        if self.active is not self._everyone and (old := self._registers.get(register)) is not None:
            bits = np.where(self.active, bits, old)
        self._registers[register] = bits

    def put(self, register, kind, values):
        self.put_bits(register, encode(values, kind))

    def address(self, operand, kind):
        base, _, offset = operand.strip("[]").partition("+")
        return self.bits(base, kind) + self.bits(offset or "0", kind)

    def run(self, code):
        """The threads that are furthest behind go first, so those that a branch has parted meet again."""
        waiting = {0: self._everyone}
        while waiting:
            at = min((at for at in waiting if _can_run(code.instructions[at], waiting[at])), default=None)
            if at is None:
                raise Fault(f"some threads never reach `{code.instructions[min(waiting)].text}`")
            for target, threads in self._run_straight(code, at, waiting.pop(at), waiting):
                if threads.any():
                    joined = threads | waiting.get(target, False)
                    waiting[target] = self._everyone if joined.all() else joined

    def _run_straight(self, code, at, threads, waiting):
        """Runs up to a branch, or to where other threads are needed. Gives where which threads go on."""
        while True:
            instruction = code.instructions[at]
            self.active = threads & self.bits(instruction.guard, "pred") if instruction.guard else threads
            if instruction.name == "bra":
                return [(code.labels[instruction.operands[0]], self.active), (at + 1, threads & ~self.active)]
            if instruction.name in ("ret", "exit"):
                return [(at + 1, threads & ~self.active)]
            if self.active is self._everyone or self.active.any():
                self._execute(instruction)
            at += 1
            if threads is not self._everyone and (at in waiting or not _can_run(code.instructions[at], threads)):
                return [(at, threads)]

    def _execute(self, instruction):
        try:
            _HANDLERS[instruction.name](self, instruction)
        except Fault as fault:
            raise Fault(f"{fault}, at `{instruction.text}`") from None
        except (KeyError, AssertionError) as error:
            raise LookupError(f"the emulator does not know `{instruction.text}`") from error


def _can_run(instruction, threads):
    if instruction.name not in collectives.HANDLERS:
        return True
    if instruction.name in ("bar", "barrier") and "warp" not in instruction.modifiers:
        return threads.all()
    by_warp = threads.reshape(-1, LANES)
    return (by_warp.all(1) == by_warp.any(1)).all()
