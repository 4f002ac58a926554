"""Records how a model calls its layers, so that each can run again alone."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Call(NamedTuple):
    """The arguments that the model gave one layer for one chunk, apart from the hidden states."""

    number: int  # of the layer
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: torch.device

    def run(self, layers: list[nn.Module], x: Tensor) -> Tensor:
        return hidden_output(layers[self.number](x.to(self.device, copy=True), *self.args, **self.kwargs))


@contextlib.contextmanager
def recording(layers: list[nn.Module]) -> Iterator[tuple[list[Call], list[Tensor]]]:
    """Gives two lists, which a forward pass fills with the layers' calls and with their inputs, as bfloat16."""
    calls, inputs = list[Call](), list[Tensor]()

    def record(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x, rest, named = _split(args, kwargs)
        calls.append(Call(layers.index(layer), rest, named, x.device))
        inputs.append(x.detach().to("cpu", torch.bfloat16, copy=True))

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
        yield calls, inputs


def run_up_to(model: Any, layer: nn.Module, ids: Tensor, take: Callable[[Tensor], object]) -> None:
    """Runs the model on a chunk until it reaches `layer`, and gives `take` that layer's input."""

    class Reached(Exception):
        pass

    def stop(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        take(_split(args, kwargs)[0])
        raise Reached

    with layer.register_forward_pre_hook(stop, with_kwargs=True), contextlib.suppress(Reached):
        model(ids[None].to(model.device), use_cache=False)


def hidden_output(out: Any) -> Tensor:
    return out if isinstance(out, Tensor) else out[0]


def _split(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, tuple[Any, ...], dict[str, Any]]:
    named = dict(kwargs)
    return args[0] if args else named.pop("hidden_states"), args[1:], named
