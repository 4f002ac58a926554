"""A thread's values as one tensor, along last axes of length 2.

One statement on a stack does the work of one for each item. The machine code is the same, and compiles far sooner.
"""

import triton
import triton.language as tl


@triton.jit
def stacked(items: tl.tuple, AXES: tl.constexpr) -> tl.tensor:
    """The items in order along `AXES` new axes. Too few items are each repeated."""
    parts = items
    for _ in tl.static_range(AXES):
        joined = []
        for i in tl.static_range((len(parts) + 1) // 2):
            joined += [tl.join(parts[i], parts[i + len(parts) // 2])]
        parts = joined
    return parts[0]


@triton.jit
def unstacked(stack: tl.tensor, AXES: tl.constexpr) -> tl.tuple:
    """Undoes `stacked`."""
    parts = [stack]
    for _ in tl.static_range(AXES):
        halves = [tl.split(part) for part in parts]
        parts = [pair[0] for pair in halves] + [pair[1] for pair in halves]
    return parts
