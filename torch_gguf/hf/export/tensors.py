"""A model's weights as a file's tensors, each made only when it is asked for."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_gguf.checkpoint.tensors import format_of
from torch_gguf.formats import Format, PlainType
from torch_gguf.hf.architectures import projections
from torch_gguf.hf.architectures.regrouping import fused_parts, is_one_expert
from torch_gguf.hf.architectures.table import Architecture, Layout, reorders_rows, stored_as
from torch_gguf.hf.export.state import State
from torch_gguf.hf.loading.parameters import plan
from torch_gguf.hf.loading.rotation import Basis, Rotation, in_basis, read_rotation
from torch_gguf.hf.source_file import SourceFile, source_file_of
from torch_gguf.nn.assembled import Assembled, dense
from torch_gguf.nn.experts import STACKS, PackedExperts
from torch_gguf.nn.rotated import Rotated
from torch_gguf.nn.tables import FP8, Fp8Embedding
from torch_gguf.quantization.presets import is_quantizable
from torch_gguf.tensor import GGUFTensor

_SIDES = ("scale", "input_scale")


class Source(NamedTuple):
    like: Tensor  # on the meta device, and packed if the tensor is
    read: Callable[[], Tensor]
    scales: Mapping[str, Tensor] = {}  # those that go beside it while it keeps its format
    is_original: bool = False  # the very tensor of the file that the model came from, in any basis
    basis: Basis | None = None  # how the values that `read` gives are rotated
    former: Format | PlainType | None = None  # its format before it was put in this basis, if it has been

    @property
    def shape(self) -> torch.Size:
        return self.like.shape

    @property
    def format(self) -> Format | PlainType:
        return format_of(self.like)


def unchanged(tensor: Tensor, scales: Mapping[str, Tensor] | None = None) -> Source:
    return Source(tensor.to("meta"), lambda: tensor, scales or {}, is_original=True)


def sources_of(architecture: Architecture, model: Any) -> dict[str, Source]:
    """Collects every weight of the model, under its name in a GGUF file."""
    source_file, state = source_file_of(model), State(model)
    config, present = model.config, source_file.names - {"output.weight"}
    skeleton, layouts, wanted, removed = plan(
        architecture, config, present | {"output.weight"} if state.has_own_head() else present
    )

    layouts |= {name: stored_as(name) for name in projections.TENSORS if name in state.left}

    if is_headless := model.can_generate() and model.get_output_embeddings() is None:
        layouts = {name: layout for name, layout in layouts.items() if not layout.names[0].startswith("output.")}
    sources = take_sources(state, layouts, wanted, source_file)
    if is_headless:
        sources |= _head_for(sources["token_embd.weight"], wanted, source_file)
    state.left = {name: tensor for name, tensor in state.left.items() if name not in removed}
    state.check_all_taken(skeleton)
    return sources


def _head_for(embedding: Source, wanted: Mapping[str, Tensor], source_file: SourceFile) -> dict[str, Source]:
    """Gives a base model a head: its file's own, or if one is required the embedding with a zero bias."""
    if "output.weight" in source_file.tensors and source_file.tensors["output.weight"].shape == embedding.shape:
        return {
            name: original(name, source_file)
            for name in ("output.weight", "output.bias")
            if name in source_file.tensors
        }
    head = {"output.weight": embedding, "output.bias": unchanged(torch.zeros(embedding.shape[0]))}
    return {name: source for name, source in head.items() if name in wanted}


