"""Matches a file's tensors with a model's parameters, one for one."""

import copy
import inspect
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from torch_gguf.checkpoint.matching import match
from torch_gguf.checkpoint.tensors import stored
from torch_gguf.hf.architectures import model_class_of
from torch_gguf.hf.architectures.regrouping import split_fused, stack_experts
from torch_gguf.hf.architectures.table import Architecture, Layout, generalize, reorders_rows, stored_as
from torch_gguf.hf.architectures.transforms import TRANSPOSED, Padded, Recoded, Reordered, Transposed
from torch_gguf.hf.loading.config import expressing
from torch_gguf.hf.loading.rotation import EMBEDDING, Rotation, in_basis
from torch_gguf.nn.assembled import AssembledLinear, ScaledMatrix, dense
from torch_gguf.nn.copying import shallow_tree
from torch_gguf.nn.experts import STACKS, PackedExperts, ScaledInputExperts, Stack, is_experts
from torch_gguf.nn.installing import is_plain_linear
from torch_gguf.nn.rotated import RotatedEmbedding, RotatedExperts, RotatedLinear
from torch_gguf.nn.tables import FP8, AssembledEmbedding, Fp8Embedding, Fp8Rows, ScaledRows
from torch_gguf.sources.tables import TABLE
from torch_gguf.tensor import GGUFTensor


def stored_state(architecture: Architecture, model: PreTrainedModel, own_head: bool) -> dict[str, Tensor]:
    """A model's state dict as a file groups it: tied tensors once, and per-head norms stacked into one matrix."""
    weights = model.state_dict()
    for name in model.get_expanded_tied_weights_keys(all_submodels=True):
        if not (own_head and name == "lm_head.weight"):
            del weights[name]
    for path, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and generalize(path)[0] in architecture.modules:
            weights[f"{path}.weight"] = torch.stack([weights.pop(f"{path}.{i}.weight") for i in range(len(module))])
    return weights


class Plan(NamedTuple):
    skeleton: PreTrainedModel  # the stock model, on the meta device
    layouts: dict[str, Layout]  # of each parameter
    wanted: dict[str, Tensor]  # the file's tensors, on the meta device
    removed: dict[str, Tensor]  # the parameters that the architecture takes away from the stock model


def plan(architecture: Architecture, config: PreTrainedConfig, present: Collection[str], empty: Any = None) -> Plan:
    """How a file with the tensors `present` holds a model of this config.

    Args:
        empty: that model on the meta device, if the caller has built it already. It is left as it is.
    """
    with expressing(architecture), torch.device("meta"):
        if empty is None:
            skeleton = model_class_of(architecture)(copy.deepcopy(config), **architecture.arguments)
        else:
            skeleton = shallow_tree(empty)
        stock = skeleton.state_dict()
        architecture.adjust(skeleton)
        removed = {name: stock[name] for name in stock.keys() - skeleton.state_dict().keys()}
        config = config.get_text_config()
        architecture = replace(architecture, modules={**architecture.modules, **architecture.modules_by_config(config)})
        weights = stored_state(architecture, skeleton, own_head="output.weight" in present)
        layouts = {name: architecture.locate(name, present) for name, weight in weights.items() if weight.numel()}
        parts = [layout.to_file(weights[name], config) for name, layout in layouts.items()]
    return Plan(skeleton, layouts, {name: like for part in parts for name, like in part.items()}, removed)


