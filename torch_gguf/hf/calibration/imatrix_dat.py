"""Reads `imatrix.dat`, llama.cpp's importance matrix from before it used GGUF.

The file is a count of entries and, for each, a name, a number of chunks, and a run of float32 sums over those chunks.
Counts and lengths are int32. The text's name may follow.
"""

import io
import re

import numpy as np
import torch
from torch import Tensor

from torch_gguf.errors import GGUFError

_ONE_EXPERT = re.compile(r"(blk\.\d+\.ffn_(?:gate|up|down))\.(\d+)\.weight")  # from before experts were stacked


def read_entries(file: io.BufferedReader) -> dict[str, tuple[Tensor, int]]:
    """Each matrix's sums, and the chunks that they are over. The sums of a stack's experts follow one another."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)

    def read(count: int) -> bytes:
        if not 0 < count <= size - file.tell():
            raise GGUFError("this is not an importance matrix, as GGUF or as imatrix.dat, or it is cut short")
        return file.read(count)

    def number() -> int:
        return int.from_bytes(read(4), "little", signed=True)

    entries = {}
    for _ in range(max(number(), 1)):  # It is never empty.
        name, chunks = read(number()).decode(errors="replace"), number()
        sums = torch.from_numpy(np.frombuffer(read(4 * number()), "<f4").astype(np.float32))
        entries[name] = sums, max(chunks, 1)  # The first version stored means, with no count.
    return _with_stacked_experts(entries)


def _with_stacked_experts(entries: dict[str, tuple[Tensor, int]]) -> dict[str, tuple[Tensor, int]]:
    stacks: dict[str, dict[int, Tensor]] = {}
    for match in filter(None, map(_ONE_EXPERT.fullmatch, list(entries))):
        sums, chunks = entries.pop(match[0])
        stacks.setdefault(f"{match[1]}_exps.weight", {})[int(match[2])] = sums / chunks
    for name, experts in stacks.items():
        if max(experts) >= len(experts):
            raise GGUFError(f"the importance of {name!r:.100} lacks an expert; measure it again, on a longer text")
        entries[name] = torch.cat([experts[index] for index in sorted(experts)]), 1
    return entries
