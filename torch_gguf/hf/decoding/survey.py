"""Finds which of a model's modules run a user's code, and what a recording of its step relies on."""

import copy
import operator
import weakref
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedConfig, PreTrainedModel

from torch_gguf.backends import selection
from torch_gguf.hf.decoding.routes import Routes
from torch_gguf.hf.fused.hooks import has_hooks, is_hooked
from torch_gguf.hf.fused.stock import Code, code_of, package_of
from torch_gguf.hf.fused.trl_head import has_own_forward
from torch_gguf.internals.of_torch import (
    dict_version,
    has_global_hooks,
    own_buffers,
    own_children,
    own_parameters,
    write_count,
)
from torch_gguf.internals.of_transformers import attention_of
from torch_gguf.tensor import GGUFTensor

_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}
_PLAIN = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device})
_KNOWN = _PLAIN | {Tensor, nn.Parameter, GGUFTensor}
_ATTENTIONS = (None, "sdpa", "eager")


def code_of_module(kind: type) -> Code:
    """Collects the code that calling a module may run.

    That includes a transformers module's other methods, which its parent may call, but not a whole model's.
    """
    if issubclass(kind, PreTrainedModel):
        return code_of(kind, "__call__", "forward", "__getattr__")
    own = [base for base in kind.__mro__ if base.__module__.startswith("transformers.models.")]
    others = (name for base in own for name, value in vars(base).items() if callable(value) and name[:2] != "__")
    return code_of(kind, "__call__", "forward", "__getattr__", *others)


class Survey:
    """Inspects a model's modules, tensors and settings, and can tell quickly whether any has changed since.

    It refers to the model's parts, so only its `description` and `as_idle` are kept between generations.

    Attributes:
        foreign: by their paths, the outermost modules that have a hook or code that is not stock.
        why_unsupported: why no step of this model can be replayed, or None.
        description: equal for two surveys if a recording made under one serves the other. It keeps nothing alive.
        storages: the memory of the stock modules' tensors, in an order that equal descriptions share.
    """

    def __init__(self, model: Any) -> None:
        self.foreign: dict[str, nn.Module] = {}
        self.why_unsupported = "a hook is registered for every module" if has_global_hooks() else None
        self.storages: list[UntypedStorage] = []
        self._model, self._device = model, model.device
        self._dicts: list[dict[Any, Any]] = []
        self._collections: list[Any] = []
        self._tensors: list[Tensor] = []
        self._typed: list[Any] = []
        self._codes: dict[Any, Code] = {}  # of classes, and by their ids of the functions that modules hold
        self._configs: set[int] = set()
        self._settings = self._current_settings()
        if not self._has_stock_code(model) or has_own_forward(model):
            self.why_unsupported = "its own forward is not transformers'"
        self.description = self._settings, self._describe_module(model, "")

        bindings = {(id(each[0]), each[1]): each for code in self._codes.values() for each in code.bindings}
        self._holders, self._names, self._values = zip(*bindings.values(), strict=True)
        self._copies = [collection.copy() for collection in self._collections]
        self._marks = self._current_marks()

    def is_current(self) -> bool:
        """Whether nothing has been assigned, hooked or patched since. It takes about a microsecond for each module."""
        return (
            self._marks == self._current_marks()
            and self._settings == self._current_settings()
            and all(map(operator.is_, map(getattr, self._holders, self._names, repeat(None)), self._values))
            and self._collections == self._copies
        )

    def as_idle(self) -> "IdleSurvey | None":
        """Returns what is worth keeping for the next generation, if anything."""
        return None if self.foreign or self.why_unsupported or not self.is_current() else IdleSurvey(self)

    def count_writes(self) -> int:
        """Counts the in-place writes to the model's tensors, except those made through `data`."""
        return sum(write_count(tensor) for tensor in self._tensors if not tensor.is_inference())

    def _current_marks(self) -> list[Any]:
        versions, addresses = map(dict_version, self._dicts), map(Tensor.data_ptr, self._tensors)
        return [RemovableHandle.next_id, *versions, *addresses, *map(type, self._typed)]  # Each new hook takes an id.

    def _current_settings(self) -> tuple[Any, ...]:
        kind = self._device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        stream = torch.cuda.current_stream(self._device) if kind == "cuda" else None
        return autocast, stream, has_global_hooks(), selection.forced_backend(), tuple(selection.faults)

    def _code_of(self, kind: type) -> Code:
        """Returns a class's code, and has `is_current` watch it."""
        return self._codes.get(kind) or self._codes.setdefault(kind, code_of_module(kind))

    def _has_stock_code(self, module: nn.Module) -> bool:
        code = self._code_of(kind := type(module))
        # These launch kernels that a recording would not see, unless a fused operator takes their place.
        replaced = {"fla", "causal_conv1d"} if hasattr(kind, "_stock_class") else set()
        is_hidden = code.kernel_packages - replaced or kind.__module__.startswith("transformers.integrations.")
        return code.is_stock and not is_hidden

    def _is_foreign(self, value: Any) -> bool:
        if isinstance(value, Tensor):  # A subclass sees every operator.
            return package_of(value) not in ("torch", "torch_gguf", "transformers")
        if not callable(value):
            return False
        return not (self._codes.get(id(value)) or self._codes.setdefault(id(value), Code(value))).is_stock

    def _describe_module(self, module: nn.Module, path: str) -> Any:
        own, children = vars(module), own_children(module)
        attributes = {name: own[name] for name in own.keys() - _BOOKKEEPING}
        tensors = own_parameters(module) | own_buffers(module)
        others = [value for value in (*attributes.values(), *tensors.values()) if type(value) not in _KNOWN]
        if path and (is_hooked(module) or not self._has_stock_code(module) or any(map(self._is_foreign, others))):
            self.foreign[path[1:]] = module
            if isinstance(module, PreTrainedModel | nn.ModuleList | nn.ModuleDict):
                self.why_unsupported = f"its {path[1:]} has a hook, or code that is not transformers'"
            return weakref.ref(module)
        self._dicts += filter(None, (own, children, own_parameters(module), own_buffers(module)))
        self._typed.append(module)
        for name, value in (attributes | tensors).items():
            attributes[name] = value if type(value) in _PLAIN else self._describe(value)
        inner = [
            (name, child if child is None else self._describe_module(child, f"{path}.{name}"))
            for name, child in children.items()
        ]
        return weakref.ref(module), self._code_of(type(module)), attributes, inner

    def _describe(self, value: Any) -> Any:
        """Turns an attribute's value into comparable data with weak references, and has `is_current` watch it."""
        if type(value) in _PLAIN:
            return value
        if isinstance(value, GGUFTensor):
            self._dicts.append(vars(value))
            return self._describe(value.blocks), value._encoding
        if type(value) in (Tensor, nn.Parameter):
            self._tensors.append(value)
            self.storages.append(value.untyped_storage())
            return describe_leaf(value)
        if isinstance(value, dict):
            self._dicts.append(value)
            return [(key, self._describe(item)) for key, item in value.items()]
        if isinstance(value, list | set | tuple):
            if not isinstance(value, tuple) and not any(isinstance(item, Tensor) for item in value):
                self._collections.append(value)
            return [self._describe(item) for item in value]
        if isinstance(value, PreTrainedConfig) and id(value) not in self._configs:
            self._configs.add(id(value))
            if attention_of(value) not in _ATTENTIONS:
                self.why_unsupported = f"its attention is {attention_of(value)}, and not sdpa or eager"
            return self._describe(vars(value))
        if isinstance(value, nn.Module):  # such as the helpers that `kernelize` replaces
            self._dicts.append(vars(value))
            self._typed.append(value)
            if is_hooked(value):
                self.why_unsupported = f"its {type(value).__name__} has a hook, or code that is not transformers'"
        return _Identity(value)


