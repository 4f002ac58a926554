"""CUDA graphs as far as the CPU can play them: a capture changes nothing, and a replay keeps to its addresses."""

import contextlib
import functools
import os
import threading
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.generation import utils as generation

from torch_gguf.backends import extension
from torch_gguf.hf.generation import cache_memory, step
from torch_gguf.hf.generation.cuda_graph import CudaGraph
from torch_gguf.ops import matmul

BUDGET = 1 << 20


class _Capturing(threading.local):
    graph = None


_here, _only_capture = _Capturing(), threading.Lock()


class Graph(TorchDispatchMode):
    def capture_begin(self, capture_error_mode):
        assert _only_capture.acquire(blocking=False), "torch allows one capture at a time"
        self.calls, self._before, _here.graph = [], {}, self
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        for storage, values in self._before.items():
            storage.copy_(values)
        _here.graph = None
        _only_capture.release()

    def replay(self):
        with torch.inference_mode():
            for _, function, args, kwargs, outputs in self.calls:
                result = function(*args, **kwargs)
                for output, value in zip(outputs, _tensors(result) if outputs else (), strict=True):
                    output.copy_(value)

    def launches(self):
        return [name for name, *_ in self.calls]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.lift_fresh.default:
            raise RuntimeError("a literal would be copied from the host")
        is_work = not (func.is_view or "empty" in func.__name__ or "_unsafe_view" in func.__name__)
        return self.add(str(func), func, args, kwargs or {}) if is_work else func(*args, **(kwargs or {}))

    def add(self, name, function, args, kwargs):
        with _disable_current_modes():
            for tensor in _tensors((args, kwargs)):
                if tensor.dtype != torch.uint8 and (storage := tensor.untyped_storage()) not in self._before:
                    self._before[storage] = storage.clone()
            result = function(*args, **kwargs)
            self.calls.append(
                (name, function, *tree_map_only(torch.Tensor, _address, (args, kwargs, _tensors(result))))
            )
        return result


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _address(tensor):
    return tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def _captured(function, name_of):
    @functools.wraps(function)
    def launch(*args):
        return _here.graph.add(name_of(args[0]), function, args, {}) if _here.graph else function(*args)

    return launch


def install(monkeypatch):
    graphs, is_real = [], torch.cuda.is_available()
    kind = torch.cuda.CUDAGraph if is_real else Graph
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graphs.append(kind()) or graphs[-1])
    monkeypatch.setattr(cache_memory, "budget", lambda device: BUDGET)
    if is_real:
        return graphs

    monkeypatch.setitem(step.RECORDINGS, "cpu", CudaGraph)
    for name in ("device", "stream"):
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
    for name in ("Stream", "current_device", "default_generators"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: bool(_here.graph))
    monkeypatch.setattr(matmul, "_ids_below", lambda limit, ids: ids.long().contiguous())  # as for a GPU's
    monkeypatch.setattr(extension.kernels, "run", _captured(extension.kernels.run, str))
    if os.environ.get("TRITON_INTERPRET"):
        from torch_gguf.backends.triton.launch import Launch

        monkeypatch.setattr(Launch, "__call__", _captured(Launch.__call__, lambda launch: launch.kernel.fn.__name__))

    defers = generation.DeferredStopCheck.is_supported
    on_cuda = staticmethod(lambda device, *args, **kwargs: defers(torch.device("cuda"), *args, **kwargs))
    monkeypatch.setattr(generation.DeferredStopCheck, "is_supported", on_cuda)
    monkeypatch.setattr(torch, "Event", mock.Mock())
    return graphs
