"""Show the versions, back ends and instruction set in use."""

import argparse
import importlib.metadata
import platform

import torch
from tqdm import tqdm

from torch_gguf.ops import checking, describe_backend

_PACKAGES = ("torch-gguf", "torch", "transformers", "triton", "gguf", "accelerate", "peft")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="run every kernel on each device, against the reference")


def run(options: argparse.Namespace) -> None:
    rows = {"python": f"{platform.python_version()} on {platform.platform()}"}
    rows |= {package: _version(package) for package in _PACKAGES}
    rows["threads"] = str(torch.get_num_threads())
    for label, value in rows.items():
        print(f"{label:<14}{value}")
    devices = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    devices += ["mps"] if torch.backends.mps.is_available() else []
    for device in devices:
        place = "" if device == "cpu" else f" on {device_name(torch.device(device))}"
        print(f"{device:<14}{describe_backend(device)}{place}")
    if options.check and (failed := [device for device in devices if not _passes(device)]):
        raise RuntimeError(f"some kernels are wrong on {' and '.join(failed)}; please report the output above")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return torch.backends.mps.get_name() if device.type == "mps" else device.type


def _passes(device: str) -> bool:
    faults, names = {}, checking.names_for(torch.device(device))
    for name in tqdm(names, f"checking {device}", leave=False, disable=None):
        if fault := checking.check(name, torch.device(device)):
            faults[name] = fault
    print(f"{device:<14}{len(names) - len(faults)} of {len(names)} formats and fused operators are right")
    for name, fault in faults.items():
        print(f"{'':<14}{name}: {fault}")
    return not faults


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