class IdleSurvey:
    """A survey that keeps none of the model alive. Resuming it takes a fifth of the time of a new one."""

    _PARTS = "_dicts", "_collections", "_tensors", "_typed"

    def __init__(self, survey: Survey) -> None:
        parts = [getattr(survey, name) for name in self._PARTS]
        self._routes, self._outline = Routes(survey._model, parts), _outline(survey)
        self._rest = copy.copy(survey)
        vars(self._rest).update(dict.fromkeys((*self._PARTS, "_model", "_codes", "storages")))

    def resume(self, model: Any) -> Survey | None:
        """Returns the survey if it still holds for `model`."""
        survey = copy.copy(self._rest)
        try:
            vars(survey).update(zip(self._PARTS, self._routes.follow(model), strict=True), _model=model)
            if not (survey.is_current() and _outline(survey) == self._outline):
                return None
        except (AttributeError, LookupError, TypeError):  # A route leads nowhere, or to another kind of thing.
            return None
        survey.storages = list(map(Tensor.untyped_storage, survey._tensors))
        return survey


def _outline(survey: Survey) -> list[Any]:
    """What `is_current` leaves out for speed: the tensors' geometry, members of a new kind, and hooks without an id."""
    modules, members = survey._typed, (own_children, own_parameters, own_buffers)
    counts = [sum(map(len, map(own, modules))) for own in members]
    return [*counts, *map(has_hooks, modules[1:]), *map(describe_leaf, survey._tensors)]


def describe_leaf(value: Any) -> Any:
    """Returns a comparable stand-in for a value: a tensor's memory and geometry, or else the value itself."""
    if isinstance(value, GGUFTensor):
        return describe_leaf(value.blocks), value._encoding
    if isinstance(value, Tensor):
        return weakref.ref(value.untyped_storage()), value.dtype, value.storage_offset(), value.shape, value.stride()
    return value


class _Identity:
    """Compares a value by identity. It keeps the value alive only if that takes no weak reference."""

    def __init__(self, value: Any) -> None:
        is_weak = type(value).__weakrefoffset__ and not isinstance(value, Tensor)  # `swap_tensors` allows none
        self._find = weakref.ref(value) if is_weak else lambda: value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._find() is other._find() is not None

    __hash__ = None  # type: ignore[assignment]
