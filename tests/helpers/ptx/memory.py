"""Global and shared memory, which check each access.

Threads run in lockstep, so a race never shows in a result. It is found from who has touched each byte since the last
barrier. The lanes of a warp count as ordered, and storing the value that is there already is no race: Triton has
several warps store one value.
"""

import ctypes

import numpy as np

LANES = 32


class Fault(Exception):
    """A kernel has done what a GPU may punish. No code of the product catches this."""


class Region:
    """Some bytes, with masks of the warps that have read and written each since the last barrier."""

    def __init__(self, name, data, start, size):
        self.name, self.data, self.start, self.size = name, data, start, size
        self._readers, self._writers = np.zeros((2, len(data)), np.uint32)
        self._touched = []

    def indices(self, addresses, size, is_store):
        """`[threads, size]`. A load may take the whole word that the last byte is in."""
        offsets = addresses.astype(np.int64) - self.start
        if (addresses % size).any():
            raise Fault(f"a misaligned address in {self.name} memory")
        if offsets.min() < 0 or offsets.max() + size > (self.size if is_store else len(self.data)):
            raise Fault(f"an address out of bounds in {self.name} memory")
        return offsets[:, None] + np.arange(size)

    def load(self, threads, at):
        warps, writers = self._warps(threads, at), self._writers[at]
        self.refuse((writers != 0) & (writers & warps == 0))
        np.bitwise_or.at(self._readers, at, warps)
        return self.data[at]

    def store(self, threads, at, values):
        """Returns which bytes it has changed."""
        warps, changes = self._warps(threads, at), self.data[at] != values
        self.refuse(changes & ((self._readers[at] | self._writers[at]) & ~warps != 0))
        self.data[at] = values
        self.refuse(self.data[at] != values)
        counts = changes | (self._writers[at] != 0)
        np.bitwise_or.at(self._writers, at[counts], warps[counts])
        return changes

    def _warps(self, threads, at):
        self._touched.append(at)
        return np.repeat((1 << threads // LANES).astype(np.uint32)[:, None], at.shape[1], 1)

    def refuse(self, races, among="warps"):
        if races.any():
            raise Fault(f"a race between {among} in {self.name} memory")

    def pass_barrier(self):
        for at in self._touched:
            self._readers[at] = self._writers[at] = 0
        self._touched.clear()


class SharedMemory(Region):
    def __init__(self, size):
        super().__init__("shared", np.full(size, 0xFF, np.uint8), 0, size)  # NaN, until it is written

    def read(self, threads, addresses, size):
        return self.load(threads, self.indices(addresses, size, is_store=False))

    def write(self, threads, addresses, values):
        """Of a warp's lanes that share an address, one wins. They all store Triton's sums, up to their last bits."""
        _, first, places = np.unique(threads // LANES << 32 | addresses, return_index=True, return_inverse=True)
        self.store(threads, self.indices(addresses, values.shape[1], is_store=True), values[first[places]])


class _Storage(Region):
    def __init__(self, storage):
        start, size = storage.data_ptr(), storage.nbytes()
        data = np.ctypeslib.as_array((ctypes.c_uint8 * (size + -(start + size) % 4)).from_address(start))
        super().__init__("global", data, start, size)
        self.last_reader, self.last_writer = np.zeros((2, len(data)), np.int32)  # programs, counted from 1


class GlobalMemory:
    """The storages of a launch's tensors. Only an atomic that acquires and releases orders two programs."""

    def __init__(self, storages):
        self._storages = list({each.data_ptr(): _Storage(each) for each in storages if each.nbytes()}.values())
        self._released = {}  # by address, the programs that an atomic there comes after

    def start_program(self, number):
        self.pass_barrier()
        self._program, self._ordered = number, np.zeros(number + 1, bool)
        self._ordered[[0, number]] = True

    def pass_barrier(self):
        for storage in self._storages:
            storage.pass_barrier()

    def _locate(self, addresses, size, is_store):
        for storage in self._storages:
            if storage.start <= addresses[0] < storage.start + storage.size:
                return storage, storage.indices(addresses, size, is_store)
        raise Fault("an address out of bounds in global memory")

    def read(self, threads, addresses, size):
        storage, at = self._locate(addresses, size, is_store=False)
        storage.refuse(~self._ordered[storage.last_writer[at]], "programs")
        storage.last_reader[at] = np.where(self._ordered[others := storage.last_reader[at]], self._program, others)
        return storage.load(threads, at)

    def write(self, threads, addresses, values):
        storage, at = self._locate(addresses, values.shape[1], is_store=True)
        changed = at[storage.store(threads, at, values)]
        for others in (storage.last_reader, storage.last_writer):
            storage.refuse(~self._ordered[others[changed]], "programs")
        storage.last_writer[changed] = self._program

    def add_atomically(self, address, amount, is_ordering):
        """Returns the old word."""
        storage, (at,) = self._locate(np.array([address]), 4, is_store=True)
        word = storage.data[at[0] : at[0] + 4].view(np.uint32)
        old, word[0] = word[0], word[0] + amount
        if is_ordering:
            self._released.setdefault(int(address), []).append(self._program)
            self._ordered[self._released[int(address)]] = True
        return old
