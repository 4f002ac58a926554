"""The third step of an export: measures the model if need be, and chooses how each tensor is encoded."""

from typing import NamedTuple

from torch_gguf.hf.architectures.aliases import as_saved
from torch_gguf.hf.calibration.importance import Importance
from torch_gguf.hf.export.amplifying import keeping_the_tuning
from torch_gguf.hf.export.calibrated import Calibration
from torch_gguf.hf.export.merge_loss import bases_of
from torch_gguf.hf.export.planning import Export, warn_of_requantizing, with_formats
from torch_gguf.hf.export.rotating import rebased_importance
from torch_gguf.hf.export.writing import Converter, Plan, nearest
from torch_gguf.hf.source_file import source_file_of
from torch_gguf.hf.tokenizer import read_tokenizer


class Encoded(NamedTuple):
    """The text model's file. Its tensors are converted as they are written, so that one at a time is in memory."""

    plan: Plan
    convert: Converter


def fit_size(export: Export, calibration: Calibration) -> Export:
    """Chooses a format for each matrix that has none yet, so that the file has the requested size."""
    if not export.undecided:
        return export
    return with_formats(export, calibration.choose(export.text, export.undecided))


def encode(export: Export, calibration: Calibration) -> Encoded:
    plan, recipe, importance = fit_size(export, calibration).text, export.recipe, export.importance
    warn_of_requantizing(plan)
    if recipe.effort != "quick" and not (recipe.size or export.must_keep_tuning or plan.head() in export.pinned):
        plan = calibration.with_best_head(plan)
    if export.must_keep_tuning:
        bases, rounded = bases_of(as_saved(export.input.model)[1], plan), set(plan.changed())
        bases = {
            name: base for name, base in bases.items() if name in rounded and base.shape == plan.sources[name].shape
        }
        plan = keeping_the_tuning(plan, bases, calibration)
    if recipe.uses_gradients:
        return Encoded(calibration.prepare(plan), calibration.convert)
    if recipe.calibration is not None:
        tokenizer = export.input.tokenizer or read_tokenizer(plan.metadata)
        importance = Importance.collect(export.input.model, tokenizer, recipe.calibration).of_tensors(plan.shapes())
        importance = rebased_importance(importance, plan.sources, source_file_of(export.input.model))
    return Encoded(plan, lambda name, source, format: nearest(name, source, format, importance.get(name)))
