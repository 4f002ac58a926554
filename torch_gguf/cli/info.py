"""Show the versions, back ends and instruction set in use."""

import argparse
import importlib.metadata
import platform

import torch

from torch_gguf.ops import describe_backend

_PACKAGES = ("torch-gguf", "torch", "transformers", "triton", "gguf", "accelerate", "peft")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(options: argparse.Namespace) -> None:
    rows = {"python": f"{platform.python_version()} on {platform.platform()}"}
    rows |= {package: _version(package) for package in _PACKAGES}
    rows["threads"] = str(torch.get_num_threads())
    for label, value in rows.items():
        print(f"{label:<14}{value}")
    print(f"{'cpu':<14}{describe_backend('cpu')}")
    for index in range(torch.cuda.device_count()):
        print(f"{f'cuda:{index}':<14}{describe_backend('cuda')} on {torch.cuda.get_device_name(index)}")
    if torch.backends.mps.is_available():
        print(f"{'mps':<14}{describe_backend('mps')}")


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
