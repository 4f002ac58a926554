"""The CPU back end: the kernels in `csrc`, with torch's GEMM for the exact matmul of many tokens."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from torch_gguf.backends import Layer, extension, native_layers, panels
from torch_gguf.backends.allocation import new_gradient, new_output
from torch_gguf.backends.extension import kernels, run
from torch_gguf.formats import Format, codebook
from torch_gguf.internals.of_torch import may_use_amx

# The most tokens for which the kernels' own float32 matmul is used.
EXACT_TOKENS = 32

_loaded_formats: dict[str, object] = {}


def unavailable_reason() -> str | None:
    """Why this back end cannot run, or None if it can."""
    return extension.unavailable_reason


def instruction_set() -> str:
    """The set that `TORCH_GGUF_ISA` names, or else the fastest. Every call into the kernels reads the variable."""
    return kernels.instruction_set()


def instruction_sets() -> tuple[str, ...]:
    """The sets that this processor can run, the fastest last."""
    return kernels.instruction_sets()


def _loaded(format: Format) -> object:
    """The format as the kernels take it."""
    if (loaded := _loaded_formats.get(format.name)) is None:
        table = codebook(format)
        loaded = kernels.load_format(format.name, b"" if table is None else table.tobytes())
        loaded = _loaded_formats.setdefault(format.name, loaded)
    return loaded


def dequantize(blocks: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    out = new_output(blocks, (blocks.shape[0], format.columns(blocks.shape[1])), dtype)
    run("dequantize", _loaded(format), blocks, out)
    return out


def encode(values: Tensor, format: Format, importance: Tensor | None) -> Tensor:
    """Packs contiguous float32 rows that are in the format's range, given contiguous float32 `[columns]` or None."""
    blocks = values.new_empty(len(values), format.row_bytes(values.shape[1]), dtype=torch.uint8)
    run("encode", _loaded(format), blocks, values, importance)
    return blocks


def gather(blocks: Tensor, ids: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    out = blocks.new_empty(ids.numel(), format.columns(blocks.shape[1]), dtype=dtype)
    run("gather", _loaded(format), blocks, ids, out)
    return out


def linear(x: Tensor, blocks: Tensor, bias: Tensor | None, format: Format, fast: bool) -> Tensor:
    if not fast and x.numel() > EXACT_TOKENS * x.shape[-1]:
        return panels.linear(dequantize, x, blocks, bias, format)
    return linears(x, [(blocks, bias, format)], fast)[0]


def linears(x: Tensor, layers: Sequence[Layer], fast: bool) -> list[Tensor]:
    """`linear` for the blocks, bias and format of each layer, in one call that rounds `x` once."""
    *leading, _ = x.shape
    if len(leading) > 3:
        return [out.unflatten(0, leading) for out in linears(x.flatten(0, -2), layers, fast)]
    outputs, arguments = [], list[object]()
    for blocks, bias, format in layers:
        outputs.append(out := new_output(x, (*leading, blocks.shape[0])))
        arguments += _loaded(format), blocks, out, bias
    run("linear", x, fast, *arguments)
    return outputs


def gated_linear(x: Tensor, gate: Layer, up: Layer, activation: str) -> Tensor:
    """The fast `activation(gate(x)) * up(x)`."""
    opened, passed = linears(x, (gate, up), True)
    if opened.shape != passed.shape:
        raise ValueError("the gate and the up projection differ in width")
    return native_layers.gated(opened, passed, activation)


def linear_backward(grad: Tensor, blocks: Tensor, format: Format, fast: bool) -> Tensor:
    if not fast or (grad.dtype == torch.bfloat16 and _has_amx()):
        return panels.linear_backward(dequantize, grad, blocks, format)
    out = new_gradient(grad, (len(grad), format.columns(blocks.shape[1])))
    run("linear_backward", grad, _loaded(format), blocks, out)
    return out


def experts(x: Tensor, blocks: Tensor, ids: Tensor, format: Format, fast: bool) -> Tensor:
    if not fast and ids.numel() > EXACT_TOKENS * len(blocks):
        return panels.by_expert(partial(linear, bias=None, format=format, fast=False), x, blocks, ids)
    out = new_output(x, (*ids.shape, blocks.shape[1]))
    run("experts", x, fast, ids, _loaded(format), blocks, out, None)
    return out


def experts_backward(grad: Tensor, blocks: Tensor, ids: Tensor, format: Format, fast: bool) -> Tensor:
    return panels.by_expert(partial(linear_backward, format=format, fast=fast), grad, blocks, ids)


def _has_amx() -> bool:
    """Whether torch's bfloat16 GEMM runs on Intel's matrix units, which outrun the int8 kernels."""
    return instruction_set() == "avx512" and may_use_amx()
