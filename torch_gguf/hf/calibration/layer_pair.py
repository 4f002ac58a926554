"""Runs a quantized layer beside the original's, and sums their differences for a regression."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torch_gguf import ops
from torch_gguf.hf.calibration.layer_calls import Call, stopping_at
from torch_gguf.hf.calibration.matmul_hooks import Matrix
from torch_gguf.hf.calibration.regression import Sums, sums_of

_HELD_OUT = 20  # One chunk in so many only judges the corrections.


class Layer(NamedTuple):
    """One of a model's layers, with its arguments and hidden states for each chunk."""

    layers: list[nn.Module]
    calls: list[Call]
    state: Callable[[int], Tensor]

    def output(self, chunk: int) -> Tensor:
        return self.calls[chunk].run(self.layers, self.state(chunk))

    def input_of(self, module: nn.Module, chunk: int) -> Tensor:
        seen = list[Tensor]()
        with stopping_at(module, seen.append):
            self.output(chunk)
        return by_token(seen[0])


class LayerPair(NamedTuple):
    """The same layer of the quantized model and of the original.

    Its three `sums` methods take a group of matrices with one input, the first one's original values, and chunks.
    """

    student: Layer
    teacher: Layer
    aim: Callable[[int], Tensor]  # the teacher's output for a chunk
    twins: dict[str, nn.Module]  # the teacher's module for each matrix

    def split(self) -> tuple[range, range]:
        """The chunks to fit on, and those that are held out."""
        count = math.ceil(len(self.student.calls) / _HELD_OUT)
        return range(count, len(self.student.calls)), range(count)

    def held_out_loss(self, metric: Tensor) -> float:
        errors = (self._error(chunk)[0] for chunk in self.split()[1])
        return sum(float((error @ metric).mul_(error).sum()) for error in errors)

    def sums_for_input(self, group: list[Matrix], values: Tensor, chunks: range) -> Sums:
        """Sums for a linear map that brings the group's input nearer to the teacher's."""
        pairs = (self._inputs(group, chunk) for chunk in chunks)
        return sums_of((x / (norms := _norms(x + lack)), lack / norms) for x, lack in pairs)

    def sums_for_states(self, group: list[Matrix], values: Tensor, chunks: range) -> Sums:
        """Sums for a change of a matrix that cancels the errors in its input, and in the layer's input."""

        def sample(chunk: int) -> tuple[Tensor, Tensor]:
            x, lack = self._inputs(group, chunk)
            theirs, ours, aim = (by_token(of(chunk)).to(x) for of in (self.teacher.state, self.student.state, self.aim))
            return x / (norms := _norms(aim)), torch.addmm(theirs - ours, lack, values.T) / norms

        return sums_of(map(sample, chunks))

    def sums_for_output(self, group: list[Matrix], values: Tensor, chunks: range) -> Sums:
        """Sums for a change of the layer's last matrix that cancels the whole layer's error."""
        (matrix,), seen = group, list[Tensor]()

        def sample(chunk: int) -> tuple[Tensor, Tensor]:
            error, norms = self._error(chunk)
            return by_token(seen.pop()) / norms, error

        with matrix.module.register_forward_pre_hook(lambda module, args: seen.append(args[0])):
            sums = sums_of(map(sample, chunks))
        # The change is to the original values, so the matrix's present rounding error is taken out.
        rounding = ops.dequantize(matrix.weight.blocks, matrix.weight.format.name, torch.float32) - values
        sums.products.addmm_(rounding, sums.inputs)
        return sums

    def _error(self, chunk: int) -> tuple[Tensor, Tensor]:
        """Each token's error relative to its hidden state's norm, and that norm. A few tokens have huge ones."""
        out = by_token(self.student.output(chunk))
        aim = self.aim(chunk).to(out).view_as(out)
        return (aim - out) / (norms := _norms(aim)), norms

    def _inputs(self, group: list[Matrix], chunk: int) -> tuple[Tensor, Tensor]:
        """The group's input, and what it lacks of the teacher's."""
        twin = next(self.twins[matrix.name] for matrix in group if matrix.name in self.twins)
        x = self.student.input_of(group[0].module, chunk)
        return x, self.teacher.input_of(twin, chunk).to(x) - x


def by_token(x: Tensor) -> Tensor:
    return x.flatten(0, -2)


def _norms(x: Tensor) -> Tensor:
    return x.norm(dim=1, keepdim=True).clamp_min(1e-20)
