"""A model's curvatures in a folder, from which any number of files can be written.

| File | Holds |
|---|---|
| `manifest.json` | The layout's version, and digests of the weights, the text and each of the model's settings |
| `excerpts.safetensors` | The ids that were picked from the text, as `TURN/INDEX` |
| `chunks-TURN.safetensors` | Those and the model's own samples. Turn 0 is measured on, and `max` adds turn 1. |
| `N.safetensors` | `NAME/columns`, and `NAME/rows` or `NAME/diagonal`, for each matrix of stage N |

Columns and rows are symmetric, and hold their lower triangles, row by row. Version 1 has no settings and no excerpts.
"""

import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from torch_gguf.hf.architectures.regrouping import fused_parts
from torch_gguf.hf.calibration.storage import load_tensors, names_in, save_tensors
from torch_gguf.quantization.curvature import Curvature

_VERSION = 2


class Statistics:
    def __init__(self, folder: Path, weights: str, text: str | None, settings: Mapping[str, str] = {}) -> None:
        """Opens or starts the statistics of a `Subject`. With no text, those of any text will do."""
        self.folder, manifest = folder, folder / "manifest.json"
        if not manifest.exists():
            if folder.exists() and any(folder.iterdir()):
                raise ValueError(f"{folder} holds other files than statistics; name a new or empty folder")
            folder.mkdir(parents=True, exist_ok=True)
            first = {"version": _VERSION, "model": weights, "text": text, "settings": dict(settings)}
            manifest.write_text(json.dumps(first), "utf-8")
        try:
            found = dict(json.loads(manifest.read_bytes()))
            recorded = dict(found.get("settings", settings))
        except (ValueError, TypeError):
            raise ValueError(f"{manifest} is damaged; delete its folder, and it is made anew") from None
        if found.get("version") not in (1, _VERSION):
            raise ValueError(f"{folder} holds no statistics that this torch_gguf reads; upgrade, or name a new folder")
        self.text: str | None = found.get("text")

        if found.get("model") != weights:
            other = "another model"
        elif changed := sorted(key for key in {*recorded, *settings} if recorded.get(key) != settings.get(key)):
            other = f"these weights under another config or tokenizer, in which {changed[0]!r:.100} differs"
        elif text not in (None, self.text):
            other = "another text" if self.text else "the model's own samples, and not of a text"
        else:
            return
        raise ValueError(f"the statistics in {folder} are of {other}; name a new folder")

    def has_stage(self, stage: int) -> bool:
        return self._path(stage).exists()

    def save_stage(self, stage: int, curvatures: Mapping[str, Curvature]) -> None:
        tensors = {}
        for name, (columns, rows) in curvatures.items():
            tensors[f"{name}/columns"] = _triangle(columns)
            tensors[f"{name}/rows" if rows.dim() == 2 else f"{name}/diagonal"] = _triangle(rows)
        save_tensors(self._path(stage), tensors)

    def get(self, name: str) -> Curvature | None:
        """The curvature of a file's tensor, summed over its uses, such as a head's that is the embedding too."""
        if uses := [_read(path, name) for path in self._paths.get(name, ())]:
            return Curvature(sum(use.columns for use in uses), sum(use.rows for use in uses))  # type: ignore[arg-type]
        parts = [found for part in fused_parts(name) if (found := self.get(part))]
        if not parts or len(parts) != len(fused_parts(name)):
            return None
        is_square = all(part.rows.dim() == 2 for part in parts)
        rows = torch.block_diag(*(part.rows for part in parts)) if is_square else None
        diagonal = torch.cat([part.row_weights() for part in parts])
        return Curvature(torch.stack([part.columns for part in parts]).sum(0), diagonal if rows is None else rows)

    @functools.cached_property
    def _paths(self) -> dict[str, list[Path]]:
        paths: dict[str, list[Path]] = {}
        for path in sorted(self.folder.glob("[0-9]*.safetensors")):
            for name in {key.rpartition("/")[0] for key in names_in(path)}:
                paths.setdefault(name, []).append(path)
        return paths

    def _path(self, stage: int) -> Path:
        return self.folder / f"{stage}.safetensors"


def is_finished(folder: Path) -> bool:
    """Whether a folder holds all of a model's statistics. Stage 0 is measured last."""
    return (folder / "0.safetensors").exists()


def _read(path: Path, name: str) -> Curvature:
    keys = f"{name}/columns", f"{name}/rows" if f"{name}/rows" in names_in(path) else f"{name}/diagonal"
    columns, rows = load_tensors(path, *keys).values()
    return Curvature(_symmetric(columns), _symmetric(rows) if keys[1].endswith("/rows") else rows)


def _lower(size: int, device: torch.device) -> Tensor:
    numbers = torch.arange(size, device=device)
    return numbers[:, None] >= numbers


def _triangle(sums: Tensor) -> Tensor:
    if sums.dim() == 1:
        return sums
    return sums.masked_select(_lower(sums.shape[-1], sums.device)).view(*sums.shape[:-2], -1)


def _symmetric(triangle: Tensor) -> Tensor:
    mask = _lower(math.isqrt(2 * triangle.shape[-1]), triangle.device)
    lower = triangle.new_empty(*triangle.shape[:-1], *mask.shape).masked_scatter_(mask, triangle)
    return lower.where(mask, lower.mT)
