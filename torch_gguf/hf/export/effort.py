"""Chooses the effort where the caller named none: the least that keeps a fine-tuning."""

import warnings
from dataclasses import replace
from typing import Any

from torch_gguf.formats import Format, PlainType
from torch_gguf.hf.calibration.perplexity import is_causal
from torch_gguf.hf.export.cost import estimate
from torch_gguf.hf.export.merge_loss import TOLERATED_LOSS, formats_of_base, merge_loss
from torch_gguf.hf.export.merge_record import recorded_base_formats, returns_to_base
from torch_gguf.hf.export.recipe import Recipe
from torch_gguf.hf.export.writing import Plan

_ACCEPT = 'effort="quick" (--effort quick)'


def with_effort(recipe: Recipe, model: Any, plan: Plan) -> Recipe:
    """Gives the recipe an effort if it names none. Raises if none keeps the tuning in the plan's formats."""
    if recipe.effort not in (None, "quick"):  # Those keep an update's effect, rather than each of its values.
        return recipe
    if recipe.size:  # The formats are not chosen yet, and may well be the base's.
        plan = plan._replace(formats={**plan.formats, **formats_of_base(model, plan), **recorded_base_formats(plan)})
    in_blocks, in_floats = merge_loss(model, plan, Format), merge_loss(model, plan, PlainType)
    is_measured = max(in_blocks, in_floats) > TOLERATED_LOSS
    if not (is_measured or returns_to_base(plan)):
        return replace(recipe, effort="quick")

    share = f"{in_blocks + in_floats:.0%}" if is_measured else "much"
    loss = f"plain rounding would erase {share} of the tuning, which is finer than these formats"
    can_calibrate = in_floats <= TOLERATED_LOSS and is_causal(model)
    if recipe.effort == "quick":
        advice = "Name no effort" if can_calibrate else "Choose a finer preset"
        warnings.warn(f"{loss}. {advice} to keep it.", stacklevel=7)
        return recipe
    if not can_calibrate:
        finer = "Q8_0 or F16" if in_floats <= TOLERATED_LOSS else "F16 or F32" if recipe.preset == "BF16" else "F32"
        raise ValueError(
            f"{loss}. Choose a finer preset, such as {finer}, ship the adapter, or accept the loss with {_ACCEPT}"
        )
    cost = estimate(plan, model.config.get_text_config(), "high", recipe.size)
    unused = ", in place of the importance matrix" if recipe.importance is not None else ""
    warnings.warn(
        f'{loss}, so the effort is "high"{unused}. That takes {cost}, and resumes if it is stopped. '
        f"A finer preset is written at once, and {_ACCEPT} accepts the loss.",
        stacklevel=7,
    )
    return replace(recipe, effort="high", importance=None)
