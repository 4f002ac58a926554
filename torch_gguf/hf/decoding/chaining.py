"""Joins each run of torch's small operators in a GPU's step into one launch: masks, angles, routers and gates."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_gguf.backends import proving
from torch_gguf.backends.proving.closeness import is_close
from torch_gguf.backends.triton.layers.chain import Link, as_link, plan
from torch_gguf.hf.decoding.lowering import Chainable

_FEW = 2048  # elements. One program goes through so many sooner than another kernel would start.
_MOST_LINKS = 24  # Their arguments must fit in a launch's 4 KB.

_is_proven: dict[Any, bool] = {}  # for each kind of chain that has run

Operator = tuple[Chainable, list[Link]]


def join_chains(entries: list[Any]) -> list[Any]:
    """Returns an attached tape's entries with chains in place of their operators. The last bits may differ."""
    joined: list[Any] = []
    for are_linked, group in itertools.groupby(map(_with_links, entries), lambda each: bool(each[1])):
        for run in _runs(list(group)) if are_linked else ([each] for each in group):
            joined.append(Chain(run) if len(run) > 1 else run[0][0])
    return joined


def _with_links(entry: Any) -> tuple[Any, list[Any]]:
    links = list(map(as_link, entry.calls)) if isinstance(entry, Chainable) else []
    return entry, links if all(links) else []


def _runs(operators: list[Operator]) -> Iterator[list[Operator]]:
    """Splits neighbours into the longest runs that one launch can take."""
    run: list[Operator] = []
    for operator in operators:
        links = [link for _, own in (*run, operator) for link in own]
        if run and not (len(links) <= _MOST_LINKS and (_are_small(links) or _are_aligned(links))):
            yield run
            run = []
        run.append(operator)
    yield run


def _are_small(links: Sequence[Link]) -> bool:
    return all(link.elements <= _FEW for link in links)


def _are_aligned(links: Sequence[Link]) -> bool:
    """Whether each element depends only on the same element of the earlier results, so that programs need not meet."""
    if any(link.kind.width or link.elements != links[0].elements for link in links):
        return False
    written = {link.tensors[0].untyped_storage(): _place_of(link.tensors[0]) for link in links}
    for link in links:
        for index, (tensor, strides) in enumerate(zip(link.tensors, link.strides, strict=True)):
            if (place := written.get(tensor.untyped_storage())) is not None:
                dense = [torch.Size(link.sizes[dim + 1 :]).numel() for dim in range(len(strides))]
                if _place_of(tensor) != place or strides != dense or (link.kind.name, index) == ("take", 2):
                    return False
    return True


def _place_of(tensor: Tensor) -> tuple[int, int]:
    return int(tensor.storage_offset()), tensor.itemsize


class Chain:
    """A tape's entry that runs some operators in one launch, once that has given torch's result on this device."""

    def __init__(self, run: Sequence[Operator]) -> None:
        self._operators = [operator for operator, _ in run]
        self._links = [link for _, own in run for link in own]
        self._tensors = tuple(link.tensors for link in self._links)
        self._launch = plan(self._links, is_parallel=not _are_small(self._links))
        self._kind = (
            self._tensors[0][0].device,
            *((link.kind, *(x.dtype for x in link.tensors)) for link in self._links),
        )

    def __call__(self) -> None:
        if self._kind not in _is_proven:
            _is_proven[self._kind] = self._prove()
        self._launch(self._tensors) if _is_proven[self._kind] else self._in_torch()

    def _in_torch(self) -> None:
        for operator in self._operators:
            operator()

    def _prove(self) -> bool:
        """Runs both ways from the same state, and leaves that state."""
        written = [x for operator in self._operators for x in operator.outputs]
        before = {x.untyped_storage(): x.untyped_storage().clone() for x in written}
        # Temporaries share memory, so only the last one in each place is left. torch may order ties otherwise.
        left: dict[Any, Any] = {x.untyped_storage(): x.dtype for x in written}
        left |= {link.tensors[1].untyped_storage(): None for link in self._links if link.kind.name == "top_k"}

        def results_of(run: Callable[[], None]) -> list[Tensor]:
            run()
            results = [x.clone() for x in written if x.dtype == left[x.untyped_storage()]]
            for storage, contents in before.items():
                storage.copy_(contents)
            return results

        def proof(found: list[Tensor], *_: Tensor) -> bool:
            return all(map(_agree, found, results_of(self._in_torch)))

        try:
            is_right = proving.passes(proof, results_of(lambda: self._launch(self._tensors)), tuple(written))
            fault = None if is_right else "differs from torch's"
        except proving.CompileError as error:
            fault = f"does not compile or start ({error})"
        if fault:
            names = ", ".join(link.kind.name for link in self._links)
            warnings.warn(f"some operators run in torch, since Triton's failed: its {names} {fault}", stacklevel=1)
        return not fault


def _agree(found: Tensor, expected: Tensor) -> bool:
    return is_close(found, expected) if found.is_floating_point() else torch.equal(found, expected)
