"""A packed matrix whose values are still being learned."""

from torch import Tensor, nn

from torch_gguf.formats import FORMATS
from torch_gguf.hf.calibration.matmul_hooks import Matrix
from torch_gguf.quantization.admm import STEPS, encode_with_admm
from torch_gguf.quantization.curvature import Curvature
from torch_gguf.quantization.encoding import encode
from torch_gguf.tensor.packed import wrap

_Q8_0 = FORMATS["Q8_0"]
_FRESH_WEIGHT = 2  # of the corrections' inputs, over those that the curvature was measured on, which are fewer


class Unrounded:
    """Holds a matrix's values in float32. It is a context manager, which lends the module another weight.

    That is the values in Q8_0, and after `round` in the matrix's own format. Rows are in the file's order.
    """

    def __init__(self, matrix: Matrix, values: Tensor, curvature: Curvature) -> None:
        self.matrix, self._packed = matrix, matrix.weight
        self.values, self.curvature = values, curvature

    def __enter__(self) -> None:
        self.set(self.values)

    def __exit__(self, *exception: object) -> None:
        self.matrix.module.weight = self._packed

    def set(self, values: Tensor) -> None:
        self.values = values
        self._give(encode(values, _Q8_0), _Q8_0.name)

    def round(self, inputs: Tensor) -> Tensor:
        """Quantizes the values to the matrix's own format, and returns the blocks. `inputs` is a sum of `x x^T`."""
        columns, format = self.curvature.columns, self._packed.format
        if (typical := inputs.diagonal().median()) > 0:
            columns.add_(inputs, alpha=float(_FRESH_WEIGHT * columns.diagonal().median() / typical))
        blocks = encode_with_admm(self.values.__getitem__, len(self.values), format, self.curvature, STEPS["max"])
        self._give(blocks, format.name)
        return self.matrix.weight.blocks

    def _give(self, blocks: Tensor, format: str) -> None:
        blocks = blocks if self.matrix.rows is None else blocks[self.matrix.rows.argsort()]
        self.matrix.module.weight = nn.Parameter(wrap(blocks, self._packed._encoding._replace(format=format)), False)
