"""The bytes that FSDP2 sends and receives for a packed weight that is sharded by rows."""

import torch
from torch import Tensor


def outgoing(blocks: Tensor, shape: torch.Size, ranks: int) -> Tensor:
    """Returns the bytes that one rank sends of a weight whose values have `shape`."""
    if not shape[0] % ranks:
        return blocks
    # FSDP2 insists that a padded share has the shape of its values. Two bytes for each value hold any format.
    padded = blocks.new_zeros(-(-shape[0] // ranks), *shape[1:-1], 2 * shape[-1])
    padded[: len(blocks), ..., : blocks.shape[-1]] = blocks
    return padded.view(torch.int16) if blocks.shape[-1] > shape[-1] else padded[..., : shape[-1]].contiguous()


def incoming(gathered: Tensor, shape: torch.Size, row_bytes: int) -> Tensor:
    return gathered.view(torch.uint8)[: shape[0], ..., :row_bytes]


def refill(blocks: Tensor, gathered: Tensor) -> None:
    """Copies newly gathered bytes into a weight's blocks.

    Unless they were padded, the blocks are the gathered bytes themselves.
    """
    if blocks.data_ptr() != gathered.data_ptr():
        blocks.data.copy_(gathered)  # autograd holds them, and must not see a change


def mark_gathered(blocks: Tensor) -> Tensor:
    vars(blocks.untyped_storage())["_is_gathered"] = True
    return blocks


def is_gathered(blocks: Tensor) -> bool:
    """Whether FSDP has gathered these bytes, and so will free them while their tensors live on."""
    return "_is_gathered" in vars(blocks.untyped_storage())
