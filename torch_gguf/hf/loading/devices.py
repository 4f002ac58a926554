"""What a packed model needs in order to be offloaded, replicated by DDP, or split by tensor parallelism."""

import fnmatch
from collections.abc import Callable, Collection, Iterator
from typing import Any

import accelerate
import torch
from torch import Tensor, nn

from torch_gguf.pickling import PickledByKey
from torch_gguf.tensor import GGUFTensor


class PackedNames(PickledByKey):
    """The weights that DDP need not broadcast, since every rank read them from the file. It would dequantize them.

    DDP asks only after PEFT has renamed them, and through whatever wraps the model.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __iter__(self) -> Iterator[str]:
        for name, weight in self.model.named_parameters(remove_duplicate=False):
            if isinstance(weight, GGUFTensor):
                yield from (name, f"base_model.model.{name}", f"_orig_mod.base_model.model.{name}")


def offload_to_map(model: Any, device_map: dict[str, Any]) -> None:
    """Dispatches a model that lies in its file's map. That map then serves the weights of the offloaded modules."""
    on_gpu = [f"{path}." for path, device in device_map.items() if device not in ("cpu", "disk")]
    weights = {name: weight for name, weight in model.state_dict().items() if not name.startswith(tuple(on_gpu))}
    accelerate.dispatch_model(
        model, device_map, state_dict=weights, offload_index={}, skip_keys=model._skip_keys_device_placement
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
