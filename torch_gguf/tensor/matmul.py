"""Matmuls, convolutions and embedding lookups with packed weights."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_gguf import ops
from torch_gguf.backends.modes import in_backward_pass, is_autocast
from torch_gguf.backends.panels import by_expert, dense_in_tiles
from torch_gguf.ops.dispatch import is_recording, is_transformed
from torch_gguf.tensor.fallback import Untrainable, refuse_training
from torch_gguf.tensor.packed import GGUFTensor, implements, rows_to_fill_blocks, wrap
from torch_gguf.tensor.visiting import VisitingTensor

aten = torch.ops.aten

_HIGHEST_RANK = 128  # of an adapter's factors, which a GPU copies faster than it launches a matmul for each expert


def autocast(x: Tensor) -> Tensor:
    """Casts `x` to the dtype that autocast would give a matmul with it."""
    if is_autocast(x) and x.dtype != torch.float64 and x.is_floating_point():
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def linear(x: Tensor, weight: GGUFTensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, in the dtype of `x` or of autocast."""
    x = autocast(x)
    if torch.is_grad_enabled() and weight.requires_grad:
        return Untrainable.apply(linear(x, wrap(weight.blocks, weight._encoding), bias), weight)
    format, _, precision, transposed, folded = weight._encoding
    if bias is not None:
        bias = bias.to(x.dtype)
    if type(weight) is VisitingTensor:
        out = weight.applied_to(x, None, lambda x, weight, ids: linear(x, weight))
    elif folded:  # through autograd, which saves the packed weight, to the handler of `mm`
        out = torch.mm(x.reshape(x.shape[:-1].numel(), x.shape[-1]), weight.t()).view(*x.shape[:-1], len(weight))
    elif transposed:
        out = ops.call_transposed_linear(x, weight.blocks, format)
    elif bias is None or bias.shape == weight.blocks.shape[:1]:
        return ops.call_linear(x, weight.blocks, bias, format, precision == "fast")
    else:
        out = ops.call_linear(x, weight.blocks, None, format, precision == "fast")
    return out if bias is None else out + bias


def expert_linear(x: Tensor, stack: Tensor, ids: Tensor) -> Tensor:
    """`out[t, s] = stack[ids[t, s]] @ x[t, s]`, where the slots of a token may share one row of `x`."""
    x = autocast(x)
    if type(stack) is VisitingTensor:
        return stack.applied_to(x, ids, expert_linear)
    if isinstance(stack, GGUFTensor):
        return ops.call_experts(x, stack.blocks, ids, stack._encoding.format, stack._encoding.precision == "fast")
    is_few = ids.numel() <= (0 if x.is_cpu else len(stack))  # then a GPU copies faster than it can wait for the host
    if torch.compiler.is_compiling() or is_recording.get() or _is_fake(x) or is_few:
        # No shape may depend on the ids here. Inductor fuses the copy of the chosen experts away.
        return (stack[ids] * x.unsqueeze(2)).sum(-1, dtype=torch.float32).to(x.dtype)
    if not x.is_cpu and min(stack.shape[1:]) <= _HIGHEST_RANK:
        return dense_in_tiles(x, stack, ids)
    return by_expert(F.linear, x, stack, ids)


def _decoded(weight: GGUFTensor, dtype: torch.dtype) -> Tensor:
    """Dequantizes for one operation with no packed kernel. Autograd is above this, and saves only `weight`."""
    blocks, encoding = weight.blocks, weight._encoding._replace(dtype=dtype)
    if in_backward_pass():
        # A compiler that saw the backward pass repeat the forward's call would keep the first result instead.
        blocks = blocks.view(torch.int8).view(torch.uint8)
    return wrap(blocks.to(weight.device), encoding).dequantize()


def _is_fake(x: Tensor) -> bool:
    """Whether `x` is a tracer's tensor, which names a real device but has no values."""
    return type(x) is not Tensor and x.untyped_storage().device.type == "meta"


def _is_packed_matrix(tensor: Any) -> bool:
    return isinstance(tensor, GGUFTensor) and tensor.dim() == 2


