"""Each layer imports only from those before it, and the core imports neither transformers nor PEFT."""

import ast
from pathlib import Path

import pytest

import torch_gguf

ROOT = Path(torch_gguf.__file__).parent
HF = ["__init__", "progress", "source_file", "architectures", "tokenizer", "fused", "decoding", "loading", "adapters"]
HF += ["calibration", "export", "api", "by_name"]
LAYERS = [
    "internals",
    "pickling",
    "errors",
    "versions",
    "formats",
    "file",
    "sources",
    "backends",
    "ops",
    "tensor",
    "nn",
]
LAYERS += ["quantization", "checkpoint", "peft", *(f"hf.{name}" for name in HF), "__init__", "chat", "server", "cli"]
LAYERS += ["__main__"]
OUTSIDE = {"transformers": {"hf"}, "peft": {"peft", "hf"}}  # the folders that may import each


def layer_of(parts):
    return ".".join(parts[: 2 if parts[0] == "hf" else 1]) if parts else "__init__"


def imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "relative imports would escape this check"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("path", sorted(ROOT.rglob("*.py")), ids=lambda path: path.relative_to(ROOT).as_posix())
def test_imports_point_one_way(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    for package, *rest in imports(path):
        if package == "torch_gguf":
            assert LAYERS.index(layer_of(rest)) <= LAYERS.index(layer_of(parts))
        assert parts[0] in OUTSIDE.get(package, parts)
