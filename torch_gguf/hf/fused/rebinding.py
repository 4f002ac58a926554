"""Copies a stock function or module with some helpers or attributes replaced, so that nothing needs a patch."""

import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn


def twin_of(module: Any, kind: type | None = None, **attributes: Any) -> Any:
    """A shallow copy of a module, with other `attributes` or of another `kind`. Other threads keep the original."""
    twin: Any = object.__new__(kind or type(module))
    vars(twin).update(vars(module), **attributes)
    return twin


def plain(helper: Any) -> Any:
    """Unwraps a helper that transformers or the `kernels` package has wrapped to offer other implementations."""
    if isinstance(helper, nn.Module):
        helper = inspect.getclosurevars(type(helper).forward).nonlocals.get("func", helper)
    return inspect.unwrap(helper) if isinstance(helper, types.FunctionType) else helper


def globals_used(function: Any) -> dict[str, Any]:
    """The globals that a function uses, by name, including those used by the helpers in its module."""
    inner = inspect.unwrap(function)
    return {name: inner.__globals__[name] for name in _names(inner, set())}


def rebind(function: Any, replacements: Mapping[str, Any]) -> Callable[..., Any]:
    """A copy of `function` with `replacements` for some of its globals, also in the helpers that it calls."""
    module = inspect.unwrap(function).__globals__
    # Without the module's name, Dynamo looks in these globals and not in the module's.
    scope = {name: value for name, value in module.items() if name != "__name__"}
    for name, helper in globals_used(function).items():
        if _is_in(module, helper) and not replacements.keys().isdisjoint(_names(plain(helper), set())):
            scope[name] = _in_scope(plain(helper), scope)
    scope.update(replacements)
    return _in_scope(function, scope)


def _names(function: Any, seen: set[str]) -> Iterator[str]:
    for name in function.__code__.co_names:
        if name in function.__globals__ and name not in seen:
            seen.add(name)
            yield name
            if _is_in(function.__globals__, helper := function.__globals__[name]):
                yield from _names(plain(helper), seen)


def _is_in(module: dict[str, Any], helper: Any) -> bool:
    return getattr(plain(helper), "__globals__", None) is module


def _in_scope(function: Any, scope: dict[str, Any]) -> Callable[..., Any]:
    """A copy of `function` whose globals are `scope`, inside copies of its decorators."""
    closure = function.__closure__
    if wrapped := getattr(function, "__wrapped__", None):
        inner = types.CellType(_in_scope(wrapped, scope))
        closure = closure and tuple(inner if cell == types.CellType(wrapped) else cell for cell in closure)
        scope = function.__globals__
    twin = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
