"""What a packed model needs to be spread over devices, offloaded, replicated by DDP, or split across ranks."""

import fnmatch
from collections.abc import Callable, Collection, Iterator
from typing import Any

import accelerate
import torch
from accelerate.hooks import AlignDevicesHook
from torch import Tensor, nn

from torch_gguf.internals.of_accelerate import hook_of
from torch_gguf.internals.of_torch import COMPILED_MODULE
from torch_gguf.internals.of_transformers import unmoved_arguments
from torch_gguf.pickling import PickledByKey
from torch_gguf.tensor import GGUFTensor

_OFFLOADED = {"cpu", "disk"}


class PackedNames(PickledByKey):
    """The weights that DDP need not broadcast, since every rank read them from the file. It would dequantize them.

    DDP asks only after PEFT has renamed them, and through whatever wraps the model.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __iter__(self) -> Iterator[str]:
        for name, weight in self.model.named_parameters(remove_duplicate=False):
            if isinstance(weight, GGUFTensor):
                yield from (name, f"base_model.model.{name}", f"{COMPILED_MODULE}.base_model.model.{name}")


def run_in_place(device_map: dict[str, Any]) -> None:
    """Edits a map with an accelerator other than CUDA, so that the modules which did not fit there run on the CPU.

    accelerate would send their weights there for each token. It, PEFT and `Trainer` all take the string "cpu" to
    mean that, and a `torch.device` for a device like any other.
    """
    if set(device_map.values()) - _OFFLOADED:
        device_map.update({path: torch.device("cpu") for path, device in device_map.items() if device in _OFFLOADED})


def separate_ties(model: nn.Module) -> Iterator[str]:
    """Gives a copy to each module whose tied weight lies on another device than the module runs on. Yields its name."""
    for path, module in model.named_modules():
        hook = hook_of(module)
        if isinstance(hook, AlignDevicesHook) and hook.execution_device is not None and not hook.offload:
            device = torch.empty(0, device=hook.execution_device).device
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight.device != device:
                    setattr(module, name, nn.Parameter(weight.to(device), weight.requires_grad))
                    yield f"{path}.{name}"


def offload_to_map(model: Any, device_map: dict[str, Any]) -> None:
    """Dispatches a model that lies in its file's map. That map then serves the weights of the offloaded modules."""
    accelerate.dispatch_model(
        model, device_map, state_dict=model.state_dict(), offload_index={}, skip_keys=unmoved_arguments(model)
    )


def check_tensor_parallel(model: Any, weight_of: Callable[[str], Tensor | None], replaced: Collection[str]) -> None:
    """Raises if tensor parallelism would cut a block. Before anything is sharded, so that every rank raises alike."""
    settings = getattr(model.config, "distributed_config", None)
    if settings is None or (ranks := settings.tp_size or torch.distributed.get_world_size()) == 1:
        return
    if replaced:
        raise ValueError(f"tensor parallelism cannot split {min(replaced)}, whose weight is not one packed matrix")
    plan = settings.tp_plan if isinstance(settings.tp_plan, dict) else model.tp_plan
    cuts_columns = [pattern for pattern, style in plan.items() if "rowwise" in style or "embedding" in style]
    for path, _ in model.named_modules():
        style = next((plan[pattern] for pattern in cuts_columns if fnmatch.fnmatchcase(path, pattern)), None)
        if style not in (None, "embedding_rowwise") and isinstance(weight := weight_of(f"{path}.weight"), GGUFTensor):
            columns, format = weight.shape[-1], weight.format
            if -(-columns // ranks) % format.block_size:
                raise ValueError(
                    f"tensor parallelism over {ranks} ranks would cut the {columns} columns of {path} within a "
                    f"{format.name} block of {format.block_size}; use another number of ranks or another format"
                )