def _is_plain(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and not isinstance(tensor, GGUFTensor)


@implements(F.linear, aten.linear.default)
def _linear(func: Any, input: Tensor, weight: Any, bias: Tensor | None = None) -> Any:
    return linear(input, weight, bias) if _is_packed_matrix(weight) and _is_plain(input) else NotImplemented


# At the aten level, matmul would already have expanded the weight for a batched input.
@implements(torch.matmul, Tensor.matmul, Tensor.__matmul__, aten.matmul.default, aten.mm.default, aten.mv.default)
def _matmul(func: Any, input: Any, other: Any, out: Tensor | None = None) -> Any:
    if is_transformed():  # which would wrap our views of the weight. It leads back here, through `mm`.
        return NotImplemented
    if out is None and _is_packed_matrix(other) and _is_plain(input):
        if other._encoding.folded and func is aten.mm.default:  # the kernels take rows of whole blocks
            return func(input, _decoded(other, input.dtype))
        return linear(input, other.t())
    if out is None and _is_packed_matrix(input) and _is_plain(other):
        return linear(other, input) if other.dim() == 1 else linear(other.mT, input).mT.contiguous()
    return NotImplemented


@implements(torch.bmm, aten.bmm.default)
def _bmm(func: Any, input: Any, mat2: Any, out: Tensor | None = None) -> Any:
    is_stack = isinstance(mat2, GGUFTensor) and mat2.dim() == 3 and mat2._encoding.transposed and not is_transformed()
    if out is None and is_stack and _is_plain(input) and input.dim() == 3 and len(input) == len(mat2) > 0:
        return torch.stack([linear(x, matrix) for x, matrix in zip(input, mat2.mT.unbind(), strict=True)])
    return NotImplemented


@implements(aten.addmm.default)
def _addmm(func: Any, bias: Tensor, left: Any, right: Any, *, beta: float = 1, alpha: float = 1) -> Any:
    if beta == alpha == 1 and _is_packed_matrix(right) and _is_plain(left):
        return linear(left, right.t(), bias)
    product = _matmul(func, left, right)
    if product is NotImplemented:
        return product
    return alpha * product if beta == 0 else alpha * product + beta * bias


# TRL's chunked loss multiplies by slices of the head, into buffers of its own.
@implements(aten.mm.out, aten.addmm.out)
def _into_out(func: Any, *args: Any, out: Tensor, **scales: float) -> Any:
    product = (_matmul if func is aten.mm.out else _addmm)(func, *args, **scales) if _is_plain(out) else NotImplemented
    return product if product is NotImplemented else out.resize_(product.shape).copy_(product)


@implements(aten.addmm_.default)
def _accumulate(func: Any, total: Tensor, *args: Any, **scales: float) -> Any:
    return _into_out(aten.addmm.out, total, *args, out=total, **scales)


@implements(aten.embedding.default)
def _embedding(func: Any, weight: Any, ids: Tensor, *gradient_options: Any) -> Any:
    if not _is_packed_matrix(weight) or weight._encoding.transposed:
        return NotImplemented
    format, dtype, _, _, folded = weight._encoding
    if not folded:
        return ops.embedding(ids, weight.blocks, format, dtype)
    rows = rows_to_fill_blocks(weight.format, folded)
    groups = ops.embedding(ids.flatten() // rows, weight.blocks, format, dtype).unflatten(1, (rows, *folded))
    return groups[torch.arange(ids.numel(), device=ids.device), ids.flatten() % rows].view(*ids.shape, *folded)


@implements(aten.convolution.default)
def _convolution(func: Any, x: Tensor, weight: Any, bias: Tensor | None, *options: Any) -> Any:
    if not (isinstance(weight, GGUFTensor) and _is_plain(x)):
        return NotImplemented
    return func(x, _decoded(weight, x.dtype), None if bias is None else bias.to(x.dtype), *options)


@implements(aten.convolution_backward.default)
def _convolution_backward(func: Any, grad: Tensor, x: Tensor, weight: Any, *options: Any) -> Any:
    if not isinstance(weight, GGUFTensor):
        return NotImplemented
    _, needs_weight, _ = options[-1]
    if needs_weight:
        raise refuse_training()
    return func(grad, x, _decoded(weight, x.dtype), *options)


@implements(F.multi_head_attention_forward)
def _attention(func: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Runs `nn.MultiheadAttention` on contiguous inputs.

    Its projections skip the handler of `linear`, and torch would expand the weight for a strided input.
    """
    contiguous = {id(x): x.contiguous() for x in (query, key, value)}  # it tells self-attention by identity
    return func(*(contiguous[id(x)] for x in (query, key, value)), *args, **kwargs)
