"""Checkpoints in MXFP4 or FP8, as gpt-oss and DeepSeek V3 are published. transformers would hold them all dense."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import accelerate
import torch
from accelerate.hooks import attach_align_device_hook
from safetensors import safe_open
from torch import Tensor, nn
from transformers import GenerationConfig

from torch_gguf.hf.export.checkpoint_files import Stored
from torch_gguf.tensor import GGUFTensor

_LARGE = 2**30  # weights in a parameter that is read as bfloat16, to halve its memory
_SCALES = ("weight_scale_inv", "weight_scale")  # Both multiply.
_MIXTRAL_NAMES = {
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.w1\.": ".gate_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.w2\.": ".down_proj.",
}
_FOR_ACTIVATIONS = (".input_scale", ".input_zero_point", ".input_scale_ub", ".activation_scale", ".k_scale", ".v_scale")
_DENSE_TYPES = ("F64", "F32", "F16", "BF16")
_FP8_METHODS = ("fp8", "compressed-tensors", "fbgemm_fp8", None)  # which all store a weight and a scale for it
_PACKED = re.compile(r"qweight$|weight_packed$|_blocks$|absmax$|\.quant_state\.|\.W_q$")


class Loaded(NamedTuple):
    model: Any  # which reads each weight when it is used
    missing: set[str]
    unused: set[str]
    misshapen: dict[str, tuple[tuple[int, ...], tuple[int, ...]]]  # the shape that is stored, and the config's


def take_quantization(source: str, config: Any, tensors: Mapping[str, Stored]) -> dict[str, Any] | None:
    """Takes the quantization's settings out of a config. None if the weights are dense, whatever the config says."""
    declared = [vars(part).pop("quantization_config", None) for part in (config, config.get_text_config())]
    settings = dict(next(filter(None, declared), {}))
    coded = {
        name: stored.dtype
        for name, stored in tensors.items()
        if _PACKED.search(name) or (name.endswith(".weight") and stored.dtype not in _DENSE_TYPES)
    }
    if not coded and not any(name.endswith(_SCALES) for name in tensors):
        return None
    method = settings.get("quant_method")
    is_fp8 = method in _FP8_METHODS and all(dtype.startswith("F8_E") for dtype in coded.values())
    if (is_fp8 or method == "mxfp4") and all(each.path.suffix == ".safetensors" for each in tensors.values()):
        return settings
    if method is None and (hasattr(config, "quantization") or any(name.endswith(".scales") for name in tensors)):
        method = "MLX" if "U32" in coded.values() else None
    how = f"by {method}" if method else "by a method that its config does not name"
    form = f", as {settings.get('format') or min(coded.values())}" if coded and method in _FP8_METHODS else ""
    raise ValueError(f"{source} is quantized already, {how}{form}; convert the dense checkpoint")


