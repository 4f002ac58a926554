"""Lets the layers above prepare for packed modules only once one exists, so that importing has no side effect."""

from collections.abc import Callable

_waiting: list[Callable[[], object]] = []


def on_first_packed_module(prepare: Callable[[], object]) -> None:
    _waiting.append(prepare)


def announce_packed_module() -> None:
    while _waiting:
        _waiting.pop()()
