"""The oldest releases of optional libraries that work. pip holds users to them only if they asked for the extra."""

import importlib

OLDEST = {"peft": "0.20", "sentence-transformers": "5.4"}


def require(package: str) -> None:
    """Raises `ImportError` if the installed release of a package in `OLDEST` is too old."""
    from packaging.version import Version  # which importing this package should not load

    installed = importlib.import_module(package.replace("-", "_")).__version__
    if Version(installed).release < Version(OLDEST[package]).release:
        raise ImportError(
            f"torch_gguf needs {package} {OLDEST[package]} or later, but {installed} is installed; run "
            f"`pip install -U {package}`"
        )
