"""The supported projectors, and the choice of one for a file or a model."""

from typing import Any

import transformers

from torch_gguf.errors import GGUFError
from torch_gguf.hf.architectures.projectors import gemma4, gemma4_unified, lfm, muse, pixtral, qwen, siglip
from torch_gguf.hf.architectures.projectors.table import Projector
from torch_gguf.hf.architectures.settings import Contents

_FAMILIES = qwen, gemma4, gemma4_unified, siglip, pixtral, lfm, muse
PROJECTORS: tuple[Projector, ...] = tuple(each for family in _FAMILIES for each in family.PROJECTORS)


def projector_of_file(file: Contents, text: str) -> Projector:
    """The table for a projector's file, beside a text model of the architecture `text`."""
    usual = file.optional("projector_type", str)
    types = {
        modality: file.optional(f"{modality}.projector_type", str) or usual
        for modality in ("vision", "audio")
        if file.get(f"has_{modality}_encoder", bool, modality == "vision")
    }
    named = [each for each in PROJECTORS if "vision" in types and types.items() <= each.types.items()]
    shown = " with ".join(f"{each!r:.50}" for each in types.values())
    if not named:
        supported = ", ".join(sorted({name for each in PROJECTORS for name in each.types.values()}))
        raise GGUFError(f"the projector type {shown} is not supported, only {supported}; load the model without mmproj")
    if not (fitting := [each for each in named if text in each.text]):
        wanted = " or ".join(sorted({name for each in named for name in each.text}))
        raise GGUFError(f"this projector is of another model: {shown} goes with {wanted}, not with {text}")
    return next(each for each in fitting if each.applies(file))


def projector_of_config(config: Any) -> Projector | None:
    """The table for the towers of a model with this config, if it has any that are supported."""
    if hasattr(config, "vision_config"):
        for projector in PROJECTORS:
            classes = (getattr(transformers, name, None) for name in (projector.model_class, *projector.also_saves))
            if any(type(config) is getattr(each, "config_class", None) for each in classes) and projector.suits(config):
                return projector
    return None
