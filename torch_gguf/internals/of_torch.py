"""What we need from torch's private API."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction as without_torch_functions
from torch._C import DisableTorchFunctionSubclass as without_subclass_functions
from torch._C import DispatchKey, DispatchKeySet
from torch._C import _DisableTorchDispatch as without_dispatch_modes
from torch._C._dynamo.guards import dict_version
from torch.autograd import forward_ad, profiler
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

# torch's guides to tensor subclasses and modes use these under the same private paths. `dict_version` changes with
# every write to a dict, which is how Dynamo's guards notice a change without comparing the contents.
__all__ = [
    "DispatchKey",
    "TorchDispatchMode",
    "dict_version",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "without_dispatch_modes",
    "without_subclass_functions",
    "without_torch_functions",
]

# Operators that the dispatcher hands to a subclass or a mode under these names.
TO_COPY, UNSAFE_VIEW = torch.ops.aten._to_copy.default, torch.ops.aten._unsafe_view.default
PIN_MEMORY = torch.ops.aten._pin_memory.default
MAY_ASSIGN_DATA = torch.ops.aten._has_compatible_shallow_copy_type.default  # asked before `a.data = b`
COLLECTIVES = torch.ops._c10d_functional

COMPILED_MODULE = "_orig_mod"  # the attribute under which the result of `torch.compile` holds its module
IGNORED_BY_DDP = "_ddp_params_and_buffers_to_ignore"  # a model's attribute with the names that DDP does not broadcast

_USUAL_KEYS = DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView).raw_repr()


def schema_of(op: Any) -> Any:
    """An operator's arguments, and which of them it writes to or returns a view of."""
    return op._schema


def without_storage(cls: type[Tensor], *layout: Any, **options: Any) -> Any:
    """An instance of a tensor subclass with a shape and strides but no memory. C++ that asks for its address raises."""
    tensor = Tensor._make_wrapper_subclass(cls, *layout, **options)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def write_count(tensor: Tensor) -> int:
    """How often a tensor has been written to in place. The public API can only raise the count."""
    return tensor._version


def counting_writes() -> Any:
    """A context for `__torch_dispatch__`, in which views share a `write_count` and writes raise it, as elsewhere."""
    return torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False)


def direct_allocator(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """`torch.empty_strided` on the current device, past the parser and the dispatcher. It takes a third of the time."""
    guards: Any = torch._C._dynamo.guards
    return guards._empty_strided_cuda if device.type == "cuda" else guards._empty_strided_cpu


def free_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def may_use_amx() -> bool:
    """Whether the processor has Intel's matrix units, and the system lets this process use them."""
    return torch.cpu._init_amx()


# The public API can enter each of the following states, but not ask for it.


def has_dispatch_mode() -> bool:
    """Whether a dispatch mode, a tracer or a transform of `torch.func` intercepts this thread's operators."""
    return bool(torch._C._dispatch_tls_local_include_set().raw_repr() & ~_USUAL_KEYS)


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def in_func_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_below_autograd() -> bool:
    """Whether autograd has already seen the current call, as it has inside `__torch_dispatch__`."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.AutogradFunctionality)


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


# A module's own members. `getattr` and `named_children` take microseconds, which a decoding step cannot spare.


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def with_children(module: Any, children: Mapping[str, Any]) -> Any:
    """A shallow copy of a module that has exactly these children."""
    return _copied(module, _modules=dict(children))


def replace_children(twin: nn.Module, children: Mapping[str, Any]) -> None:
    """Gives a shallow copy of a module these children. `setattr` would change the original's too."""
    vars(twin)["_modules"] = dict(children)


def with_parameters(module: Any, parameters: Mapping[str, Tensor | None]) -> Any:
    """A shallow copy of a module that has exactly these parameters of its own."""
    return _copied(module, _parameters=dict(parameters))


# Hooks can be registered publicly, but not listed.


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def forward_pre_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def without_forward_hooks(module: Any) -> Any:
    """A shallow copy of a module that has no forward hooks of its own."""
    return _copied(module, _forward_hooks={})


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def has_global_hooks() -> bool:
    """Whether a forward hook is registered for every module."""
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def is_compiled_in_place(module: nn.Module) -> bool:
    """Whether `module.compile()` has been called."""
    return vars(module).get("_compiled_call_impl") is not None


def _copied(module: Any, **attributes: Any) -> Any:
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **attributes)
    return twin
