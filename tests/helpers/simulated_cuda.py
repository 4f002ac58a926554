"""CUDA graphs as far as the CPU can play them: a capture changes nothing, and a replay keeps to its addresses."""

import contextlib
import functools
import os
import threading
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_gguf.backends import extension, sampling
from torch_gguf.hf.decoding import cuda_graph, lowering, recorder
from torch_gguf.hf.fused import rotation
from torch_gguf.ops import matmul


class _Capturing(threading.local):
    graph = None


_here, _only_capture = _Capturing(), threading.Lock()


class Graph(TorchDispatchMode):
    def pool(self):
        return self._pool or self

    def capture_begin(self, pool, capture_error_mode):
        self._pool = pool
        assert _only_capture.acquire(blocking=False), "torch allows one capture at a time"
        self.calls, _here.graph = [], self
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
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
        """Notes a call without making it. Its results hold whatever their memory did."""
        with _disable_current_modes():
            if not hasattr(function, "_schema"):
                result, outputs = None, []
            elif function._schema.is_mutable:
                targets = [kwargs[each.name] for each in function._schema.arguments if each.is_out] or [args[0]]
                result, outputs = targets[0] if len(targets) == 1 else tuple(targets), []
            else:
                with FakeTensorMode() as mode:
                    fake_args, fake_kwargs = tree_map_only(torch.Tensor, mode.from_tensor, (args, kwargs))
                    shapes = function(*fake_args, **fake_kwargs)
                result = tree_map_only(torch.Tensor, _allocated, shapes)
                outputs = _tensors(result)
            self.calls.append((name, function, *tree_map_only(torch.Tensor, _address, (args, kwargs, outputs))))
        return result


def _allocated(like):
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)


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
    # A class, since libraries that are imported meanwhile use it in annotations.
    noting = type("CUDAGraph", (), {"__new__": lambda _: graphs.append(kind()) or graphs[-1]})
    monkeypatch.setattr(torch.cuda, "CUDAGraph", noting)
    if is_real:
        return graphs

    monkeypatch.setattr(cuda_graph, "_GRAPHED_DEVICES", {"cpu"})
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", mock.Mock(), raising=False)
    if os.environ.get("TORCH_GGUF_BACKEND") != "triton":  # Without Triton, a GPU's tape keeps torch's operators.
        for module in (recorder, lowering):
            monkeypatch.setattr(module, "as_kernels", lambda *arguments: None)
    for module in (sampling, rotation):
        monkeypatch.setattr(module, "is_native", lambda tensor: False)
    for name in ("device", "stream"):
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
    for name in ("Stream", "current_device", "default_generators"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: bool(_here.graph))
    monkeypatch.setattr(matmul, "_ids_below", lambda limit, ids: ids.long().contiguous())  # as for a GPU's
    for name in ("run", "replay"):
        monkeypatch.setattr(extension.kernels, name, _captured(getattr(extension.kernels, name), str))
    if os.environ.get("TRITON_INTERPRET") or os.environ.get("TORCH_GGUF_EMULATE", "").startswith("sm_"):
        from torch_gguf.backends.triton.launch import Launch

        monkeypatch.setattr(Launch, "__call__", _captured(Launch.__call__, lambda launch: launch.kernel.fn.__name__))
    return graphs
