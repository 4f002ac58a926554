"""Reads the JSON files that hold a checkpoint's or an adapter's settings."""

import json
from pathlib import Path
from typing import Any


def read_json(path: str | Path | None) -> Any:
    """Parses a JSON file. Returns None if there is no such file, and raises a ValueError that names a broken one."""
    try:
        return json.loads(Path(path).read_bytes()) if path and Path(path).is_file() else None
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