def take_sources(
    state: State, layouts: Mapping[str, Layout], wanted: Mapping[str, Tensor], source_file: SourceFile
) -> dict[str, Source]:
    """Takes the parameters in `layouts` out of `state`, as the file's tensors."""
    sources: dict[str, Source] = {}
    bases, config = rotation_of(source_file).bases(wanted), state.model.config.get_text_config()
    for parameter, layout in layouts.items():
        path, _, attribute = parameter.rpartition(".")
        module = state.module(path, parameter)
        if isinstance(module, PackedExperts):
            sources |= {name: _of_experts(state, path, name, source_file, bases.get(name)) for name in layout.names}
        elif isinstance(module, Fp8Embedding):
            sources[layout.names[0]] = _of_fp8(state, f"{path}.parts.0")
        elif isinstance(module, Rotated) and attribute == "weight":
            sources |= _of_rotated(state, path, layout, bases)
        elif isinstance(module, Assembled) and attribute == "weight":
            sources |= {
                name: _of_part(state, path, layout, name, wanted[name].shape, source_file) for name in layout.names
            }
        else:
            sources |= _of_parameter(*state.take(parameter), layout, source_file, config)
    return {name: _with_input_scale(name, source, source_file) for name, source in sources.items()}


def fuse_as(sources: dict[str, Source], source_file: SourceFile) -> dict[str, Source]:
    """Joins again what the file had fused, where the parts still share their format, their scale and their basis."""
    sources = dict(sources)
    for name in sorted(source_file.names - sources.keys()):
        parts = [sources.get(part) for part in fused_parts(name)]
        if parts and all(part is not None and _can_join(part, parts[0]) for part in parts):
            own = [sources.pop(part) for part in fused_parts(name)]
            joined = Source(torch.cat([part.like for part in own]), functools.partial(_join, own), own[0].scales)
            joined = joined._replace(basis=own[0].basis)
            sources[name] = _with_input_scale(name, joined, source_file)
    return sources


def leftovers(sources: Mapping[str, Source], source_file: SourceFile) -> dict[str, Source]:
    """Collects the source file's tensors that the model lacks, such as RoPE's divisors and prediction layers."""
    left = {}
    for name in source_file.tensors:
        is_written = name in sources or any(part in sources for part in fused_parts(name))
        if not (is_written or is_one_expert(name) or name.rpartition(".")[2] in _SIDES or name == "output.weight"):
            left[name] = original(name, source_file)
    return left


def _of_parameter(
    like: Tensor, read: Callable[[], Tensor], layout: Layout, source_file: SourceFile, config: Any
) -> dict[str, Source]:
    sources = {}
    for name, part in layout.to_file(like, config).items():
        sources[name] = _plain_or_packed(name, part, functools.partial(_part, read, layout, config, name))
    if isinstance(like, GGUFTensor) or not source_file.tensors.keys() >= sources.keys():
        return sources
    # Loading may have cast, shifted or rotated it, or taken a scale in. If that is all, the file's own is exact.
    originals = {name: original(name, source_file) for name in sources}
    if any(each.basis for each in originals.values()):
        if any(originals[name].shape != source.shape for name, source in sources.items()):
            return sources
    elif not all(_is_lossy_to_load(name, originals[name], source) for name, source in sources.items()):
        return sources
    values = [_true_values(each).view(sources[name].shape) for name, each in originals.items()]
    return originals if torch.equal(layout.from_file(values, config).to(like.dtype), read().cpu()) else sources


def _true_values(source: Source) -> Tensor:
    tensor, scale = source.read(), source.scales.get("scale")
    if source.basis:
        return in_basis(tensor, scale, source.basis, None, torch.float32)
    return dense(tensor, scale, torch.float32)


def rebased(source: Source, basis: Basis | None) -> Source:
    """Moves a tensor to a rotated basis, or with None to the true one. If it moves, it becomes float32."""
    if source.basis == basis:
        return source

    def read() -> Tensor:
        return in_basis(source.read(), source.scales.get("scale"), source.basis, basis, torch.float32)

    return Source(torch.empty(source.shape, device="meta"), read, {}, source.is_original, basis, source.format)


def rotation_of(source_file: SourceFile) -> Rotation:
    return read_rotation(source_file.metadata, source_file.names)


def original(name: str, source_file: SourceFile) -> Source:
    tensor = source_file.tensors[name]
    source = unchanged(tensor, _sides(name, source_file) if is_quantizable(name, tensor.shape) else {})
    return source._replace(basis=rotation_of(source_file).bases({name: tensor}).get(name))


