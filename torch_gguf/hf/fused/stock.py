"""Tells stock code from a user's. Only stock code is fused or replayed, since we cannot know what other code does.

A function is *stock* if its code lies in a file of torch, transformers, PEFT or this package, and so do the helpers
that it calls. Names and `__module__` prove nothing, because `functools.wraps` copies them to a patch.
"""

import functools
import inspect
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.utils.generic import GeneralInterface

_SEARCHED = {"transformers", "peft"}  # whose helpers are followed too
_TRUSTED = _SEARCHED | {"torch", "torch_gguf", "huggingface_hub", "numpy", "packaging", "typing_extensions", "python"}
_KERNEL_PACKAGES = {"causal_conv1d", "fla", "kernels", "mamba_ssm"}  # which transformers calls if they are installed
_REGISTRY_KEYS = ("sdpa", "eager", "grouped_mm", "batched_mm")


class Code:
    """All the code that some functions can reach, and the names through which they reach it.

    Args:
        functions: where to start.
        owner: a class whose methods they may call on `self`.
        methods: names of the owner's methods at which to start too.
    """

    def __init__(self, *functions: Any, owner: type | None = None, methods: tuple[str, ...] = ()) -> None:
        self.is_stock = True
        self.kernel_packages: set[str] = set()  # Their launches pass torch's dispatcher by.
        self.bindings: list[tuple[Any, str, Any]] = []  # a module or a class, an attribute's name, and its value
        self._owner, self._bound, self._seen = owner, set[tuple[int, str]](), dict[int, Any]()
        for function in functions:
            self._follow(function, is_entry=True)
        for name in methods:
            self._follow_method(name)

    def is_unchanged(self) -> bool:
        for holder, name, value in self.bindings:  # noqa: SIM110, since Dynamo traces this
            if getattr(holder, name, None) is not value:
                return False
        return True

    def _bind(self, holder: Any, name: str) -> bool:
        """Notes an attribute's value, and says if it is new. Class methods differ at each lookup and are left out."""
        if (id(holder), name) in self._bound:
            return False
        self._bound.add((id(holder), name))
        if (value := getattr(holder, name, None)) is getattr(holder, name, None):
            self.bindings.append((holder, name, value))
        return True

    def _follow_method(self, name: str) -> None:
        assert self._owner is not None
        definitions = [(kind, vars(kind)[name]) for kind in self._owner.__mro__ if name in vars(kind)]
        if definitions and _is_code(definitions[0][1]) and self._bind(self._owner, name):
            for kind, method in definitions:  # `super()` reaches the later ones
                self._bind(kind, name)
                self._follow(method, is_entry=name == "forward" and kind is not nn.Module)

    def _follow(self, value: Any, is_entry: bool = False) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, GeneralInterface):
            entries = _Entries(value)
            for key in _REGISTRY_KEYS:
                self._bind(entries, key)
                self._follow(value.get(key))
        elif _is_code(value):
            package = package_of(value)
            if package in _KERNEL_PACKAGES:
                self.kernel_packages |= {package} - {"kernels"}
            elif package not in _TRUSTED:
                self.is_stock = False
            if package in _TRUSTED | {"kernels"} and package != "torch_gguf":
                for inner in _wrapped_by(value):
                    self._follow(inner, is_entry)
                if isinstance(value, types.FunctionType) and (is_entry or package in _SEARCHED):
                    self._follow_names(value)

    def _follow_names(self, function: types.FunctionType) -> None:
        """Follows each name in a function's code, on every object that might have an attribute of that name."""
        names = list(dict.fromkeys(_names_in(function.__code__)))
        holders = [sys.modules.get(function.__globals__.get("__name__", "")), torch.Tensor]
        for holder in holders:
            for name in names:
                value = vars(holder).get(name) if holder else None
                if isinstance(value, types.ModuleType):
                    if value.__name__.partition(".")[0] in ("torch", *_SEARCHED) and value not in holders:
                        self._bind(holder, name)
                        holders.append(value)
                elif _is_code(value) or isinstance(value, GeneralInterface):
                    self._bind(holder, name)
                    self._follow(value)
                elif holder is torch.Tensor and inspect.ismethoddescriptor(getattr(holder, name, None)):
                    self._bind(holder, name)
        for name in names if self._owner else ():
            self._follow_method(name)


class _Entries:
    """Shows a registry's entries as attributes, so that `Code` can watch them like any other."""

    def __init__(self, registry: GeneralInterface) -> None:
        self._registry = registry

    def __getattr__(self, key: str) -> Any:
        return self._registry.get(key)


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, property | classmethod)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _wrapped_by(value: Any) -> Iterator[Any]:
    """The code that a decorator, a partial or a descriptor holds."""
    if isinstance(value, types.FunctionType):
        for cell in value.__closure__ or ():
            if cell != types.CellType():
                yield cell.cell_contents
    elif isinstance(value, nn.Module):
        yield type(value).forward
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif not isinstance(value, type):
        yield from (getattr(value, name, None) for name in ("__func__", "fget", "__wrapped__"))


def package_of(value: Any) -> str | None:
    """Which package defines a callable, if it is one that we know. The standard library is "python"."""
    if isinstance(value, types.FunctionType):
        return _package_of_file(value.__code__.co_filename)
    kind = value if isinstance(value, type) else type(value)
    top = kind.__module__.partition(".")[0]
    return "python" if top in sys.stdlib_module_names and top != "unittest" else top


@functools.cache
def _package_of_file(path: str) -> str | None:
    for name in _TRUSTED | _KERNEL_PACKAGES:
        if start := getattr(sys.modules.get(name), "__file__", None):
            folder, file = os.path.split(start)
            if path == start or (file == "__init__.py" and path.startswith(folder + os.sep)):
                return name
    is_python = path.startswith(("<frozen", sysconfig.get_path("stdlib"))) and "-packages" not in path
    return "python" if is_python else None


_codes: dict[tuple[type, tuple[str, ...]], Code] = {}


def code_of(owner: type, *methods: str) -> Code:
    """The code that these methods reach. It is the same object for as long as nothing in it is replaced."""
    code = _codes.get((owner, methods))
    if code is None or not code.is_unchanged():
        code = _codes[owner, methods] = Code(owner=owner, methods=methods)
    return code
