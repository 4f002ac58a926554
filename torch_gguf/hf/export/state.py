"""A model's parameters by name, wherever accelerate has offloaded them."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import has_offloaded_params
from torch import Tensor, nn

from torch_gguf.checkpoint.tensors import stored
from torch_gguf.internals.of_accelerate import hook_of
from torch_gguf.nn.assembled import Assembled, held_weight
from torch_gguf.tensor.half_precision import as_plain


class State:
    """A model's parameters, handed out by name.

    It notes the parameters that are never taken, so that none is left out of a file in silence.
    """

    def __init__(self, model: Any) -> None:
        self.model, self.left = model, model.state_dict()

    def module(self, path: str, parameter: str) -> nn.Module:
        try:
            return self.model.get_submodule(path)
        except AttributeError:
            raise ValueError(f"a {type(self.model).__name__} lacks {parameter}, which the file needs") from None

    def take(self, name: str) -> tuple[Tensor, Callable[[], Tensor]]:
        """Returns the tensor on the meta device, and a function that reads its values."""
        path = name.rpartition(".")[0]
        if isinstance(norms := self.model.get_submodule(path), nn.ModuleList):  # one for each head
            likes, reads = zip(*(self.take(f"{path}.{i}.weight") for i in range(len(norms))), strict=True)
            return torch.stack(likes), lambda: torch.stack([read() for read in reads])
        if (tensor := self.left.pop(name, None)) is None or hasattr(tensor, "device_mesh"):
            raise ValueError(f"the model's {name} is missing, or is sharded over several processes")
        return as_plain(tensor.to("meta")), lambda: as_plain(self._values(name))

    def scale(self, name: str) -> dict[str, Tensor]:
        bits = self.left.pop(f"{name}_scale", None)
        return {} if bits is None else {"scale": bits.view(torch.float32)}

    def has_own_head(self) -> bool:
        ends = head, embedding = self.model.get_output_embeddings(), self.model.get_input_embeddings()
        if head is None or not (head.weight.is_meta or embedding.weight.is_meta):
            return head is not None and held_weight(head) is not held_weight(embedding)
        # Offloading hides a tie, and T5's class claims one even where the checkpoint has a head.
        paths = [next(path for path, module in self.model.named_modules() if module is end) for end in ends]
        if f"{paths[0]}.weight" not in self.model.all_tied_weights_keys:
            return True
        names = ("parts.0.weight" if isinstance(end, Assembled) else "weight" for end in ends)
        ours, theirs = (stored(self._values(f"{path}.{name}")).cpu() for path, name in zip(paths, names, strict=True))
        return not torch.equal(ours, theirs)

    def check_all_taken(self, skeleton: Any) -> None:
        aliases = skeleton.get_expanded_tied_weights_keys(all_submodels=True)
        weights = [name for name, tensor in self.left.items() if tensor.is_floating_point() and tensor.numel()]
        weights = [name.replace(".parts.0.", ".") for name in weights]  # A rotated head is tied by its one part.
        # llama.cpp's converter drops BERT's pooler too.
        if extra := [name for name in weights if name not in aliases and not name.startswith("pooler.")]:
            raise ValueError(f"a file of this architecture has no place for {', '.join(extra[:4])}")

    def _values(self, name: str) -> Tensor:
        path, _, attribute = name.rpartition(".")
        module = self.model.get_submodule(path)
        if not (tensor := getattr(module, attribute)).is_meta:
            return tensor.detach()
        if not has_offloaded_params(module):
            raise ValueError("is on the meta device, and has no values")
        return hook_of(module).weights_map[attribute].to(tensor.dtype)
