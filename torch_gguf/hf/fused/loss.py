"""The loss of a causal model, without the float32 copies of all its logits that the stock one makes and keeps."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from torch_gguf.hf.fused.probing import agrees, sample
from torch_gguf.ops.layers import cross_entropy, fits_kernels
from torch_gguf.pickling import PickledByKey


def fuse_loss(model: nn.Module) -> None:
    if LOSS_MAPPING.get(getattr(model, "loss_type", "")) is not ForCausalLMLoss or hasattr(model, "_loss_function"):
        return
    with torch.device("cpu"):
        loss, arguments = CausalLoss(), (sample(2, 3, 8), torch.tensor([[1, 2, 3], [4, -100, 5]]), 8)
        if agrees(lambda: ForCausalLMLoss(*arguments), loss(*arguments)):
            model.loss_function = loss  # type: ignore[assignment]


class CausalLoss(PickledByKey):
    """Stands in for transformers' `ForCausalLMLoss`, and takes its arguments."""

    def __call__(
        self,
        logits: Tensor,
        labels: Any,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        targets = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
        fits = fits_kernels(logits) and targets.dtype == torch.int64 and targets.numel() * vocab_size == logits.numel()
        if not fits or torch.compiler.is_compiling():
            return ForCausalLMLoss(
                logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **options
            )
        targets = targets.reshape(-1).to(logits.device)
        total = cross_entropy(logits.reshape(-1, vocab_size), targets, ignore_index).sum()
        count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
        return total / torch.as_tensor(count, device=logits.device)
