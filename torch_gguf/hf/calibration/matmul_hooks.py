"""Reports the input and the output gradient of each matmul with a packed weight, which gets no gradient itself."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from torch_gguf.hf.architectures.aliases import as_saved
from torch_gguf.hf.architectures.table import reorders_rows
from torch_gguf.hf.architectures.transforms import Cut, Reordered
from torch_gguf.hf.loading.parameters import plan
from torch_gguf.hf.source_file import source_file_of
from torch_gguf.nn.assembled import Assembled, held_weight
from torch_gguf.nn.experts import STACKS, PackedExperts
from torch_gguf.nn.rotated import RotatedExperts
from torch_gguf.tensor import GGUFTensor


class Matrix(NamedTuple):
    """One use of a packed weight."""

    name: str  # in the file
    module: Any
    attribute: str = "weight"
    rows: Tensor | None = None  # the module's row for each of the file's, if they differ

    @property
    def weight(self) -> GGUFTensor:
        return getattr(self.module, self.attribute)


# Is given the inputs `[tokens, columns]`, the gradient `[tokens, rows]` of the outputs, and for a stack each token's
# expert. An embedding's inputs are ids, and its gradient is `[tokens, columns]`.
Observer = Callable[[Matrix, Tensor, Tensor, Tensor | None], None]


def matrices_of(model: Any) -> list[Matrix]:
    """The packed weights of a loaded model that a module multiplies by, or looks rows up in."""
    found, config, head = [], model.config.get_text_config(), model.get_output_embeddings()
    layouts = plan(as_saved(model)[0], model.config, source_file_of(model).names).layouts
    for parameter, layout in layouts.items():
        path, _, attribute = parameter.rpartition(".")
        module = model.get_submodule(path)
        if isinstance(module, PackedExperts) and attribute.endswith("_proj"):
            found += [Matrix(name, module, STACKS[name.split(".")[-2]]) for name in layout.names]
        elif attribute != "weight" or type(layout.cut) is not Cut:
            continue
        elif isinstance(module, nn.Linear | nn.Embedding | Conv1D):
            order = None
            for transform in filter(reorders_rows, layout.transforms if getattr(module, "rows", None) is None else ()):
                assert isinstance(transform, Reordered)
                order = transform.file_order(len(module.weight), config)
            parts = module.parts if isinstance(module, Assembled) else [module]
            found += [Matrix(name, part, rows=order) for name, part in zip(layout.names, parts, strict=False)]
    is_tied, head = held_weight(head) is held_weight(model.get_input_embeddings()), getattr(head, "parts", [head])[0]
    if is_tied and not any(matrix.module is head for matrix in found):
        found.append(Matrix("token_embd.weight", head))
    return [matrix for matrix in found if isinstance(matrix.weight, GGUFTensor)]


def layers_of(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, GradientCheckpointingLayer):
        return [module]
    return [layer for child in module.children() for layer in layers_of(child)]


@contextlib.contextmanager
def hooked_matmuls(matrices: list[Matrix], observe: Observer) -> Iterator[None]:
    """Within it, a backward pass calls `observe` for each product with one of `matrices`."""

    def tap(matrix: Matrix, out: Tensor, x: Tensor, ids: Tensor | None = None) -> Tensor:
        if not torch.is_grad_enabled():
            return out
        return _Tap.apply(out if out.requires_grad else out.detach().requires_grad_(), x, ids, matrix, observe)

    def after_forward(matrix: Matrix, module: nn.Module, inputs: tuple[Tensor, ...], out: Tensor) -> Tensor:
        is_grouped = isinstance(module, nn.Linear) and out.shape[-1] != module.out_features  # as DeepSeek V4 has one
        return out if is_grouped else tap(matrix, out, inputs[0])

    def project(matrix: Matrix, stock: Callable[..., Tensor], stack: str, x: Tensor, ids: Tensor) -> Tensor:
        out = stock(stack, x, ids)
        if stack != matrix.attribute:
            return out
        hadamard = matrix.module.hadamard_of(stack) if isinstance(matrix.module, RotatedExperts) else None
        return tap(matrix, out, hadamard(x.detach()) if hadamard else x, ids)

    with contextlib.ExitStack() as hooks:
        for matrix in matrices:
            if isinstance(module := matrix.module, PackedExperts):
                vars(module)["_project"] = functools.partial(project, matrix, module._project)
                hooks.callback(vars(module).pop, "_project", None)
            else:
                hooks.enter_context(module.register_forward_hook(functools.partial(after_forward, matrix)))
        yield


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, x: Tensor, ids: Tensor | None, matrix: Matrix, observe: Observer) -> Tensor:
        ctx.save_for_backward(x, ids)
        ctx.observe = functools.partial(observe, matrix)
        ctx.scale = getattr(matrix.module, "embed_scale", 1)  # Gemma's embedding scales its own output.
        return out.clone()  # which the model may write to

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, ids = ctx.saved_tensors
        rows = grad.flatten(0, -2).float()
        if x.is_floating_point():
            x = x.expand(*grad.shape[:-1], -1).flatten(0, -2).float()
            ctx.observe(x, rows, None if ids is None else ids.flatten())
        else:
            ctx.observe(x.flatten().to(grad.device), rows * ctx.scale, None)
        return grad, None, None, None, None
