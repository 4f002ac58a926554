"""Embeddings that are too large to unpack, though the file holds them with a per-tensor scale, or in FP8."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_gguf.nn.assembled import Assembled, ScaledMatrix
from torch_gguf.pickling import PickledByKey
from torch_gguf.tensor.fallback import DeferredView

FP8 = torch.float8_e4m3fn


class ScaledRows(ScaledMatrix):
    """Looks up the rows of a packed matrix, and multiplies them by its scale."""

    def forward(self, x: Tensor) -> Tensor:
        if self.weight_scale is None:
            return F.embedding(x, self.weight)
        wide = self.weight.to(torch.promote_types(self.weight.dtype, torch.float32))
        return (F.embedding(x, wide) * self.weight_scale.view(torch.float32)).to(self.weight.dtype)


class Fp8Rows(PickledByKey, nn.Module):
    """Looks up the rows of an FP8 matrix. It is held as bytes, which no cast of the model widens."""

    weight: Tensor
    levels: Tensor

    def __init__(self, weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        levels = torch.arange(256, dtype=torch.uint8, device="cpu").view(FP8).float()
        self.register_buffer("weight", weight.view(torch.uint8))
        self.register_buffer("weight_scale", None if scale is None else scale.float().view(torch.int32))
        self.register_buffer("levels", (levels if scale is None else levels * scale).to(dtype))

    def forward(self, x: Tensor) -> Tensor:
        return self.levels[F.embedding(x, self.weight).long()]


class AssembledEmbedding(Assembled, nn.Embedding):  # type: ignore[override]
    """An `nn.Embedding` whose one part looks the rows up."""

    _stock = nn.Embedding

    def __init__(self, part: ScaledRows | Fp8Rows, padding_idx: int | None) -> None:
        nn.Module.__init__(self)
        (self.num_embeddings, self.embedding_dim), self.padding_idx = part.weight.shape, padding_idx
        self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse = None, 2.0, False, False
        self._take([part], None, None)

    def forward(self, input: Tensor) -> Tensor:
        return self.parts[0](input)


class Fp8Embedding(AssembledEmbedding):
    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return DeferredView(self._dequantize, self.parts[0].weight.shape, self.parts[0].levels)

    def _part_values(self, part: nn.Module) -> Tensor:
        return part(torch.arange(self.num_embeddings, device=self.weight.device))
