"""The loss of a causal model, without the float32 copies of all its logits that the stock one makes and keeps."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from torch_gguf.hf.fused.logits import Head, Logits, LogitsGradient
from torch_gguf.hf.fused.probing import agrees, sample
from torch_gguf.ops.layers import cross_entropy, fits_kernels
from torch_gguf.pickling import PickledByKey


def fuse_loss(model: nn.Module) -> None:
    if (
        LOSS_MAPPING.get(getattr(model, "loss_type", "")) is not ForCausalLMLoss
        or model.loss_function is not ForCausalLMLoss
    ):
        return
    with torch.device("cpu"):
        loss, arguments = CausalLoss(), (sample(2, 3, 8), torch.tensor([[1, 2, 3], [4, -100, 5]]), 8)
        if agrees(lambda: ForCausalLMLoss(*arguments), loss(*arguments)):
            model.loss_function = loss  # type: ignore[assignment]


class CausalLoss(PickledByKey):
    """Computes transformers' `ForCausalLMLoss`, from the same arguments, in less memory."""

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
        is_deferred = isinstance(logits, Logits) and not logits.is_computed and logits.shape[-1] == vocab_size
        fits = is_deferred or (type(logits) is Tensor and fits_kernels(logits))
        fits = fits and targets.dtype == torch.int64 and targets.numel() * vocab_size == logits.numel()
        if not fits or torch.compiler.is_compiling():
            return ForCausalLMLoss(
                logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **options
            )
        targets = targets.reshape(-1).to(logits.device)
        if is_deferred:
            total = _InChunks.apply(logits, targets, ignore_index, torch.is_grad_enabled()).sum()
        else:
            total = cross_entropy(logits.reshape(-1, vocab_size), targets, ignore_index).sum()
        count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
        return total / torch.as_tensor(count, device=logits.device)


class ChunkedLoss:
    """Computes each token's cross-entropy from a head, a chunk at a time. Tokens that are `ignored` cost nothing.

    Under a frozen head, a token's loss depends on its own hidden state alone. So with `is_trained` that gradient is
    taken while the chunk's logits are at hand, and the backward pass only scales it.

    Args:
        observe: is shown each chunk's token indices and logits.
    """

    def __init__(
        self,
        head: Head,
        targets: Tensor,
        ignored: int,
        is_trained: bool,
        observe: Callable[[Tensor, Tensor], None] = lambda tokens, logits: None,
    ) -> None:
        self._targets, self._ignored = targets, ignored
        self._tokens = None if targets.is_meta else (targets != ignored).nonzero()[:, 0]
        self._to_hidden: Tensor | None = None
        losses = targets.new_zeros(len(targets), dtype=torch.promote_types(head.inputs[0].dtype, torch.float32))

        def score(tokens: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
            found = self._of_chunk(tokens, logits)
            losses[tokens.to(losses.device)] = found.detach().to(losses.dtype)
            observe(tokens, logits.detach())
            return found, torch.ones_like(found)

        with torch.no_grad():
            if is_trained and head.has_one_gradient():
                self._to_hidden = head.pull_back(score, self._tokens)[0]
            else:
                for tokens in head.chunks(self._tokens):
                    score(tokens, head.of_tokens(tokens).logits())
        self.losses = losses

    def gradients(self, head: Head, grad: Tensor) -> list[Tensor | None]:
        """Returns the gradients of the head's tensors, given that of the losses."""
        if self._to_hidden is None or torch.is_grad_enabled():
            return head.pull_back(
                lambda tokens, logits: (self._of_chunk(tokens, logits), grad[tokens.to(grad.device)]), self._tokens
            )
        to_hidden, self._to_hidden = self._to_hidden, None  # A second backward pass computes it again.
        return [to_hidden.mul_(grad.to(to_hidden.device)[:, None]), *[None] * (len(head.tensors()) - 1)]

    def _of_chunk(self, tokens: Tensor, logits: Tensor) -> Tensor:
        return cross_entropy(logits, self._targets[tokens.to(logits.device)], self._ignored)


class _InChunks(torch.autograd.Function):
    """The chunked loss as an autograd function of the logits, so that hooks and other losses on them still work."""

    @staticmethod
    def forward(ctx: Any, logits: Logits, targets: Tensor, ignored: int, is_grad_enabled: bool) -> Tensor:
        ctx.loss = ChunkedLoss(logits.head, targets, ignored, is_grad_enabled and logits.requires_grad)
        ctx.shape, ctx.labels = logits.shape, (targets, ignored)
        logits.head.save(ctx)
        ctx.sample = torch.empty(0, dtype=logits.dtype, device=logits.device)
        return ctx.loss.losses.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        loss, head, shape, (targets, ignored) = ctx.loss, Head.saved(ctx), ctx.shape, ctx.labels

        def whole() -> Tensor:
            logits, is_scored = head.logits(), (targets != ignored)[:, None]
            errors = logits.softmax(1, grads[0].dtype).scatter_add(
                1, targets[:, None] * is_scored, -is_scored.to(grads[0].dtype)
            )
            return (errors * grads[0][:, None]).where(is_scored, 0).to(logits.dtype).view(shape)

        if torch.is_grad_enabled():  # for a second derivative
            return whole(), None, None, None
        grad = LogitsGradient(whole, shape, ctx.sample)
        grad.of_head = lambda: loss.gradients(head, grads[0])
        return grad, None, None, None
