"""Checkpoints in MXFP4 or FP8, as gpt-oss and DeepSeek V3 are published. transformers would hold them all dense."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import accelerate
import torch
from accelerate.hooks import attach_align_device_hook
from safetensors import safe_open
from torch import Tensor, nn
from transformers import GenerationConfig

from torch_gguf.hf.export.side_files import find, read_json
from torch_gguf.tensor import GGUFTensor

_LARGE = 2**30  # weights in a parameter that is read as bfloat16, to halve its memory
_SCALES = ("weight_scale_inv", "weight_scale")  # Both multiply.
_MIXTRAL_NAMES = {
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.w1\.": ".gate_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.w2\.": ".down_proj.",
}
_FOR_ACTIVATIONS = (".input_scale", ".activation_scale", ".k_scale", ".v_scale")


def open_small_floats(
    source: str, model_class: Any, config: Any, quantization: Mapping[str, Any], renames: Mapping[str, str]
) -> tuple[Any, set[str], set[str]]:
    """A model that reads each weight when it is used, the names that the checkpoint lacks, and those left over."""
    if (method := quantization.get("quant_method")) not in ("fp8", "mxfp4"):
        raise ValueError(f"{source} is quantized already, by {method}; convert the dense checkpoint")
    with accelerate.init_empty_weights():
        model = model_class._from_config(config, dtype=torch.float32).eval()
    with contextlib.suppress(OSError):
        model.generation_config = GenerationConfig.from_pretrained(source)
    model.name_or_path, state = source, model.state_dict()
    if any(".mlp.experts." in name for name in state):
        renames = {**renames, **_MIXTRAL_NAMES}
    files = _Files(source, renames, quantization.get("weight_block_size"))

    readers = {name: reader for name in state if (reader := files.reader(name))}
    readers |= {name: readers[tie] for name, tie in model.all_tied_weights_keys.items() if tie in readers}
    for name in readers:
        path, _, attribute = name.rpartition(".")
        like, module = state[name], model.get_submodule(path)
        if f"{name}_blocks" in files.paths:
            blocks = torch.empty(len(like), like.shape[2], like.shape[1] // 32 * 17, dtype=torch.uint8, device="meta")
            setattr(module, attribute, nn.Parameter(GGUFTensor.from_blocks(blocks, "MXFP4").mT, requires_grad=False))
        elif like.numel() > _LARGE:
            setattr(module, attribute, nn.Parameter(like.bfloat16()))
        elif not like.is_meta:  # a buffer
            like.copy_(readers[name]())
    weights = _OnDemand(readers, {name: weight.dtype for name, weight in model.state_dict().items()})
    if not (missing := {name for name, like in state.items() if name not in readers and like.numel()}):
        attach_align_device_hook(model, "cpu", offload=True, weights_map=weights)
    return model, missing, {name for name in files.unread if not name.endswith(_FOR_ACTIVATIONS)}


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

    def __init__(self, source: str, renames: Mapping[str, str], block: list[int] | None) -> None:
        index = read_json(source, "model.safetensors.index.json")
        self.paths: dict[str, tuple[str, str]] = {}  # each one's file, and its name there
        for name in sorted(set(index["weight_map"].values())) if index else ["model.safetensors"]:
            if (path := find(source, name)) is None:
                raise FileNotFoundError(f"{source} lacks {name}")
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    own = key
                    for pattern, replacement in renames.items():
                        own = re.sub(pattern, replacement, own)
                    self.paths[own] = path, key
        self.unread, self._block = set(self.paths), block

    def reader(self, name: str) -> Callable[[], Tensor] | None:
        """The way to a parameter's values, if the checkpoint has them."""
        if f"{name}_blocks" in self.paths:
            self.unread -= {f"{name}_blocks", f"{name}_scales"}
            return functools.partial(self._mxfp4, name)
        if name in self.paths:
            scale = next((each for side in _SCALES if (each := name.removesuffix("weight") + side) in self.paths), None)
            self.unread -= {name, scale}
            return functools.partial(self._scaled, name, scale)
        experts, _, stack = name.rpartition(".")
        parts, found = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,), list[list[Any]]()
        while all(readers := [self._of_expert(f"{experts}.{len(found)}.{part}.weight") for part in parts]):
            found.append(readers)
        return functools.partial(_stack, found) if found else None

    def _of_expert(self, name: str) -> Callable[[], Tensor] | None:
        return self.reader(name) if name in self.paths else None

    def _read(self, name: str) -> Tensor:
        path, key = self.paths[name]
        with safe_open(path, "pt") as file:
            return file.get_tensor(key)

    def _scaled(self, name: str, scale: str | None) -> Tensor:
        weight = self._read(name)
        if scale is None:
            if weight.is_floating_point() and weight.itemsize == 1:
                raise ValueError(f"is {weight.dtype}, but has no scale")
            return weight
        scales = self._read(scale).float()
        if self._block and scales.dim() == 2:  # one for each tile, of which the last may overhang
            for dim, size in enumerate(self._block):
                scales = scales.repeat_interleave(size, dim).narrow(dim, 0, weight.shape[dim])
        return weight.float() * (scales.view(-1, 1) if scales.dim() == 1 else scales)

    def _mxfp4(self, name: str) -> Tensor:
        """The checkpoint pairs neighbouring codes in a byte, and ggml those that are half a block apart."""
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
