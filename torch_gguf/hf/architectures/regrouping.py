"""Tensors that some converters fuse or keep apart, regrouped as the tables of the architectures name them."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from torch_gguf.checkpoint.matching import shaped
from torch_gguf.errors import GGUFError

# Each holds the rows of its parts, one after another.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_ONE_EXPERT = re.compile(r"(?P<stem>blk\.\d+\.ffn_(gate|up|down))\.(?P<expert>\d{1,9})\.weight")


def fused_parts(name: str) -> list[str]:
    """Returns the names of the tensors that a fused one replaces, such as Q, K and V for `attn_qkv`."""
    *layer, stem, suffix = name.split(".") if "." in name else ("", name)
    return [".".join([*layer, part, suffix]) for part in _FUSED.get(stem, ())]


def split_fused(tensors: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> dict[str, Tensor]:
    split = dict(tensors)
    for name in tensors.keys() - wanted.keys():
        parts = fused_parts(name)
        if parts and all(part in wanted and part not in tensors for part in parts):
            whole = shaped(name, split.pop(name), torch.cat([wanted[part] for part in parts]))
            split.update(zip(parts, whole.split([len(wanted[part]) for part in parts]), strict=True))
            for side in ("scale", "input_scale") if name.endswith(".weight") else ():
                if (beside := name.removesuffix("weight") + side) in split:
                    split.update(dict.fromkeys(fused_parts(beside), split.pop(beside)))
    return split


def is_one_expert(name: str) -> bool:
    return bool(_ONE_EXPERT.fullmatch(name))


def stack_experts(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Stacks single experts into 3-D tensors.

    The first Mixtral files hold a tensor for each expert. Stacking copies them out of the map.
    """
    stacked, experts = dict(tensors), dict[str, dict[int, Tensor]]()
    for name in tensors:
        if (found := _ONE_EXPERT.fullmatch(name)) and (stack := f"{found['stem']}_exps.weight") not in tensors:
            experts.setdefault(stack, {})[int(found["expert"])] = stacked.pop(name)
    for stack, matrices in experts.items():
        if max(matrices) >= len(matrices) or len({matrix.shape for matrix in matrices.values()}) > 1:
            raise GGUFError(f"some experts of {stack!r} are missing, or differ in shape")
        stacked[stack] = torch.stack([matrices[expert] for expert in range(len(matrices))])
    return stacked
