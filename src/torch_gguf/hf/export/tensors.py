"""A model's weights as a file's tensors, each made only when it is asked for."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from accelerate.utils import has_offloaded_params
from torch import Tensor, nn

from torch_gguf.assembled import AssembledLinear, dense
from torch_gguf.encoders.presets import is_roundable
from torch_gguf.formats import Format, PlainType
from torch_gguf.hf.architectures.table import Architecture, Layout, stored_as
from torch_gguf.hf.experts import STACKS, PackedExperts
from torch_gguf.hf.origin import Origin, origin_of
from torch_gguf.hf.parameters import plan
from torch_gguf.hf.regrouping import fused_parts, is_one_expert
from torch_gguf.tensor import GGUFTensor
from torch_gguf.weights import format_of, stored

_SIDES = ("scale", "input_scale")


class Source(NamedTuple):
    like: Tensor  # on the meta device, and packed if the tensor is
    read: Callable[[], Tensor]
    scales: Mapping[str, Tensor] = {}  # those that go beside it while it keeps its format
    is_original: bool = False  # the very tensor of the file that the model came from

    @property
    def shape(self) -> torch.Size:
        return self.like.shape

    @property
    def format(self) -> Format | PlainType:
        return format_of(self.like)


def unchanged(tensor: Tensor, scales: Mapping[str, Tensor] | None = None) -> Source:
    return Source(tensor.to("meta"), lambda: tensor, scales or {}, is_original=True)


def sources_of(architecture: Architecture, model: Any) -> dict[str, Source]:
    """Every weight of the model, under the names of the architecture's table."""
    origin, state = origin_of(model), _State(model)
    config, present = model.config, origin.names - {"output.weight"}
    skeleton, layouts, wanted = plan(
        architecture, config, present | {"output.weight"} if state.has_own_head() else present
    )

    sources: dict[str, Source] = {}
    for parameter, layout in layouts.items():
        path, _, attribute = parameter.rpartition(".")
        module = state.module(path, parameter)
        if isinstance(module, PackedExperts):
            sources |= {name: _of_experts(state, path, name, origin) for name in layout.names}
        elif isinstance(module, AssembledLinear) and attribute == "weight":
            sources |= {name: _of_part(state, path, layout, name, wanted[name].shape, origin) for name in layout.names}
        else:
            sources |= _of_parameter(*state.take(parameter), layout, origin, config)
    state.check_all_taken(skeleton)
    return {name: _with_input_scale(name, source, origin) for name, source in sources.items()}


def fuse_as(sources: dict[str, Source], origin: Origin) -> dict[str, Source]:
    """Joins again what the file had fused, where the parts still share their format and their scale."""
    sources = dict(sources)
    for name in sorted(origin.names - sources.keys()):
        parts = [sources.get(part) for part in fused_parts(name)]
        if parts and all(part is not None and _can_join(part, parts[0]) for part in parts):
            own = [sources.pop(part) for part in fused_parts(name)]
            joined = Source(torch.cat([part.like for part in own]), functools.partial(_join, own), own[0].scales)
            sources[name] = _with_input_scale(name, joined, origin)
    return sources


def leftovers(sources: Mapping[str, Source], origin: Origin) -> dict[str, Source]:
    """The file's tensors that are no weights of the model, such as RoPE's divisors and prediction layers."""
    left = {}
    for name, tensor in origin.tensors.items():
        is_written = name in sources or any(part in sources for part in fused_parts(name))
        if not (is_written or is_one_expert(name) or name.rpartition(".")[2] in _SIDES or name == "output.weight"):
            left[name] = unchanged(tensor, _sides(name, origin))
    return left


class _State:
    """A model's parameters by name, wherever accelerate has offloaded them. It notes those that were never taken."""

    def __init__(self, model: Any) -> None:
        self.model, self.left = model, model.state_dict()

    def module(self, path: str, parameter: str) -> nn.Module:
        try:
            return self.model.get_submodule(path)
        except AttributeError:
            raise ValueError(f"a {type(self.model).__name__} lacks {parameter}, which the file needs") from None

    def take(self, name: str) -> tuple[Tensor, Callable[[], Tensor]]:
        """The tensor on the meta device, and a way to its values."""
        path = name.rpartition(".")[0]
        if isinstance(norms := self.model.get_submodule(path), nn.ModuleList):  # one for each head
            likes, reads = zip(*(self.take(f"{path}.{i}.weight") for i in range(len(norms))), strict=True)
            return torch.stack(likes), lambda: torch.stack([read() for read in reads])
        if (tensor := self.left.pop(name, None)) is None or hasattr(tensor, "device_mesh"):
            raise ValueError(f"the model's {name} is missing, or is sharded over several processes")
        return tensor.to("meta"), functools.partial(self._values, name)

    def scale(self, name: str) -> dict[str, Tensor]:
        bits = self.left.pop(f"{name}_scale", None)
        return {} if bits is None else {"scale": bits.view(torch.float32)}

    def has_own_head(self) -> bool:
        ends = head, embedding = self.model.get_output_embeddings(), self.model.get_input_embeddings()
        if head is None or not (head.weight.is_meta or embedding.weight.is_meta):
            return head is not None and head.weight is not embedding.weight
        # Offloading hides a tie, and T5's class claims one even where the checkpoint has a head.
        paths = [next(path for path, module in self.model.named_modules() if module is end) for end in ends]
        if f"{paths[0]}.weight" not in self.model.all_tied_weights_keys:
            return True
        ours, theirs = (stored(self._values(f"{path}.weight")).cpu() for path in paths)
        return not torch.equal(ours, theirs)

    def check_all_taken(self, skeleton: Any) -> None:
        aliases = skeleton.get_expanded_tied_weights_keys(all_submodels=True)
        weights = [name for name, tensor in self.left.items() if tensor.is_floating_point() and tensor.numel()]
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
        return module._hf_hook.weights_map[attribute].to(tensor.dtype)