def _is_lossy_to_load(name: str, stored: Source, current: Source) -> bool:
    """Whether loading changed the values of a file's tensor.

    A packed tensor without a scale is dense only because the caller wanted that.
    """
    if stored.shape.numel() != current.shape.numel() or (isinstance(stored.like, GGUFTensor) and not stored.scales):
        return False
    return bool(stored.scales) or stored.format != current.format or not is_quantizable(name, stored.shape)


def _of_experts(state: State, path: str, name: str, source_file: SourceFile, basis: Basis | None) -> Source:
    stem, suffix = name.split(".")[-2:]
    parameter = f"{path}.{STACKS[stem]}{'_bias' if suffix == 'bias' else ''}"
    return _as_held(name, *state.take(parameter), state.scale(parameter), source_file)._replace(basis=basis)


def _of_rotated(state: State, path: str, layout: Layout, bases: Mapping[str, Basis]) -> dict[str, Source]:
    """Takes the parts of a rotated layer. A single one has the model's order of rows, and stored columns."""
    sources, config = {}, state.model.config.get_text_config()
    transforms = tuple(filter(reorders_rows, layout.transforms)) if len(layout.names) == 1 else ()
    for index, name in enumerate(layout.names):
        (like, read), own = state.take(part := f"{path}.parts.{index}.weight"), stored_as(name, *transforms)
        source = _plain_or_packed(name, like, functools.partial(_part, read, own, config, name))
        sources[name] = source._replace(scales=state.scale(part), basis=bases[name])
    return sources


def _of_fp8(state: State, path: str) -> Source:
    (like, read), _ = state.take(f"{path}.weight"), state.take(f"{path}.levels")
    return Source(like.view(FP8), lambda: read().view(FP8), state.scale(f"{path}.weight"), is_original=True)


def _of_part(state: State, path: str, layout: Layout, name: str, shape: torch.Size, source_file: SourceFile) -> Source:
    index = layout.names.index(name)
    like, read = state.take(part := f"{path}.parts.{index}.weight")
    restore = functools.partial(layout.cut.restore, index, shape)
    return _as_held(name, restore(like), lambda: restore(read()), state.scale(part), source_file)


def _as_held(
    name: str, like: Tensor, read: Callable[[], Tensor], scales: dict[str, Tensor], source_file: SourceFile
) -> Source:
    """Wraps a tensor of one of our own modules, which is in the file's order already, as a `Source`."""
    source = _of_parameter(like, read, stored_as(name), source_file, None)[name]
    return source._replace(scales=scales) if scales else source


def _plain_or_packed(name: str, like: Tensor, read: Callable[[], Tensor]) -> Source:
    if isinstance(like, GGUFTensor) or not like.is_floating_point():
        return Source(like, read)
    dtype = like.dtype if is_quantizable(name, like.shape) and like.dtype != torch.float64 else torch.float32
    return Source(like.to(dtype), lambda: read().to(dtype))


def _part(read: Callable[[], Tensor], layout: Layout, config: Any, name: str) -> Tensor:
    return layout.to_file(read(), config)[name]


def _sides(name: str, source_file: SourceFile) -> dict[str, Tensor]:
    beside = {side: name.removesuffix("weight") + side for side in _SIDES}
    return {side: source_file.tensors[each] for side, each in beside.items() if each in source_file.tensors}


def _with_input_scale(name: str, source: Source, source_file: SourceFile) -> Source:
    """Adds the file's input scale to a tensor's scales. The model has no use for it, but llama.cpp may."""
    calibration = _sides(name, source_file).get("input_scale")
    if calibration is None or name not in source_file.tensors or format_of(source_file.tensors[name]) != source.format:
        return source
    return source._replace(scales={**source.scales, "input_scale": calibration})


def _can_join(part: Source, first: Any) -> bool:
    scales = [each.scales["scale"].tolist() if "scale" in each.scales else None for each in (part, first)]
    return part.format == first.format and scales[0] == scales[1] and part.basis == first.basis


def _join(parts: list[Source]) -> Tensor:
    return torch.cat([part.read() for part in parts])
