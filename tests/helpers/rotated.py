"""Rotated files, made with whole Hadamard matrices rather than with our operator."""

import functools
import re

import torch

import torch_gguf as tg

_ROTATABLE = re.compile(
    r"(output|.*\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down|gate_up)(_exps|_shexp)?|ssm_out))\.weight"
)
_HEAD_COUNTS = "group_count", "time_step_rank"


@functools.cache
def _matrix(size):
    half = _matrix(size // 2) if size > 1 else None
    return torch.ones(1, 1).double() if half is None else torch.kron(torch.tensor([[1, 1], [1, -1]]), half) / 2**0.5


def random_signs(width):
    return torch.randint(2, (width,), generator=torch.Generator().manual_seed(width)) * 2.0 - 1


def by_matrix(x, signs, block, inverse=False):
    """The `hadamard` operator, in float64."""
    before, after = (1, 1) if signs is None else (1, signs) if inverse else (signs, 1)
    return ((x.double() * before).unflatten(-1, (-1, block)) @ _matrix(block)).flatten(-2) * after


def rotated_file(path, block=32, signs=True, embedding=False, grouped=False, only=".", format=None):
    """The rotated twin of a file, beside it, and a dense file that is not rotated and holds the twin's true values.

    `only` is a pattern for the names to rotate. With `grouped`, the columns of `ssm_out` keep transformers' order.
    """
    tensors, metadata = tg.load_file(path), tg.GGUFFile(path).metadata
    names = [name for name in tensors if _ROTATABLE.fullmatch(name) and re.search(only, name)]
    true, widths = dict(tensors), {}
    for name in names + ["token_embd.weight"] * embedding:
        values = tensors[name].dequantize() if isinstance(tensors[name], tg.GGUFTensor) else tensors[name]
        order = torch.arange(width := values.shape[-1])
        if grouped and "ssm_out" in name:
            keys, heads = (metadata[f"{metadata['general.architecture']}.ssm.{key}"] for key in _HEAD_COUNTS)
            order = order.view(heads // keys, keys, -1).transpose(0, 1).flatten()
        flips = widths.setdefault(width, random_signs(width)) if signs else None
        stored = by_matrix(values[..., order], flips, block).float()
        tensors[name] = tg.quantize(stored, format) if format else stored
        stored = tensors[name].dequantize() if format else stored
        true[name] = by_matrix(stored, flips, block, inverse=True).float()[..., order.argsort()]

    is_tied = embedding and "output.weight" not in tensors
    keys = {"version": 1 + is_tied, "block_size": block, "weight_names": names, "axis": "input-last-dimension"}
    keys |= {"transform": "normalized-sylvester-walsh-hadamard", "sign_mode": "explicit" if signs else "identity"}
    keys |= {"sign_widths": [*widths], "sign_values": torch.cat([*widths.values()]).int().tolist()} if signs else {}
    keys |= {"inverse_weight_names": ["token_embd.weight"]} if embedding else {}
    keys |= {key: True for key, is_so in [("tied_output", is_tied), ("gdn_v_grouped", grouped)] if is_so}
    paths = path.with_name("rotated.gguf"), path.with_name("true.gguf")
    tg.save_file(tensors, paths[0], metadata | {f"prism.hadamard.{key}": value for key, value in keys.items()})
    tg.save_file(true, paths[1], metadata)
    return paths
