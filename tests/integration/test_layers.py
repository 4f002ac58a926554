"""Each layer imports only from those before it, and the core imports neither transformers nor PEFT."""

import ast
from pathlib import Path

import pytest

import torch_gguf

ROOT = Path(torch_gguf.__file__).parent
LAYERS = ["pickling", "errors", "versions", "formats", "file", "backends", "ops", "tensor", "nn", "quantization"]
LAYERS += ["checkpoint", "peft", "hf", "__init__", "cli", "__main__"]
OUTSIDE = {"transformers": {"hf"}, "peft": {"peft", "hf"}}  # the layers that may import each


def imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "relative imports would escape this check"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("path", sorted(ROOT.rglob("*.py")), ids=lambda path: path.relative_to(ROOT).as_posix())
def test_imports_point_one_way(path):
    layer = path.relative_to(ROOT).parts[0].removesuffix(".py")
    for package, *rest in imports(path):
        if package == "torch_gguf":
            assert LAYERS.index(rest[0] if rest else "__init__") <= LAYERS.index(layer)
        assert layer in OUTSIDE.get(package, LAYERS)
