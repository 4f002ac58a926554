"""Memory that the caches of successive generations take turns in, since a CUDA graph is tied to its addresses."""

import functools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor, UntypedStorage

_SHARE_OF_CARD = 1 / 64  # With a larger cache, a new capture is little beside the prompt.


@functools.cache
def budget(device: torch.device) -> float:
    """The bytes that may be kept. A tape moves to any cache, so the CPU keeps none."""
    return _SHARE_OF_CARD * torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


class CacheMemory:
    def __init__(self) -> None:
        self._kept: dict[tuple[int, ...], list[UntypedStorage]] = {}  # by their sizes; the longest unused first
        self._guests: Sequence[Tensor] = ()

    def take_in(self, cache: Sequence[Tensor]) -> None:
        """Moves the tensors, in place, to where the last cache of their sizes was."""
        if len(cache) == len(self._guests) and all(map(operator.is_, cache, self._guests)):
            return
        self.send_away()
        if not cache or not (limit := budget(cache[0].device)):
            return
        storages = _storages(cache)
        if sum(sizes := tuple(map(UntypedStorage.nbytes, storages))) > limit:
            return
        homes = self._kept.pop(sizes, None)
        while sum(map(sum, self._kept)) + sum(sizes) > limit:
            del self._kept[next(iter(self._kept))]
        self._kept[sizes], self._guests = _move(cache, homes), cache

    def send_away(self) -> None:
        """Gives the cache memory of its own again, since the caller may keep it."""
        guests, self._guests = self._guests, ()
        _move(guests, None)


def _storages(tensors: Sequence[Tensor]) -> list[UntypedStorage]:
    return list(dict.fromkeys(tensor.untyped_storage() for tensor in tensors))


def _move(tensors: Sequence[Tensor], homes: list[UntypedStorage] | None) -> list[UntypedStorage]:
    """Copies each storage to its home, or to new memory, and points the tensors there."""
    storages = _storages(tensors)
    homes = homes or [UntypedStorage(storage.nbytes(), device=storage.device) for storage in storages]
    moved = {storage: home.copy_(storage, non_blocking=True) for storage, home in zip(storages, homes, strict=True)}
    with torch.inference_mode():
        for tensor in {id(tensor): tensor for tensor in tensors}.values():
            tensor.set_(moved[tensor.untyped_storage()], tensor.storage_offset(), tensor.shape, tensor.stride())
    return homes
