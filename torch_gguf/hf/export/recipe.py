"""What the caller asks of an export, checked before any work, which may take hours."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torch_gguf.hf.calibration.importance import Importance
from torch_gguf.quantization.presets import ALIASES, EFFORTS, PRESETS, TYPES


@dataclass
class Recipe:
    """The arguments of `save_model`."""

    preset: str | None = None
    formats: Mapping[str, str] = field(default_factory=dict)
    importance: Importance | None = None
    max_shard_size: int | None = None
    calibration: str | None = None
    effort: str | None = None
    size: int | None = None
    statistics: Path | None = None
    torch_only: bool = False
    projector_format: str | None = None
    rotate: bool | None = None

    def __post_init__(self) -> None:
        if self.preset is not None:
            if (name := str(self.preset).upper()) not in PRESETS.keys() | ALIASES.keys():
                raise ValueError(f"unknown preset {self.preset!r}; the presets are {', '.join(PRESETS)}")
            self.preset = ALIASES.get(name, name)
        if self.projector_format is not None:
            if (name := str(self.projector_format).upper()) not in TYPES:
                raise ValueError(f"unknown format {name!r} for the projector; the formats are {', '.join(TYPES)}")
            self.projector_format = name
        for pattern, format in self.formats.items():
            if format.upper() not in TYPES:
                raise ValueError(f"unknown format {format!r} for {pattern!r}; the formats are {', '.join(TYPES)}")
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
        for name in ("max_shard_size", "size"):
            if (size := getattr(self, name)) is not None and not (isinstance(size, int) and size > 0):
                raise ValueError(f"{name} must be a positive number of bytes, not {size!r}")
        if self.rotate is not None and not isinstance(self.rotate, bool):
            raise TypeError(f"rotate must be True, False or None, not {self.rotate!r}")
        if self.effort not in (None, *EFFORTS):
            raise ValueError(f"unknown effort {self.effort!r}; the efforts are {', '.join(EFFORTS)}")
        if self.calibration is not None and not isinstance(self.calibration, str):
            raise TypeError(f"calibration must be the text itself, not a {type(self.calibration).__name__}")
        if self.calibration is not None and not self.calibration.strip():
            raise ValueError("the calibration text is empty")
        if self.importance is not None and (self.calibration is not None or self.uses_gradients):
            raise ValueError("an importance matrix serves only the quick effort, with a preset; give its text instead")

    @property
    def uses_gradients(self) -> bool:
        return self.effort not in (None, "quick") or self.size is not None or self.statistics is not None
