"""Trains a checkpointed layer on a long batch in pieces, so that its activations do not grow with the batch.

A piece is a few rows, or a run of one row's tokens. Each piece is checkpointed instead of the whole layer, so the layer
still runs only twice. What later pieces need, such as keys and values, is computed a third time, since keeping it could
take more memory than the checkpoint itself.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.utils.output_capturing import _active_collector

from torch_gguf.hf.fused.past import ATTENTION, CONVOLUTION, DELTA_RULE, NeedsWhole, Past
from torch_gguf.nn.recomputing import Conditions

TOKENS = 1024  # in a piece. With fewer, each expert gets too few for the fast kernels.

# transformers' modules whose layers mix tokens only in the operators of `Past`, and count no positions of their own.
FAMILIES = frozenset({
    "cohere", "cohere2", "deepseek_v2", "deepseek_v3", "gemma", "gemma2", "gemma3", "glm4", "glm4_moe", "gpt_oss",
    "granite", "granitemoe", "granitemoeshared", "llama", "minimax_m2", "ministral", "ministral3", "mistral", "mixtral",
    "nemotron", "olmo2", "olmo3", "olmoe", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_5", "qwen3_5_moe",
    "qwen3_moe", "qwen3_next", "seed_oss", "smollm3", "stablelm", "starcoder2",
})  # fmt: skip
_BY_TOKEN = "position_embeddings", "position_ids", "attention_mask"
_MIXERS = {ATTENTION}, {CONVOLUTION, DELTA_RULE}  # With any other set, a part of the layer was not fused.


def is_known_layer(stock: type) -> bool:
    return stock.__module__.split(".")[2] in FAMILIES


def is_long(stock: type, x: Tensor) -> bool:
    """Whether a batch is long enough to run in pieces, in a layer of a family that allows it."""
    return x.dim() == 3 and x.shape[0] * x.shape[1] > 2 * TOKENS and is_known_layer(stock)


def in_pieces(stock: Any, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor | None:
    """Computes `run(*args, **kwargs)`, the forward of a `stock` layer, piece by piece. None if it cannot be cut."""
    arguments = dict(zip(list(inspect.signature(stock.forward).parameters)[1:], args, strict=False)) | kwargs
    x = arguments.pop("hidden_states")
    (batch, length, _), outputs = x.shape, []
    row_runs, token_runs = _runs(batch, max(1, TOKENS // length)), _runs(length, TOKENS)
    if not all(_can_cut(name, value, x, token_runs) for name, value in arguments.items()):
        return None

    def piece(rows: slice, tokens: slice, hidden: Tensor) -> Callable[[], Tensor]:
        own = {name: _cut(arguments[name], rows, tokens) for name in _BY_TOKEN if name in arguments}
        return partial(run, hidden, **arguments | own)

    router_logits = (_active_collector.get() or {}).get("router_logits", [])
    known = len(router_logits)
    try:
        for rows, whole in zip(row_runs, _split(x, row_runs, 0), strict=True):
            outputs += _Sequence(list(map(partial(piece, rows), token_runs, _split(whole, token_runs, 1)))).outputs()
    except NeedsWhole:
        del router_logits[known:]
        return None
    if router_logits[known:]:  # transformers expects one entry for the layer.
        router_logits[known:] = [torch.cat(router_logits[known:])]
    return torch.cat([each.flatten(0, 1) for each in outputs]).view(x.shape)


class _Sequence:
    """Runs the consecutive pieces of some rows, each under its own checkpoint."""

    def __init__(self, pieces: list[Callable[[], Tensor]]) -> None:
        self._pieces = pieces
        self._conditions: list[Conditions] = []  # under which each piece first ran
        self._pasts: list[Past] = []  # of the first pieces

    def outputs(self) -> list[Tensor]:
        try:
            return [checkpoint(self._run, index, use_reentrant=False) for index in range(len(self._pieces))]
        finally:
            self._pasts.clear()

    def _run(self, index: int) -> Tensor:
        if index < len(self._conditions):
            return self._repeat(index)
        self._conditions.append(Conditions(torch.device("cpu")))
        with Past(self._pasts) as past:
            out = self._pieces[index]()
        if past.left.keys() not in _MIXERS or not isinstance(out, Tensor):
            raise NeedsWhole
        self._pasts.append(past)
        return out

    def _repeat(self, index: int) -> Tensor:
        """Recomputes a piece for the backward pass, which goes from the last piece to the first.

        The last piece recomputes the `Past` of all earlier ones, and each piece then drops one.
        """
        for earlier in range(len(self._pasts), index):
            with self._conditions[earlier].restored(), torch.no_grad(), Past(self._pasts, stops_early=True) as past:
                self._pieces[earlier]()
            self._pasts.append(past)
        past = Past(self._pasts[:index])
        del self._pasts[max(index - 1, 0) :]
        with past:
            out = self._pieces[index]()
        return out


def _runs(length: int, most: int) -> list[slice]:
    count = -(-length // most)
    return [slice(length * index // count, length * (index + 1) // count) for index in range(count)]


def _split(x: Tensor, runs: list[slice], dim: int) -> Sequence[Tensor]:
    return x.split([run.stop - run.start for run in runs], dim)  # A slice's gradient would be as large as `x`.


def _can_cut(name: str, value: Any, x: Tensor, token_runs: list[slice]) -> bool:
    if isinstance(value, tuple):
        return name in _BY_TOKEN and all(_can_cut(name, each, x, token_runs) for each in value)
    if not isinstance(value, Tensor):
        return value is None or isinstance(value, int | float | str)
    if name not in _BY_TOKEN:
        return not value.dim()
    if value.dim() < 2 or len(value) not in (1, len(x)) or value.requires_grad:
        return False
    if value.dim() < 4:
        return value.shape[1] == x.shape[1]
    hidden = False if value.dtype == torch.bool else torch.finfo(value.dtype).min
    is_square = value.shape[2] == value.shape[3] == x.shape[1]
    return is_square and not any(value[:, :, run, run.stop :].amax() > hidden for run in token_runs[:-1])


def _cut(value: Any, rows: slice, tokens: slice) -> Any:
    if isinstance(value, tuple):
        return tuple(_cut(each, rows, tokens) for each in value)
    if value is None:
        return None
    value = value[rows] if len(value) > 1 else value
    return value[:, :, tokens, : tokens.stop] if value.dim() == 4 else value[:, tokens]
