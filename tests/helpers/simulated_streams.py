"""A GPU that weights visit, played by the CPU for values or by the meta device for placement and memory."""

import contextlib
import threading
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torch_gguf.backends import staging
from torch_gguf.hf.loading import hosting


class Stream:
    def __init__(self, log, name):
        self.log, self.name = log, name

    def record_event(self):
        self.log.append(("record", event := object()))
        return event

    def wait_event(self, event):
        self.log.append(("wait", event))

    def synchronize(self):
        self.log.append(("synchronize", self.name))


def install(monkeypatch, device):
    """Makes GPU 0 of a device map that device. Gives a log of what happens to each copy of a weight, and to streams."""
    log, current, empty_like, copy = [], threading.local(), torch.empty_like, staging.copy_in_chunks
    compute = Stream(log, "compute")

    @contextlib.contextmanager
    def on_stream(stream):
        current.stream = stream
        yield
        del current.stream

    def allocate(like, **options):
        made = empty_like(like, **options)
        if like.dtype == torch.uint8 and "device" in options:
            made.fill_(255).ticket = ticket = len(log), like.data_ptr()  # Such bytes decode to NaN.
            log.append(("allocate", ticket))
            weakref.finalize(made.untyped_storage(), log.append, ("free", ticket))
        return made

    def send(target, source, stream):
        assert stream is current.stream is not compute
        log.append(("copy", target.ticket))
        copy(target, source, stream) if target.is_cpu else stream.synchronize()

    monkeypatch.setattr(hosting, "cuda_device", lambda place: torch.device(device) if place == 0 else None)
    monkeypatch.setattr(staging, "copy_in_chunks", send)
    monkeypatch.setattr(torch, "empty_like", allocate)
    monkeypatch.setattr(torch.cuda, "Stream", type("Stream", (), {"__new__": lambda *_: Stream(log, "second")}))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: getattr(current, "stream", compute))
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: log.append(("use", tensor.ticket)))
    if device == "meta":  # where torch would keep all the scores, as no GPU's attention does
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", _flash_attention)
    return log


def _flash_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]


class MetaMemory(TorchDispatchMode):
    """Counts the bytes that the meta device would hold. Any truth value that is read from it is true."""

    def __init__(self, tensors):
        super().__init__()
        self.now = self.peak = 0
        self._seen = weakref.WeakSet()
        self._count(tensors)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return True
        self._count(tree_leaves(result := func(*args, **(kwargs or {}))))
        return result

    def _count(self, tensors):
        for tensor in tensors:
            tensor = getattr(tensor, "blocks", tensor)
            is_there = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_meta
            if is_there and (storage := tensor.untyped_storage()) not in self._seen:
                self._seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)