def open_quantized(
    source: str,
    tensors: Mapping[str, Stored],
    model_class: Any,
    config: Any,
    quantization: Mapping[str, Any],
    renames: Mapping[str, str],
) -> Loaded:
    for part in filter(None, (config, *(getattr(config, name) for name in config.sub_configs))):
        part.dtype = torch.float32
    with accelerate.init_empty_weights():
        model = model_class(config).eval()
    with contextlib.suppress(OSError):
        model.generation_config = GenerationConfig.from_pretrained(source)
    model.name_or_path, state = source, model.state_dict()
    if any(".mlp.experts." in name for name in state):
        renames = {**renames, **_MIXTRAL_NAMES}
    groups = (group.get("weights") or {} for group in quantization.get("config_groups", {}).values())
    tile = quantization.get("weight_block_size") or next(filter(None, (g.get("block_structure") for g in groups)), None)
    files = _Files(tensors, renames, tile)

    readers = {name: reader for name in state if (reader := files.reader(name))}
    shapes = {name: (files.shapes[name], tuple(state[name].shape)) for name in readers}
    if misshapen := {name: (found, wanted) for name, (found, wanted) in shapes.items() if found != wanted}:
        return Loaded(model, set(), set(), misshapen)
    for pair in model.all_tied_weights_keys.items():
        if present := [name for name in pair if name in readers]:
            readers |= {name: readers[present[0]] for name in pair if name not in readers}
    for name in readers:
        path, _, attribute = name.rpartition(".")
        like, module = state[name], model.get_submodule(path)
        if f"{name}_blocks" in files.stored:
            blocks = torch.empty(len(like), like.shape[2], like.shape[1] // 32 * 17, dtype=torch.uint8, device="meta")
            setattr(module, attribute, nn.Parameter(GGUFTensor.from_blocks(blocks, "MXFP4").mT, requires_grad=False))
        elif like.numel() > _LARGE:
            setattr(module, attribute, nn.Parameter(like.bfloat16()))
        elif not like.is_meta:  # a buffer
            like.copy_(readers[name]())
    weights = _OnDemand(readers, {name: weight.dtype for name, weight in model.state_dict().items()})
    if not (missing := {name for name, like in state.items() if name not in readers and like.numel()}):
        attach_align_device_hook(model, "cpu", offload=True, weights_map=weights)
    return Loaded(model, missing, {name for name in files.unread if not name.endswith(_FOR_ACTIVATIONS)}, {})


class _OnDemand(Mapping[str, Tensor]):
    def __init__(self, readers: Mapping[str, Callable[[], Tensor]], dtypes: Mapping[str, torch.dtype]) -> None:
        self._readers, self._dtypes = readers, dtypes

    def __getitem__(self, name: str) -> Tensor:
        return self._readers[name]().to(self._dtypes[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


class _Files:
    """The tensors of a checkpoint, by the model's names."""

    def __init__(self, tensors: Mapping[str, Stored], renames: Mapping[str, str], tile: list[int] | None) -> None:
        self.stored: dict[str, tuple[Stored, str]] = {}  # each with its name in the file
        for key, stored in tensors.items():
            own = key
            for pattern, replacement in renames.items():
                own = re.sub(pattern, replacement, own)
            self.stored[own] = stored, key
        self.unread, self._tile = set(self.stored), tile
        self.shapes: dict[str, tuple[int, ...]] = {}  # of what each reader gives

    def reader(self, name: str) -> Callable[[], Tensor] | None:
        """Makes a function that reads a parameter's values. None if the checkpoint lacks it."""
        if f"{name}_blocks" in self.stored:
            self.unread -= {f"{name}_blocks", f"{name}_scales"}
            *count, rows, blocks, _ = self.stored[f"{name}_blocks"][0].shape
            self.shapes[name] = (*count, 32 * blocks, rows)
            return functools.partial(self._mxfp4, name)
        if name in self.stored:
            beside = (name.removesuffix("weight") + side for side in _SCALES)
            scale = next((each for each in beside if each in self.stored), None)
            self.unread -= {name, scale}
            self.shapes[name] = self.stored[name][0].shape
            return functools.partial(self._scaled, name, scale, self._tile_of(name, scale))
        experts, _, stack = name.rpartition(".")
        parts, found = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,), list[list[Any]]()
        while all(readers := [self._of_expert(f"{experts}.{len(found)}.{part}.weight") for part in parts]):
            found.append(readers)
        if not found:
            return None
        shapes = [self.shapes[f"{experts}.0.{part}.weight"] for part in parts]
        self.shapes[name] = len(found), sum(shape[0] for shape in shapes), *shapes[0][1:]
        return functools.partial(_stack, found)

    def _of_expert(self, name: str) -> Callable[[], Tensor] | None:
        return self.reader(name) if name in self.stored else None

    def _read(self, name: str) -> Tensor:
        stored, key = self.stored[name]
        with safe_open(stored.path, "pt") as file:
            return file.get_tensor(key)

    def _tile_of(self, name: str, scale: str | None) -> list[int]:
        """Returns the shape of the tile of weights that share one scale. The last tile may overhang."""
        weight = self.stored[name][0]
        if scale is None:
            if weight.dtype.startswith("F8"):
                raise ValueError(f"{name} is {weight.dtype}, but has no scale")
            return []
        scales = self.stored[scale][0]
        counts = [*scales.shape, *[1] * (len(weight.shape) - len(scales.shape))]
        if len(counts) == len(weight.shape) and all(counts) and scales.dtype.startswith(("F", "BF")):
            even = [size // count for size, count in zip(weight.shape, counts, strict=True)]
            for tile in [*([[*even[:-2], *self._tile]] if self._tile and len(even) > 1 else []), even]:
                if all(tile) and [-(-size // step) for size, step in zip(weight.shape, tile, strict=True)] == counts:
                    return tile
        raise ValueError(f"the {scales.dtype} scales {list(scales.shape)} do not fit {name}, {list(weight.shape)}")

    def _scaled(self, name: str, scale: str | None, tile: list[int]) -> Tensor:
        weight = self._read(name)
        # Wider weights beside a scale are either FP8's codes after a cast, or the values themselves.
        if scale is None or (weight.itemsize > 1 and not weight.to(torch.float8_e4m3fn).to(weight.dtype).equal(weight)):
            return weight
        scales = self._read(scale).float()
        scales = scales.view(*scales.shape, *[1] * (weight.dim() - scales.dim()))
        for dim, size in enumerate(tile):
            if scales.shape[dim] > 1:
                scales = scales.repeat_interleave(size, dim).narrow(dim, 0, weight.shape[dim])
        return weight.float() * scales

    def _mxfp4(self, name: str) -> Tensor:
        """Repacks MXFP4 codes. The checkpoint pairs neighbours in a byte, and ggml those half a block apart."""
        pairs, exponents = self._read(f"{name}_blocks"), self._read(f"{name}_scales")
        codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
        blocks = torch.cat([exponents.view(torch.uint8).unsqueeze(-1), codes[..., :16] | codes[..., 16:] << 4], -1)
        return GGUFTensor.from_blocks(blocks.flatten(-2), "MXFP4").mT


def _stack(experts: list[list[Callable[[], Tensor]]]) -> Tensor:
    matrices = (torch.cat([read() for read in parts]) for parts in experts)
    first = next(matrices)
    dtype = torch.bfloat16 if len(experts) * first.numel() > _LARGE else torch.float32
    stack = first.new_empty(len(experts), *first.shape, dtype=dtype)
    for place, matrix in zip(stack, itertools.chain([first], matrices), strict=True):
        place.copy_(matrix)
    return stack
