"""Looks 4-bit codes up among 16 levels, for IQ4 and the FP4 formats."""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from torch_gguf.backends.triton.fields import Unit, load
from torch_gguf.backends.triton.floats import INTERPRETED


@triton.jit
def permute(low: tl.tensor, high: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Four of the eight bytes of `high:low`, by the four lowest nibbles of `places`, which are under 8."""
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, places], tl.int32, True, 1)


@triton.jit
def from_registers(u: Unit, word: tl.tensor) -> tl.tuple:
    """Each nibble's low three bits choose a level in both halves of the 16, and its top bit chooses between those."""
    levels = [tl.load(u.table + 256 + i) for i in (0, 1, 2, 3)]  # As constants, they would be moved in for each use.
    places, sides, found = word & 0x77777777, ((word >> 1) & 0x44444444) | 0x32103210, []
    for shift in tl.static_range(0, 32, 16):
        early = permute(levels[0], levels[1], places >> shift)
        late = permute(levels[2], levels[3], places >> shift)
        found += [permute(early, late, sides >> shift)]
    return permute(found[0], found[1], 0x6420), permute(found[0], found[1], 0x7531)


@triton.jit
def from_table(u: Unit, word: tl.tensor) -> tl.tuple:
    """The table holds each byte's two levels, at bits 0 and 16, and then the 16 as they are."""
    entries = [load(u.table + ((word >> shift) & 255), 4, u.unpacker.as_ptx)[0] for shift in (0, 8, 16, 24)]
    first, second = entries[0] | (entries[1] << 8), entries[2] | (entries[3] << 8)
    return (first & 0xFFFF) | (second << 16), ((first >> 16) & 0xFFFF) | (second & -0x10000)


@triton.jit
def look_up_nibbles(u: Unit, packed: tl.tuple) -> tl.tuple:
    """The levels of all low nibbles, and then those of all high ones."""
    low, high = [], []
    for i in tl.static_range(len(packed)):
        levels = from_table(u, packed[i]) if INTERPRETED or not is_cuda() else from_registers(u, packed[i])
        low += [levels[0]]
        high += [levels[1]]
    return low + high