class Weights:
    """Turns a file's tensors into the state dict of the architecture's class. Rows are reordered in the map itself.

    Attributes:
        state: the tensors by the names of the model's parameters.
        replacements: modules of ours, by path, for the layers whose weight cannot be one packed tensor. `state` has
            their names in place of the stock modules'.
        removed: zeros in `state` for the parameters that the architecture takes away after loading.
    """

    def __init__(
        self,
        architecture: Architecture,
        config: PreTrainedConfig,
        tensors: Mapping[str, Tensor],
        dtype: torch.dtype,
        dequantize: bool,
        rotation: Rotation,
        empty: PreTrainedModel | None = None,
    ) -> None:
        self.state: dict[str, Tensor] = {}
        self.replacements: dict[str, nn.Module] = {}  # on the meta device
        self._config, self._dtype = config.get_text_config(), dtype

        tensors = stack_experts(tensors)
        skeleton, layouts, wanted, removed = plan(architecture, config, tensors, empty)
        self.removed = {name: torch.zeros_like(like, device="cpu") for name, like in removed.items()}
        self.state |= self.removed
        # A model with no shared experts still has their parameters.
        self.state |= {name: torch.empty(like.shape) for name, like in skeleton.named_parameters() if not like.numel()}
        used = {
            name: t for name, t in tensors.items() if name in wanted or generalize(name)[0] not in architecture.spare
        }
        self._tensors, self._scales = match(split_fused(used, wanted), wanted)
        self._packed = set() if dequantize else {name for name, t in self._tensors.items() if isinstance(t, GGUFTensor)}
        self._bases = rotation.bases(self._tensors)
        if rotation.is_tied and EMBEDDING in self._packed and skeleton.get_output_embeddings() is not None:
            layouts = layouts | {"lm_head.weight": stored_as(EMBEDDING)}  # It needs a rotated module of its own.

        by_module: dict[str, dict[str, Layout]] = {}
        for name, layout in layouts.items():
            path, _, attribute = name.rpartition(".")
            by_module.setdefault(path, {})[attribute] = layout
        for path, own in by_module.items():
            self._read_module(path, skeleton.get_submodule(path), own)

    def _read_module(self, path: str, module: nn.Module, layouts: dict[str, Layout]) -> None:
        sources = [name for layout in layouts.values() for name in layout.names]
        is_kept = self._packed.intersection(sources) or (self._packed and sources == [TABLE])
        if is_kept and (replacement := self._replace(module, layouts, sources)):
            self.state |= replacement.state_dict(prefix=f"{path}.")
            self.replacements[path] = replacement.to("meta")
        elif isinstance(module, nn.ModuleList):
            self.state |= {f"{path}.{i}.weight": row for i, row in enumerate(self._dense(layouts["weight"]))}
        else:
            self.state |= {f"{path}.{attribute}": self._parameter(layout) for attribute, layout in layouts.items()}

    def _replace(self, module: nn.Module, layouts: dict[str, Layout], sources: Collection[str]) -> nn.Module | None:
        if is_experts(module):
            stems = dict.fromkeys(name.rpartition(".")[0] for name in sources)
            stacks = {STACKS[stem.rpartition(".")[2]]: self._stack(stem) for stem in stems}
            bases = {STACKS[stem.rpartition(".")[2]]: self._bases.get(f"{stem}.weight") for stem in stems}
            if hadamards := {stack: basis.hadamard() for stack, basis in bases.items() if basis}:
                return RotatedExperts(module, stacks, hadamards)
            if len(inspect.signature(module.forward).parameters) == 1:
                return ScaledInputExperts(module, stacks, self._config.num_experts_per_tok)
            return PackedExperts(module, stacks)
        if "weight" in layouts and any(name in self._bases for name in layouts["weight"].names):
            return self._rotated(module, layouts)
        if type(module) is nn.Embedding and sources == [TABLE]:
            return self._table(module.padding_idx)
        if not is_plain_linear(module, "weight") or self._fits_one_tensor(layout := layouts["weight"]):
            return None
        if any(isinstance(transform, Recoded) for transform in layout.transforms):
            return None
        return AssembledLinear(self._parts(layout), self._bias(layouts), **self._orders(module, layout))

    def _rotated(self, module: nn.Module, layouts: dict[str, Layout]) -> nn.Module | None:
        """A layer over rotated parts. None if they are not all rotated alike, and the weight has to become dense."""
        layout = layouts["weight"]
        basis, *others = (self._bases.get(name) for name in layout.names)
        if basis is None or any(other != basis for other in others):
            return None
        if isinstance(module, nn.Embedding):
            return RotatedEmbedding(basis.hadamard(), ScaledRows(*self._factors(layout.names[0])), module.padding_idx)
        parts, orders = self._parts(layout), self._orders(module, layout)
        if len(parts) == 1 and (rows := orders.pop("rows", None)) is not None:
            stored(parts[0].weight).copy_(stored(parts[0].weight)[rows])
        if basis.heads:  # In Qwen3.5 this undoes the file's order of the columns.
            grouped = basis.column_order(parts[0].weight.shape[1])
            orders["columns"] = orders["columns"][grouped] if "columns" in orders else grouped
        return RotatedLinear(basis.hadamard(), parts, self._bias(layouts), **orders)

    def _table(self, padding: int | None) -> nn.Module | None:
        """Keeps a scaled or FP8 per-layer embedding packed, since Qwen4's has 51 billion weights."""
        weight, scale = self._tensors[TABLE], self._scales.get(TABLE)
        if weight.dtype == FP8:
            return Fp8Embedding(Fp8Rows(weight, scale, self._dtype), padding)
        is_plain = scale is None or TABLE not in self._packed
        return None if is_plain else AssembledEmbedding(ScaledRows(*self._factors(TABLE)), padding)

    def _parts(self, layout: Layout) -> list[ScaledMatrix]:
        tensors, scales = zip(*map(self._factors, layout.names), strict=True)
        return [ScaledMatrix(run, scale) for run, scale in zip(layout.cut.runs(tensors), scales, strict=True)]

    def _orders(self, module: nn.Module, layout: Layout) -> dict[str, Any]:
        orders: dict[str, Any] = {}
        for transform in layout.transforms:
            assert isinstance(transform, Reordered)
            order = transform.file_order(module.get_parameter("weight").shape[transform.dim], self._config)
            orders |= {"rows": order.argsort()} if transform.dim == 0 else {"columns": order}
        return orders

    def _bias(self, layouts: dict[str, Layout]) -> Tensor | None:
        return self._dense(layouts["bias"]) if "bias" in layouts else None

    def _stack(self, stem: str) -> Stack:
        bias = self._tensors.get(f"{stem}.bias")
        return Stack(*self._factors(f"{stem}.weight"), None if bias is None else dense(bias, None, self._dtype))

    def _factors(self, name: str) -> tuple[Tensor, Tensor | None]:
        """A weight and its per-tensor scale. A plain tensor is multiplied by its scale at once."""
        tensor, scale = self._tensors[name], self._scales.get(name)
        return (tensor.to(self._dtype), scale) if name in self._packed else (dense(tensor, scale, self._dtype), None)

    def _fits_one_tensor(self, layout: Layout) -> bool:
        keeps_blocks = all(reorders_rows(each) or isinstance(each, Transposed | Padded) for each in layout.transforms)
        name, *others = layout.names
        return keeps_blocks and not (others or name in self._scales or name in self._bases)

    def _parameter(self, layout: Layout) -> Tensor:
        tensor = self._tensors[layout.names[0]]
        if not self._fits_one_tensor(layout) or (
            isinstance(tensor, GGUFTensor) and layout.names[0] not in self._packed
        ):
            return self._dense(layout)
        for transform in layout.transforms:
            if transform is TRANSPOSED:
                tensor = tensor.mT if isinstance(tensor, GGUFTensor) else tensor.mT.contiguous()
            elif isinstance(transform, Padded):
                tensor = transform.from_file(tensor, self._config)
            elif (reordered := transform.from_file(tensor, self._config)) is not tensor:
                # Copy-on-write swaps the file's pages for private ones. A copy elsewhere would leave both resident.
                stored(tensor).copy_(stored(reordered))
        return tensor

    def _dense(self, layout: Layout) -> Tensor:
        values = []
        for name in layout.names:
            tensor = self._tensors[name]
            # transformers keeps some weights wider than the rest, so float32 ones are left for it to cast.
            dtype = own if (own := stored(tensor).dtype) in (torch.float32, torch.int32) else self._dtype
            scale, basis = self._scales.get(name), self._bases.get(name)
            values.append(in_basis(tensor, scale, basis, None, dtype) if basis else dense(tensor, scale, dtype))
        return layout.from_file(values, self._config).contiguous()
