"""Lets a kernel start while the one before it still runs: NVIDIA's programmatic dependent launch, from Hopper on.

A decoding step is hundreds of kernels of a few microseconds each, so memory would idle in the gaps between them.
A kernel that is launched with `overlaps=True` must call `wait_for_inputs` before it reads or writes any memory.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from torch_gguf.backends.triton.floats import INTERPRETED

# The first thread asks for a run of bytes, whose address and length are multiples of 16.
BULK_PREFETCH = tl.constexpr(
    "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0; "
    "@first cp.async.bulk.prefetch.L2.global [$1], $2; }"
)


@triton.jit
def wait_for_inputs() -> None:
    """Lets the next kernel start, and waits until the previous one has finished."""
    if not INTERPRETED and cuda_capability_geq(9):
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(start: tl.tensor, SIZE: tl.constexpr) -> None:
    """Asks for `SIZE` bytes to be brought to L2. That is safe before `wait_for_inputs`, since L2 is coherent."""
    if not INTERPRETED and cuda_capability_geq(9) and SIZE >= 16:
        tl.inline_asm_elementwise(BULK_PREFETCH, "=&r,l,r", [start.to(tl.int64) & -16, SIZE & -16], tl.int32, False, 1)
