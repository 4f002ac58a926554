"""Mamba's and Mamba-2's scans on our kernels, with the arguments of transformers' functions for them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils.import_utils import is_mamba_ssm_available

from torch_gguf.backends import reference_layers
from torch_gguf.backends.selection import kernels_for, layer_kernels
from torch_gguf.hf.fused.probing import agrees, sample
from torch_gguf.hf.fused.rebinding import plain
from torch_gguf.ops import dispatch, layers

Scan = Callable[..., Tensor]  # a back end's `selective_scan`


def _steps(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return F.softplus(dt) if softplus else dt


def _finished(out: Tensor, x: Tensor, skip: Tensor | None, gate: Tensor | None) -> Tensor:
    out = out if skip is None else out + x * skip
    return out if gate is None else out * F.silu(gate)


def _step(
    scan: Scan, state: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Any, **given: Any
) -> Any:
    """Mamba's scan for one token. Each channel has its own step and rates, so the kernel takes it as a head."""
    steps = _steps(dt, given.get("dt_bias"), given.get("dt_softplus", False))
    out = scan(x[:, None, :, None], steps[:, None], a, b[:, None, None], c[:, None, None], state[:, :, None])
    return _finished(out[:, 0, :, 0], x, d, given.get("z")).to(x.dtype)


def _prompt(scan: Scan, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **given: Any) -> Any:
    """Mamba's scan over many tokens."""
    steps = _steps(dt.mT, given.get("delta_bias"), given.get("delta_softplus", False))
    state, gate = x.new_zeros((len(x), *a.shape), dtype=torch.float32), given.get("z")
    out = scan(x.mT[..., None], steps, a, b.mT[:, :, None], c.mT[:, :, None], state[:, :, None])
    out = _finished(out[..., 0], x.mT, given.get("D"), gate if gate is None else gate.mT).mT
    return (out, state) if given.get("return_last_state") else out


def _step_2(
    scan: Scan, state: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Any, **given: Any
) -> Any:
    """Mamba-2's scan for one token. None unless its steps and rates are expanded from one for each head."""
    bias = given.get("dt_bias")
    if any(each is not None and each.stride()[dim:] != (0,) * -dim for each, dim in ((dt, -1), (a, -2), (bias, -1))):
        return None
    steps = _steps(dt[..., 0], bias if bias is None else bias[..., 0], given.get("dt_softplus", False))
    out = scan(x[:, None], steps[:, None], a[:, 0, :1], b[:, None], c[:, None], state)
    return _finished(out[:, 0], x, d, given.get("z")).to(x.dtype)


def _prompt_2(scan: Scan, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **given: Any) -> Any:
    """Mamba-2's scan over many tokens."""
    steps = _steps(dt, given.get("dt_bias"), given.get("dt_softplus", False))
    steps, skip, first = steps.clamp(*given.get("dt_limit", (0, None))), given.get("D"), given.get("initial_states")
    shape = len(x), *x.shape[2:], b.shape[-1]
    state = x.new_zeros(shape, dtype=torch.float32) if first is None else first.to(torch.float32, copy=True)
    out = _finished(scan(x, steps, a[:, None], b, c, state), x, skip if skip is None else skip[:, None], None)
    return (out, state) if given.get("return_final_states") else out


def _differentiable_scan(*inputs: Tensor) -> Tensor:
    *others, state = inputs
    out, last = layers.scan(*others, state.clone())
    state.copy_(last)
    return out


def _call(ours: Callable[..., Any], count: int, stock: Any, *args: Tensor, **given: Any) -> Any:
    """Calls `ours` with `count` tensors where a kernel of ours can serve, and otherwise the stock function."""
    tensors = [each for each in (*args, *given.values()) if isinstance(each, Tensor)]
    is_packed = given.get("seq_idx") is not None or given.get("cu_seqlens") is not None
    backend = kernels_for(args[0])
    # mamba_ssm solves many tokens at once on tensor cores, where our kernel takes them in turn.
    if is_packed or not (backend == "native" or (backend == "triton" and not is_mamba_ssm_available())):
        return stock(*args, **given)
    fits = len(args) == count and all(each.numel() for each in tensors) and not dispatch.is_transformed()
    scan = _differentiable_scan if dispatch.is_traced(*tensors) else layer_kernels(backend).selective_scan
    found = ours(scan, *args, **given) if fits else None
    return plain(stock)(*args, **given) if found is None else found  # The wrapper would advise a package for GPUs.


def _small(*shape: int, seed: int) -> Tensor:
    return sample(*shape, seed=seed) / 30


def _probe(ours: Callable[..., Any], inputs: Callable[[], tuple[list[Tensor], dict[str, Any]]], stock: Any) -> bool:
    def results(function: Callable[..., Any]) -> tuple[Tensor, ...]:
        args, given = inputs()
        found = function(*args, **given)
        return found if isinstance(found, tuple) else (found, args[0])

    return agrees(partial(results, stock), *results(partial(ours, reference_layers.selective_scan)))


def _step_inputs() -> tuple[list[Tensor], dict[str, Any]]:
    (x, dt, z), (b, c), (d, bias) = _small(3, 2, 6, seed=1), _small(2, 2, 4, seed=2), _small(2, 6, seed=3)
    state, a = _small(2, 6, 4, seed=4), -_small(6, 4, seed=5).abs()
    return [state, x, dt, a, b, c, d], {"z": z, "dt_bias": bias, "dt_softplus": True}


def _prompt_inputs() -> tuple[list[Tensor], dict[str, Any]]:
    (x, dt, z), (b, c), (d, bias) = _small(3, 2, 6, 3, seed=1), _small(2, 2, 4, 3, seed=2), _small(2, 6, seed=3)
    given = {"D": d, "z": z, "delta_bias": bias, "delta_softplus": True, "return_last_state": True}
    return [x, dt, -_small(6, 4, seed=5).abs(), b, c], given


def _step_2_inputs() -> tuple[list[Tensor], dict[str, Any]]:
    (b, c), (d, bias) = _small(2, 2, 2, 5, seed=2), _small(2, 4, 1, seed=3).expand(-1, -1, 3)
    dt, a = _small(2, 4, 1, seed=6).expand(-1, -1, 3), (-_small(4, 1, 1, seed=5).abs()).expand(-1, 3, 5)
    args = [_small(2, 4, 3, 5, seed=4), _small(2, 4, 3, seed=1), dt, a, b, c, d]
    return args, {"z": None, "dt_bias": bias, "dt_softplus": True}


def _prompt_2_inputs() -> tuple[list[Tensor], dict[str, Any]]:
    (b, c), (d, bias, a) = _small(2, 2, 3, 2, 5, seed=2), _small(3, 4, seed=3)
    given = {"chunk_size": 2, "D": d, "dt_bias": bias, "dt_softplus": True, "dt_limit": (0.4, 1.2)}
    given |= {"initial_states": _small(2, 4, 3, 5, seed=4), "return_final_states": True}
    return [_small(2, 3, 4, 3, seed=1), _small(2, 3, 4, seed=6), -a.abs(), b, c], given


# By the name of transformers' function: what replaces it, and the check that both compute the same.
HELPERS = {
    name: (partial(_call, ours, count), partial(_probe, ours, inputs))
    for name, ours, count, inputs in (
        ("mamba_selective_state_update", _step, 7, _step_inputs),
        ("mamba_selective_scan", _prompt, 5, _prompt_inputs),
        ("mamba2_selective_state_update", _step_2, 7, _step_2_inputs),
        ("mamba2_chunk_scan", _prompt_2, 5, _prompt_2_inputs),
    )
}
