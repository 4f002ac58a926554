"""Sums each matrix's inputs and output gradients into the two factors of its curvature."""

import torch
from torch import Tensor, nn

from torch_gguf.hf.calibration.matmul_hooks import Matrix
from torch_gguf.hf.calibration.squares import add_product, add_square
from torch_gguf.quantization.curvature import Curvature

SLICE = 2**19  # values of a vocabulary's width that are worked on at once, and so stay in the cache
# Rows make up for each other most in narrow outputs, and their sums grow with the square of the width.
_WIDEST_OUTPUT = 6144
_MASSIVE = 10  # times the median norm


class CurvatureSums:
    """The curvatures of one stage, while they are summed. Only the lower triangles are right until they are taken.

    In the Fisher information a token counts as `(|x| |g|)^2`, and a few tokens outweigh all others. In the square
    sums it counts as the root of that, which holds far better on other texts. They are then scaled to the true total.
    """

    def __init__(self, tokens: int) -> None:
        self._tokens = tokens
        self._sums: dict[str, Curvature] = {}
        self._totals: dict[str, Tensor] = {}  # of the tokens' true weights, for each expert that has columns
        self._counts: dict[str, Tensor] = {}  # of each expert's tokens

    def add(self, matrix: Matrix, x: Tensor, grad: Tensor, experts: Tensor | None) -> None:
        """Adds one chunk's inputs and output gradients. It is an `Observer` for `hooked_matmuls`."""
        if matrix.name not in self._sums:
            self._sums[matrix.name] = _zeros(matrix, grad)
        columns, rows = self._sums[matrix.name]
        if matrix.rows is not None:
            grad = grad[:, matrix.rows]
        sizes = torch.linalg.vector_norm(grad, dim=1, keepdim=True)
        lengths = torch.linalg.vector_norm(x, dim=1, keepdim=True) if x.is_floating_point() else torch.ones_like(sizes)
        weights = (roots := sizes * lengths).square().flatten()
        totals = self._totals.setdefault(matrix.name, columns.new_zeros(columns.shape[:-2]))
        of_inputs, of_gradients = ((a / b).where(roots != 0, 0) for a, b in [(sizes, lengths), (lengths, sizes)])
        if not x.is_floating_point():  # An embedding's row is its output, so the gradient takes the input's place.
            add_square(columns, grad * of_gradients.sqrt())
            rows.index_add_(0, x, weights)
            totals += weights.sum()
            return

        if matrix.name.endswith(".attn_v.weight"):
            totals += _add_pairs_of_tokens(columns, x, grad, weights.sum())
        else:
            inputs = x * (of_inputs * _for_sinks(roots, lengths, experts is None)).sqrt()
            totals += self._add_inputs(matrix.name, inputs, weights, experts)
        if experts is not None:
            rows.view(-1, grad.shape[1]).index_add_(0, experts, (grad * lengths).square_())
        elif rows.dim() == 2:
            add_square(rows, grad * of_gradients.sqrt())
        else:
            step = max(1, SLICE // len(rows))
            for own, squares in zip(grad.split(step), lengths.flatten().square().split(step), strict=True):
                rows.addmv_(own.square().T, squares)

    def _add_inputs(self, name: str, inputs: Tensor, weights: Tensor, experts: Tensor | None) -> Tensor:
        """Adds the inputs' square to the columns, or to each expert's. Returns the total of their `weights`."""
        columns = self._sums[name].columns
        if experts is None or columns.dim() == 2:
            add_square(columns, inputs)
            return weights.sum()
        self._counts[name] = experts.bincount(minlength=len(columns)) + self._counts.get(name, 0)
        for expert in experts.unique().tolist():
            add_square(columns[expert], inputs[experts == expert])
        return experts.bincount(weights, len(columns))

    def take(self) -> dict[str, Curvature]:
        """Returns the finished curvatures, and starts the next stage's."""
        sums, self._sums = self._sums, {}
        for name, curvature in sums.items():
            if (counts := self._counts.pop(name, None)) is not None:
                _distrust(curvature.columns, counts)
            totals = self._totals.pop(name)
            for each in curvature:
                if each.dim() > 1:
                    traces = each.diagonal(0, -2, -1).sum(-1)
                    each.mul_((totals / traces).where(traces != 0, 0)[..., None, None])
                if not each.div_(self._tokens).isfinite().all():
                    raise ValueError(f"the input of {name}, or its gradient, holds NaN or infinity")
        return sums


def _add_pairs_of_tokens(columns: Tensor, x: Tensor, grad: Tensor, weight: Tensor) -> Tensor:
    """Adds the square of a chunk's whole gradient, over the root of its tokens' `weight`. Returns its own weight.

    It serves attention's `V`. Attention averages values, so errors that many tokens share make up half of their cost,
    and a sum over single tokens misses those.
    """
    paired = (grad @ grad.T) @ x
    add_product(columns, x, paired * weight.rsqrt().nan_to_num(posinf=0))
    return (x * paired).sum()


def _for_sinks(roots: Tensor, lengths: Tensor, is_in_order: bool) -> Tensor:
    """Factors that give attention sinks their true weight back: a chunk's first token, and those with massive inputs.

    They weigh much in every text, and not by chance.
    """
    is_sink = lengths > _MASSIVE * lengths.median()
    is_sink[:1] |= is_in_order
    others = roots.where(~is_sink, 0)
    factors = (roots * others.sum() / others.square().sum()).nan_to_num(1, 1).clamp_min(1)
    return factors.where(is_sink, 1)


def has_row_correlations(name: str, rows: int) -> bool:
    """Whether the correlations between a matrix's rows are measured. Using a gate's would save under 1% of its loss."""
    is_table = name in ("token_embd.weight", "output.weight")
    return not is_table and not name.endswith(".ffn_gate.weight") and rows <= _WIDEST_OUTPUT


def _zeros(matrix: Matrix, like: Tensor) -> Curvature:
    *experts, rows, columns = (matrix.weight.mT if matrix.weight._encoding.transposed else matrix.weight).shape
    if experts:  # Gate and up read the hidden states, which look much alike to all experts.
        own = experts if matrix.attribute == "down_proj" else []
        return Curvature(like.new_zeros(*own, columns, columns), like.new_zeros(experts[0] * rows))
    is_diagonal = isinstance(matrix.module, nn.Embedding) or not has_row_correlations(matrix.name, rows)
    return Curvature(like.new_zeros(columns, columns), like.new_zeros([rows] if is_diagonal else [rows, rows]))


def _distrust(sums: Tensor, counts: Tensor) -> None:
    """Fades the correlations of an expert that had few tokens for its width, since those are mostly chance."""
    diagonal = sums.diagonal(0, 1, 2).clone()
    sums.mul_((counts / (counts + sums.shape[-1])).view(-1, 1, 1)).diagonal(0, 1, 2).copy_(diagonal)
