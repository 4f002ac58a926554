"""`requantize`: packs the weights that merging an adapter made dense, without rounding the update away."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from torch_gguf import ops
from torch_gguf.formats import Format, held_format
from torch_gguf.quantization.encoding import encode, rounded
from torch_gguf.tensor.packed import Encoding, GGUFTensor, wrap

Module = TypeVar("Module", bound=nn.Module)

_SAMPLED_ROWS = 64
_FINER_FORMATS = ("Q8_0", "F16")
_ROUNDING = 2**-22  # what merging and unmerging leave in float32
_TOLERATED_ERROR = 1 / 3  # as a share of the update's norm. At most that much of it can then be lost.


class MergedWeight(NamedTuple):
    """A parameter that was packed before a merge."""

    module: nn.Module
    name: str
    encoding: Encoding

    @property
    def format(self) -> Format:
        return held_format(self.encoding.format)

    def values(self) -> Tensor:
        """Returns the merged weight, with the dimension of the blocks last."""
        weight = self.module.get_parameter(self.name).detach()
        return weight.mT if self.encoding.transposed else weight

    def sampled_rows(self) -> tuple[Tensor, Tensor]:
        """Samples rows before and after the merge, in float32. Both are empty if the earlier ones are unknown."""
        values = self.values()
        if (kept := vars(self.module).get("_base_rows", {}).get(self.name)) is None:
            return (none := torch.empty(0, values.shape[-1])), none
        rows, blocks = kept[0].cpu(), kept[1].cpu()
        base = ops.dequantize(blocks, self.encoding.format, torch.float32)
        tuned = values[torch.unravel_index(rows, values.shape[:-1])].cpu().float()
        return base, base + (tuned - base.to(values.dtype))  # Unpacking to 16 bits is no update.


def remember_base(module: nn.Module) -> None:
    """Keeps a few rows of each packed weight that a merge is about to change, by which to measure the update later."""
    for part in module.modules():
        for name, weight in part.named_parameters(recurse=False):
            if isinstance(weight, GGUFTensor) and not weight.is_meta and not weight._encoding.folded:
                count = weight.blocks.shape[:-1].numel()
                rows = torch.arange(0, count, max(1, count // _SAMPLED_ROWS))
                blocks = weight.blocks[torch.unravel_index(rows, weight.blocks.shape[:-1])]
                vars(part).setdefault("_base_rows", {})[name] = rows, blocks.cpu()


def merged_weights(model: nn.Module) -> Iterator[MergedWeight]:
    for module in model.modules():
        for name, fields in vars(module).get("_packed_as", {}).items():
            yield MergedWeight(module, name, Encoding(*fields))


def requantize(model: Module) -> Module:
    """Packs every weight that merging an adapter made dense, in place, and keeps the update.

    A weight gets its former format, unless its update is too small for that. It then gets Q8_0 or F16, with a warning.
    `save_model` can keep such an update at the former size.

    Args:
        model: a model after PEFT's `merge_and_unload()`. Any other stays as it is.

    Returns:
        `model` itself.

    Raises:
        ValueError: if a weight is not finite or too large for its format, or its update is too small even for F16.

    Example:
        >>> tuned = peft.get_peft_model(tg.from_pretrained("model.gguf"), peft.LoraConfig(target_modules=["q_proj"]))
        >>> model = tg.requantize(tuned.merge_and_unload())
    """
    chosen = [(weight, _format_that_keeps(weight)) for weight in merged_weights(model)]  # before anything changes
    if finer := [format.name for weight, format in chosen if format != weight.format]:
        warnings.warn(
            f"{len(finer)} weights are packed as {' or '.join(sorted(set(finer)))}, since their former formats would "
            "lose the update. To keep it at the former size, give save_model the merged model and a preset.",
            stacklevel=2,
        )
    for weight, format in chosen:
        values = weight.values()
        packed = wrap(encode(values, format), weight.encoding._replace(format=format.name, dtype=values.dtype))
        setattr(weight.module, weight.name, nn.Parameter(packed, requires_grad=False))
        del vars(weight.module)["_packed_as"][weight.name]
        vars(weight.module).get("_base_rows", {}).pop(weight.name, None)
    return model


def _format_that_keeps(weight: MergedWeight) -> Format:
    base, tuned = weight.sampled_rows()
    if not (update := (tuned - base).norm()) > _ROUNDING * base.norm():
        return weight.format
    finer = [
        each for each in map(held_format, _FINER_FORMATS) if _bytes_per_value(each) > _bytes_per_value(weight.format)
    ]
    for format in [weight.format, *finer]:
        fits = not tuned.shape[-1] % format.block_size
        if fits and (rounded(tuned, format) - tuned).norm() <= _TOLERATED_ERROR * update:
            return format
    raise ValueError(
        "the update is too small for any packed format to keep. Use the merged model as it is, or keep the adapter"
    )


def _bytes_per_value(format: Format) -> float:
    return format.block_bytes / format.block_size