def _of_parameter(
    like: Tensor, read: Callable[[], Tensor], layout: Layout, origin: Origin, config: Any
) -> dict[str, Source]:
    sources = {}
    for name, part in layout.to_file(like, config).items():
        sources[name] = _plain_or_packed(name, part, functools.partial(_part, read, layout, config, name))
    originals = {name: origin.tensors[name] for name in layout.names if name in origin.tensors}
    if isinstance(like, GGUFTensor) or len(originals) < len(sources):
        return sources
    if all(
        is_roundable(name, t.shape) and format_of(t) == sources[name].format and not _sides(name, origin)
        for name, t in originals.items()
    ):
        return sources  # only reordered, so there is no need to read a large matrix twice
    # Loading may have cast it, shifted it or taken a scale in. If nothing else has happened, the file's own is exact.
    scales = {name: _sides(name, origin) if is_roundable(name, t.shape) else {} for name, t in originals.items()}
    if any(isinstance(tensor, GGUFTensor) and not scales[name] for name, tensor in originals.items()):
        return sources  # the caller asked for it dense
    if all(tensor.numel() == sources[name].like.numel() for name, tensor in originals.items()):
        values = [
            dense(t, scales[name].get("scale"), torch.float32).view(sources[name].shape)
            for name, t in originals.items()
        ]
        if torch.equal(layout.from_file(values, config).to(like.dtype), read().cpu()):
            return {name: unchanged(tensor, scales[name]) for name, tensor in originals.items()}
    return sources


def _of_experts(state: _State, path: str, name: str, origin: Origin) -> Source:
    stem, suffix = name.split(".")[-2:]
    parameter = f"{path}.{STACKS[stem]}{'_bias' * (suffix == 'bias')}"
    return _as_held(name, *state.take(parameter), state.scale(parameter), origin)


def _of_part(state: _State, path: str, layout: Layout, name: str, shape: torch.Size, origin: Origin) -> Source:
    index = layout.names.index(name)
    like, read = state.take(part := f"{path}.parts.{index}.weight")
    restore = functools.partial(layout.cut.restore, index, shape)
    return _as_held(name, restore(like), lambda: restore(read()), state.scale(part), origin)


def _as_held(name: str, like: Tensor, read: Callable[[], Tensor], scales: dict[str, Tensor], origin: Origin) -> Source:
    """For what our own modules hold, which is in the file's order already."""
    source = _of_parameter(like, read, stored_as(name), origin, None)[name]
    return source._replace(scales=scales) if scales else source


def _plain_or_packed(name: str, like: Tensor, read: Callable[[], Tensor]) -> Source:
    if isinstance(like, GGUFTensor):
        return Source(like, read)
    dtype = like.dtype if is_roundable(name, like.shape) and like.dtype != torch.float64 else torch.float32
    return Source(like.to(dtype), lambda: read().to(dtype))


def _part(read: Callable[[], Tensor], layout: Layout, config: Any, name: str) -> Tensor:
    return layout.to_file(read(), config)[name]


def _sides(name: str, origin: Origin) -> dict[str, Tensor]:
    beside = {side: name.removesuffix("weight") + side for side in _SIDES}
    return {side: origin.tensors[each] for side, each in beside.items() if each in origin.tensors}


def _with_input_scale(name: str, source: Source, origin: Origin) -> Source:
    """The model has no use for it, but llama.cpp may."""
    calibration = _sides(name, origin).get("input_scale")
    if calibration is None or name not in origin.tensors or format_of(origin.tensors[name]) != source.format:
        return source
    return source._replace(scales={**source.scales, "input_scale": calibration})


def _can_join(part: Source, first: Any) -> bool:
    scales = [each.scales["scale"].tolist() if "scale" in each.scales else None for each in (part, first)]
    return part.format == first.format and scales[0] == scales[1]


def _join(parts: list[Source]) -> Tensor:
    return torch.cat([part.read() for part in parts])
