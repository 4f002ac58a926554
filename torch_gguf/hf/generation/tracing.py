"""Compiles a module once for all the modules that differ from it only in the values of their weights.

`torch.compile` would check its guards and unwrap every packed weight on each call of each layer, and would give up
after eight mixes of formats. Here `fingerprint` stands in for the guards, and is checked once per generation.
"""

import copy
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from torch_gguf.checkpoint.tensors import stored
from torch_gguf.hf.generation.cpu_tape import make_recordable
from torch_gguf.tensor import GGUFTensor
from torch_gguf.tensor.packed import wrap

Function = Callable[..., Sequence[Tensor]]

_INDUCTOR_OPTIONS = {
    "cpp_wrapper": False,  # a tape could not see into it
    "pattern_matcher": False,  # setting it up takes seconds, and no pattern applies
    "cpp.min_chunk_size": 8192,  # waking the other threads costs more than a shorter loop
}
# What every module has, and the one attribute in which layers differ without computing differently.
_IRRELEVANT = {*vars(nn.Module()), "layer_idx"} - {"training"}


def weights_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def fingerprint(module: nn.Module) -> Hashable:
    """All that a trace of `module` depends on, such as the formats of its weights and which adapters are active."""
    settings = [
        (type(part), [item for item in vars(part).items() if item[0] not in _IRRELEVANT and _is_setting(item[1])])
        for part in module.modules()
    ]
    layouts = [
        (data.shape, data.stride(), data.device, weight.dtype, getattr(weight, "_encoding", None))
        for weight in weights_of(module)
        for data in [stored(weight)]
    ]
    return repr(settings), tuple(layouts)


def compile_module(
    module: nn.Module, inputs: Sequence[Tensor], varying: dict[int, int], substitutes: dict[int, Any]
) -> Function:
    """A function of `*stored weights, *inputs`, in which input `i` may change in size along dimension `varying[i]`.

    The trace runs on a copy of `module`, in which each object whose id is in `substitutes` is replaced.
    """
    weights = weights_of(module)

    def call(*tensors: Tensor) -> Sequence[Tensor]:
        stand_ins = {id(weight): _like(weight, data) for weight, data in zip(weights, tensors, strict=False)}
        return copy.deepcopy(module, stand_ins | substitutes)(*tensors[len(weights) :])

    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    fakes = [_fake(mode, stored(weight).detach(), None) for weight in weights]
    fakes += [_fake(mode, tensor, varying.get(index)) for index, tensor in enumerate(inputs)]
    with torch.no_grad(), mode:
        graph = make_fx(call, tracing_mode="real")(*fakes)
    # A hit in AOTAutograd's cache would skip `_generate_code`. Inductor's own cache still spares the work.
    uncached = torch._functorch.config.patch(enable_autograd_cache=False)
    with torch.no_grad(), uncached, torch._guards.tracing(torch._guards.TracingContext(mode)):
        return compile_fx(graph, fakes, _generate_code, _INDUCTOR_OPTIONS)  # type: ignore[return-value]


def bind(function: Function, module: nn.Module) -> functools.partial:
    return functools.partial(function, *(stored(weight).detach() for weight in weights_of(module)))


def _generate_code(*args: Any, **kwargs: Any) -> Any:
    compiled: Any = compile_fx_inner(*args, **kwargs)
    if "cuda" not in compiled.device_types:
        make_recordable(compiled.current_callable.__globals__)
    return compiled


def _is_setting(value: Any) -> bool:
    return isinstance(value, bool | int | float | str | list | tuple | set | dict)


def _like(weight: Tensor, data: Tensor) -> Tensor:
    return wrap(data, weight._encoding) if isinstance(weight, GGUFTensor) else data


def _fake(mode: FakeTensorMode, tensor: Tensor, varying: int | None) -> Tensor:
    sizes = [DimDynamic.DYNAMIC if dim == varying else DimDynamic.STATIC for dim in range(tensor.dim())]
    return mode.from_tensor(tensor, symbolic_context=StatelessSymbolicContext(dynamic_sizes=sizes))
