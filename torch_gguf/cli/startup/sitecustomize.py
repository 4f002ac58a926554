"""Python runs this as it starts under `torch-gguf run`, in the program and in every process that the program starts."""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import PathFinder

if importlib.util.find_spec("torch_gguf"):  # The program may start another environment's Python.
    import wrapt

    wrapt.register_post_import_hook(lambda _: importlib.import_module("torch_gguf").enable(), "transformers")

# This file hides the environment's own.
_others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
if (_hidden := PathFinder.find_spec("sitecustomize", _others)) and _hidden.loader:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
