"""Finds the parts of a model again, without keeping them alive. Its dictionaries and tensors take no weak reference."""

from collections.abc import Iterable, Sequence
from typing import Any

from transformers import PreTrainedConfig

from torch_gguf.tensor import GGUFTensor

_ATTRIBUTES = object()  # the key that leads from an object to its `vars`
_ON_THE_WAY = list, tuple, PreTrainedConfig, GGUFTensor


class Routes:
    """The keys that lead from `root` to each object in some groups.

    A route may pass through those objects, and through lists, tuples, configs and packed tensors.
    """

    def __init__(self, root: Any, groups: Sequence[Sequence[Any]]) -> None:
        wanted = {id(each) for group in groups for each in group}
        found, places = [root], {id(root): 0}
        self._hops: list[tuple[int, Any]] = []  # for each object after the root: its holder's place, and its key there
        for place, holder in enumerate(found):
            for key, member in _members(holder):
                if (id(member) in wanted or isinstance(member, _ON_THE_WAY)) and id(member) not in places:
                    places[id(member)] = len(found)
                    found.append(member)
                    self._hops.append((place, key))
        self._groups = [[places.get(id(each), len(found)) for each in group] for group in groups]

    def follow(self, root: Any) -> list[list[Any]]:
        """Returns what each group's routes lead to now.

        Raises:
            LookupError, TypeError: if a route leads nowhere, or an object had none.
        """
        found = [root]
        for place, key in self._hops:
            found.append(vars(found[place]) if key is _ATTRIBUTES else found[place][key])
        return [list(map(found.__getitem__, group)) for group in self._groups]


def _members(holder: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(holder, dict):
        return holder.items()
    if isinstance(holder, list | tuple):
        return enumerate(holder)
    return [(_ATTRIBUTES, vars(holder))] if hasattr(holder, "__dict__") else []
