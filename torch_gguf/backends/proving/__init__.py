"""Makes each GPU kernel prove itself on the user's device, since few devices and compilers can be tested.

When a call has launched a kernel for the first time, some of its result is compared with the reference. If they
differ, or the kernel does not compile, the next back end serves that call and all later ones.
"""

import contextlib
import functools
import importlib
import platform
import threading
from collections.abc import Hashable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from torch_gguf.backends import extension, sampling, selection
from torch_gguf.backends.modes import without_autocast
from torch_gguf.backends.proving import layers, matmuls
from torch_gguf.backends.proving.layers import Operation, Proof
from torch_gguf.internals.of_torch import tree_leaves, without_dispatch_modes, without_torch_functions

Function = TypeVar("Function", bound=Operation)


class CompileError(Exception):
    """A kernel could not be compiled or launched."""


class _Thread(threading.local):
    has_new_kernel = False  # It has launched one that has yet to be checked.


_thread = _Thread()
launched: dict[int, Any] = {}  # the compiled kernels that have run
rehearsed: set[Any] = set()  # the kinds of call that have been tried on a copy of their state


def note_launch(kernel: Any) -> None:
    """Tells that a compiled kernel has been launched. The first time, the call under way is then checked."""
    if id(kernel) not in launched:
        launched[id(kernel)], _thread.has_new_kernel = kernel, True


def proven_matmul(backend: str, function: Function) -> Function:
    """Puts a function of `Backend` behind the proof of its name."""
    name = function.__name__

    def fallback(*arguments: Any) -> Any:
        """Runs the next back end. One without `linears` or `gated_linear` gives None, and the layers run apart."""
        theirs = getattr(selection.fallback_of(backend), name, None)
        return theirs and theirs(*arguments)

    return _guarded(backend, function, getattr(matmuls, name), fallback)


def proven_layer(backend: str, function: Function) -> Function:
    """Puts a fused layer operation behind the proof of its name."""
    name = function.__name__
    definition = layers.definition_of(name)
    if name in layers.STATE_AT:
        return _rehearsing(backend, function, definition, layers.STATE_AT[name])
    if name in layers.BY_TOKEN:
        return _guarded(
            backend, function, layers.on_first_tokens(function, definition, layers.BY_TOKEN[name]), definition
        )
    return _guarded(backend, function, layers.PROOFS.get(name) or layers.agrees_with(definition), definition)


def proven_sampler(backend: str, function: Function) -> Function:
    """Puts a sampler behind a proof, for which it and the definition each append a token to a copy of the state."""

    def on_copy(run: Operation) -> Operation:
        @functools.wraps(run)
        def rehearse(state: sampling.State, *others: Any) -> Tensor:
            run(copy := sampling.State(*map(torch.clone, state)), *others)
            return torch.cat([each.flatten() for each in copy])

        return rehearse

    def proof(found: Tensor, *arguments: Any) -> bool:
        return torch.equal(found, on_copy(sampling.sample)(*arguments))

    def kind_of(state: sampling.State, rules: sampling.Rules, logits: Tensor) -> Hashable:
        return logits.device, logits.dtype, logits.shape[1], bool(rules.temperature), rules.unpenalized is None

    return _after_rehearsal(
        backend, function, sampling.sample, _guarded(backend, on_copy(function), proof, _nothing), kind_of
    )


def _guarded(backend: str, function: Function, proof: Proof, fallback: Operation) -> Function:
    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if backend not in selection.faults:
            try:
                result = function(*arguments)
                if not _thread.has_new_kernel or passes(proof, result, arguments):
                    return result
                fault = "differs from the reference"
            except CompileError as error:
                fault = f"does not compile or start ({error})"
            selection.give_up(backend, f"its {function.__name__} {fault}, {_describe(backend, arguments)}")
        return fallback(*arguments)

    return cast(Function, call)


def _rehearsing(backend: str, function: Function, definition: Operation, state_at: int) -> Function:
    """Wraps an operation that may overwrite one argument, so that its proof runs on a copy of that."""

    def on_copy(run: Operation) -> Operation:
        @functools.wraps(run)
        def rehearse(*arguments: Any) -> Any:
            return run(*(x.clone() if i == state_at and x is not None else x for i, x in enumerate(arguments)))

        return rehearse

    def kind_of(x: Tensor, *others: Any) -> Hashable:
        sizes = tuple((each.dtype, each.shape[-1]) if isinstance(each, Tensor) else each for each in others)
        return x.device, x.dtype, 1 in x.shape[1:], sizes  # Another model's sizes are another kernel.

    rehearse = _guarded(backend, on_copy(function), layers.agrees_with(on_copy(definition)), _nothing)
    return _after_rehearsal(backend, function, definition, rehearse, kind_of)


def _after_rehearsal(
    backend: str, function: Function, definition: Operation, rehearse: Operation, kind_of: Operation
) -> Function:
    perform = _guarded(backend, function, lambda *_: True, definition)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if (kind := (function, kind_of(*arguments))) not in rehearsed:
            rehearsed.add(kind)
            with _unrecorded():
                rehearse(*arguments)
        return perform(*arguments)

    return cast(Function, call)


def _nothing(*arguments: Any) -> None:
    pass


def passes(proof: Proof, result: Any, arguments: tuple[Any, ...]) -> bool:
    """Runs a proof of the last launch, unseen by recordings."""
    _thread.has_new_kernel = False
    if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():  # No value can be read now.
        return True
    with _unrecorded(), without_autocast(tree_leaves(arguments)[0]):
        return proof(result, *arguments)


@contextlib.contextmanager
def _unrecorded() -> Iterator[None]:
    """Hides some work from the recording of a step."""
    token = extension.listener.set(None)
    try:
        with without_dispatch_modes(), without_torch_functions():
            yield
    finally:
        extension.listener.reset(token)


def _describe(backend: str, arguments: tuple[Any, ...]) -> str:
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
    shown = [f"{x.dtype} {list(x.shape)}" for x in tensors]
    shown += [leaf.name for leaf in tree_leaves(arguments) if hasattr(leaf, "block_bytes")]
    device = torch.cuda.get_device_name(tensors[0].device) if tensors[0].is_cuda else platform.platform()
    compiler = importlib.import_module("triton" if backend == "triton" else "torch")
    return f"for {', '.join(shown)} on {device} with {compiler.__name__} {compiler.__version__}"
