"""What describes an architecture. One table serves both directions, from a file and to one."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torch_gguf.hf.architectures.keys import Idle, Setting
from torch_gguf.hf.architectures.settings import Contents
from torch_gguf.hf.architectures.transforms import Config, Cut, Reordered, Transform

_FORM = "torch_gguf.form"


@dataclass(frozen=True)
class Layout:
    """How a file holds a parameter: `transforms` apply in order to its tensor, or to its tensors once joined."""

    names: tuple[str, ...]
    transforms: tuple[Transform, ...] = ()
    cut: Cut = field(default_factory=Cut)
    otherwise: "Layout | None" = None  # what some converters write instead

    def __or__(self, other: "Layout") -> "Layout":
        return replace(self, otherwise=other)

    def renamed(self, rename: Callable[[str], str]) -> "Layout":
        otherwise = self.otherwise and self.otherwise.renamed(rename)
        return replace(self, names=tuple(map(rename, self.names)), otherwise=otherwise)

    def is_among(self, present: Collection[str]) -> bool:
        return any(name in present for name in self.names)

    def from_file(self, tensors: Sequence[Tensor], config: Config) -> Tensor:
        tensor = torch.cat(list(self.cut.runs(tensors)), self.cut.dim) if len(tensors) > 1 else tensors[0]
        for transform in self.transforms:
            tensor = transform.from_file(tensor, config)
        return tensor

    def to_file(self, tensor: Tensor, config: Config) -> dict[str, Tensor]:
        for transform in reversed(self.transforms):
            tensor = transform.to_file(tensor, config)
        parts = self.cut.to_file(tensor, config) if len(self.names) > 1 else [tensor]
        return dict(zip(self.names, parts, strict=True))


def stored_as(name: str, *transforms: Transform) -> Layout:
    return Layout((name,), transforms)


def with_transform(entry: str | Layout, transform: Transform) -> Layout:
    """An entry of a table, with one more transform on the model's side."""
    layout = _as_layout(entry)
    return replace(layout, transforms=(*layout.transforms, transform))


Table = Mapping[str, str | Layout]


def in_layers(table: Table, path: str = "model.layers", prefix: str = "blk") -> dict[str, str | Layout]:
    """Extends one layer's table to all layers. In a name, `{}` stands for the number of a layer."""
    return {
        f"{path}.{{}}.{name}": _as_layout(entry).renamed(lambda stem: f"{prefix}.{{}}.{stem}")
        for name, entry in table.items()
    }


@dataclass(frozen=True)
class Architecture:
    name: str  # the value of general.architecture
    model_class: str  # in transformers
    settings: tuple[Setting, ...]  # read in order, so each may use the attributes of those before it
    # A module and the stem of its `.weight` and `.bias` in the file, or a parameter and its tensor's whole name.
    # Entries that a model has no use for do no harm.
    modules: Table
    # Among the architectures of one name, a file gets the first that applies to it.
    applies: Callable[[Contents], bool] = lambda file: True
    # A model that came from no file is saved as the last architecture of its class that suits its config.
    suits: Callable[[Config], bool] = lambda config: True
    model_type: str | None = None  # of checkpoints that have a config class of their own, but no model class
    # What the model needs besides its config. It may take parameters away, for a file that lacks them.
    adjust: Callable[[Any], None] = lambda model: None
    adjusts_any_class: bool = False  # rather than only `model_class`
    modules_by_config: Callable[[Config], Table] = lambda config: {}  # more entries, whose names depend on it
    # For a class whose config holds the text model's beside others: the smallest of those, which `adjust` removes.
    other_configs: Mapping[str, Any] = field(default_factory=dict)
    # For a form that llama.cpp runs rightly: the name under which converters write the same model. Their adapters fit.
    stands_for: str | None = None
    spare: tuple[str, ...] = ()  # tensors that some files hold although the model never reads them
    # For parameters of one number that files list, layer by layer, under a key: that key, by their name in `modules`.
    listed: Mapping[str, str] = field(default_factory=dict)
    unadapted: tuple[str, ...] = ()  # stems of the matrices for which llama.cpp ignores or misapplies an adapter
    # Stems of the matrices whose weight the class reads without calling their module, so that it ignores an adapter.
    bypassed: Callable[[Config], tuple[str, ...]] = lambda config: ()
    arguments: Mapping[str, Any] = field(default_factory=dict)  # of the class, besides the config
    # Whether a file holds some matrices times constants that it does not record. A checkpoint's adapter cannot fit it.
    folds_multipliers: bool = False
    overflows_float16: bool = False  # whether the released models' activations can pass 65,504
    since: str = "5.17"  # the oldest supported transformers that has the class as this table describes it

    def locate(self, parameter: str, present: Collection[str] = ()) -> Layout:
        """Finds how a file holds a parameter. Of several layouts, it takes the one whose tensors are `present`."""
        is_named = parameter.rpartition(".")[0] in self.modules  # with its number, rather than with `{}`
        pattern, layer = (parameter, None) if is_named else generalize(parameter)
        module, _, attribute = pattern.rpartition(".")
        entry, suffix = (
            (self.modules[pattern], "") if pattern in self.modules else (self.modules.get(module), attribute)
        )
        if entry is None or suffix not in ("", "weight", "bias"):
            raise ValueError(f"a {self.name} file has no place for the parameter {parameter!r}")
        layout = _as_layout(entry).renamed(lambda stem: stem.format(layer) + (suffix and f".{suffix}"))
        if layout.otherwise and not layout.is_among(present) and layout.otherwise.is_among(present):
            layout = layout.otherwise
        if suffix == "bias":  # it follows the weight's rows, and is otherwise stored as it is
            return replace(layout, transforms=tuple(filter(reorders_rows, layout.transforms)))
        return layout


def marked(architecture: Architecture, form: str, **changes: Any) -> Architecture:
    """Makes a variant of an architecture, which its files mark with a key that llama.cpp ignores."""
    changed = replace(architecture, **changes)
    return replace(
        changed,
        settings=(*changed.settings, Idle(_FORM, form)),
        applies=lambda file: file.optional(_FORM, str) == form,
    )


def reorders_rows(transform: Transform) -> bool:
    return isinstance(transform, Reordered) and transform.dim == 0


def generalize(name: str) -> tuple[str, int | None]:
    """Splits a name such as `blk.3.attn_q` into its pattern, `blk.{}.attn_q`, and the layer's number."""
    number = re.search(r"(?<=\.)[0-9]{1,9}(?=\.)", name)
    return (f"{name[: number.start()]}{{}}{name[number.end() :]}", int(number[0])) if number else (name, None)


def _as_layout(entry: str | Layout) -> Layout:
    return stored_as(entry) if isinstance(entry, str) else entry


def only_from_files(config: Config) -> bool:
    """Matches no config. It is the `suits` of an architecture that only loaded models are saved as."""
    return False
