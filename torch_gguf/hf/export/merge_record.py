"""What a merged file records of its base, so that quantizing it in a second step keeps the tuning too."""

from collections.abc import Mapping
from typing import Any

from torch_gguf.formats import Format, PlainType
from torch_gguf.hf.architectures.settings import Settings
from torch_gguf.hf.export.merge_loss import TOLERATED_LOSS, bases_of, formats_of_base, merge_loss
from torch_gguf.hf.export.writing import Plan
from torch_gguf.quantization.presets import TYPES

# Lists "NAME=FORMAT" for each tensor that a file holds finely, and whose tuning that format would erase.
_FRAGILE_KEY = "torch_gguf.tuned_over"


def returns_to_base(plan: Plan) -> bool:
    """Whether the plan rounds a file that an earlier merge wrote to the formats of that merge's base."""
    fragile = _fragile_in(plan)
    return sum(fragile.get(name) == plan.formats[name].name for name in plan.changed()) > TOLERATED_LOSS * len(fragile)


def recorded_base_formats(plan: Plan) -> Mapping[str, Format | PlainType]:
    """The formats that the tuned tensors had before an earlier merge."""
    return {name: TYPES[format] for name, format in _fragile_in(plan).items() if format in TYPES}


def fragile_tensors(model: Any, plan: Plan, formats: Mapping[str, Format | PlainType]) -> list[str]:
    """Lists the tensors whose tuning a later export would erase by returning them from `formats` to the base's."""
    fragile, former = _fragile_in(plan), formats_of_base(model, plan)
    at_base = plan._replace(formats={**plan.formats, **former})
    finer = {name: former[name].name for name in bases_of(model, at_base) if formats[name] != former[name]}
    if finer and merge_loss(model, at_base, Format) > TOLERATED_LOSS:
        fragile |= finer
    return [f"{name}={format}" for name, format in fragile.items() if formats[name].name != format]


def with_fragile_tensors(plan: Plan, listed: list[str]) -> Plan:
    """Records the result of `fragile_tensors` in the plan's metadata, in place of any older list."""
    others = {key: value for key, value in plan.metadata.items() if key != _FRAGILE_KEY}
    return plan._replace(metadata=plan.metadata | {_FRAGILE_KEY: listed} if listed else others)


def _fragile_in(plan: Plan) -> dict[str, str]:
    pairs = (each.rpartition("=") for each in Settings(plan.metadata, "").list_of(_FRAGILE_KEY, str, []))
    return {name: format for name, _, format in pairs if name in plan.sources}
