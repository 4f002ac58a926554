"""An export from end to end: read, plan and check, encode, write."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from torch_gguf.file.temporaries import temporaries_for
from torch_gguf.file.writer import check_target, remove_superseded
from torch_gguf.hf.export.calibrated import Calibration
from torch_gguf.hf.export.cost import announce
from torch_gguf.hf.export.encoding import Encoded, encode, fit_size
from torch_gguf.hf.export.planning import Export, plan_export
from torch_gguf.hf.export.projector import projector_path
from torch_gguf.hf.export.reading import Input
from torch_gguf.hf.export.recipe import Recipe
from torch_gguf.hf.export.writing import nearest

# Is given a scratch folder, which lasts until the export ends.
Reader = Callable[[Path], Input]


class Written(NamedTuple):
    shards: list[Path]
    projector: Path | None
    left_out: list[str]


class Preview(NamedTuple):
    export: Export
    measurements: Path | None  # the folder in which the real run will find those that were taken


@torch.inference_mode(False)  # under which calibration could take no gradients
def export_model(read: Reader, path: Path, recipe: Recipe) -> Written:
    check_target(path)
    with temporaries_for(path) as temporaries:
        given = read(scratch := temporaries.folder())
        export = plan_export(given, path, recipe)
        if (cost := export.cost()) and not export.must_keep_tuning:  # That has had its own warning.
            announce(cost, path)
        with Calibration(export.unchanged, export.recipe, path, scratch) as calibration:
            encoded = encode(export, calibration)
            return _write(export, encoded, path)


@torch.inference_mode(False)
def preview_export(read: Reader, path: Path, recipe: Recipe) -> Preview:
    """Describes what `export_model` would write, without writing it."""
    check_target(path)
    with temporaries_for(path) as temporaries:
        export = plan_export(read(scratch := temporaries.folder()), path, recipe)
        if export.undecided and (cost := export._replace(recipe=replace(export.recipe, effort="quick")).cost()):
            announce(cost, path)
        with Calibration(export.unchanged, export.recipe, path, scratch) as calibration:
            return Preview(fit_size(export, calibration), calibration.keep())


def _write(export: Export, encoded: Encoded, path: Path) -> Written:
    recipe, beside = export.recipe, None
    title = f"Writing {'GGUF' if recipe.size or not recipe.preset else recipe.preset}"
    shards = encoded.plan.write(path, title, encoded.convert, recipe.max_shard_size)
    if export.projector:
        (beside,) = export.projector.write(projector_path(path), "Writing the projector", nearest)
    remove_superseded(path, [*shards, *export.input.files])
    return Written(shards, beside, list(export.input.left_out))
