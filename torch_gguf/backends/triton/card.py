"""What the choice of kernels and tiles needs to know about a GPU."""

import functools
from typing import NamedTuple

import torch

# The prefixes of AMD's architectures with matrix units. CDNA's take float32 too, and RDNA's do not.
_CDNA, _RDNA = ("gfx908", "gfx90a", "gfx94", "gfx95"), ("gfx11", "gfx12")


class Card(NamedTuple):
    architecture: int | str  # NVIDIA's compute capability, such as 90, or AMD's name, such as "gfx942"
    multiprocessors: int
    lanes: int = 32  # in a warp

    @property
    def is_amd(self) -> bool:
        return isinstance(self.architecture, str)

    @property
    def is_rdna(self) -> bool:
        """Whether it is a Radeon, whose matrix units want each operand in two lanes, which doubles its registers."""
        return str(self.architecture).startswith(_RDNA)

    @property
    def overlaps_kernels(self) -> bool:
        """Whether a kernel can start before the previous one ends. See `overlap`."""
        return isinstance(self.architecture, int) and self.architecture >= 90

    @property
    def float32_precision(self) -> str:
        """The `input_precision` for `tl.dot`. Plain TF32 keeps only 10 bits, and ROCm has no three-product form."""
        return "ieee" if self.is_amd else "tf32x3"

    def has_tensor_cores(self, dtype: torch.dtype) -> bool:
        """Whether `tl.dot` runs on them. Triton leaves a T4's unused, and its substitute spills kilobytes."""
        if isinstance(self.architecture, int):
            return self.architecture >= 80
        return self.architecture.startswith(_CDNA) or (self.is_rdna and dtype != torch.float32)


# For the interpreter: few multiprocessors, yet enough that small problems are split too.
STAND_IN = Card(90, multiprocessors=4)


def card_of(device: torch.device) -> Card:
    """Describes a device's GPU. Meta tensors, for which kernels are only compiled, count as the current GPU's."""
    if device.type == "meta" and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    return _describe(device) if device.type == "cuda" else STAND_IN


@functools.cache
def _describe(device: torch.device) -> Card:
    found = torch.cuda.get_device_properties(device)
    architecture = found.gcnArchName.partition(":")[0] if torch.version.hip else 10 * found.major + found.minor
    return Card(architecture, found.multi_processor_count, found.warp_size)
