"""A diffusion model's original tensors as the parameters of diffusers' class, through diffusers' own converters.

They rename tensors, and split and join rows, all of which packed tensors do without being unpacked.
"""

import re
from collections.abc import Callable, Collection, Mapping
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_gguf.checkpoint.diffusion.comfy import PREFIX
from torch_gguf.checkpoint.matching import Matched, match, refuse_unmatched, shaped
from torch_gguf.nn.assembled import dense
from torch_gguf.tensor import GGUFTensor


class _Needs(NamedTuple):
    """What a converter expects, or leaves undone."""

    prefix: str = ""  # of the original names
    before: Mapping[str, str] = {}  # patterns in those, and what replaces them
    after: Mapping[str, str] = {}  # the same for its results
    blank: str | None = None  # a tensor by which it counts layers, of which a model may have none


_FLUX = "FluxTransformer2DModel"
_NORMS_AS_SCALES = {r"((query|key)_norm|distilled_guidance_layer\.norms\.\d+)\.weight$": r"\1.scale"}
_NEEDS = {
    _FLUX: _Needs(before=_NORMS_AS_SCALES, blank="single_blocks.0.linear2.weight"),
    "ChromaTransformer2DModel": _Needs(before=_NORMS_AS_SCALES),
    "LTX2VideoTransformer3DModel": _Needs(after={r"prompt_adaln_single\.": "prompt_adaln."}),
    "UNet2DConditionModel": _Needs(prefix=PREFIX),
    "WanTransformer3DModel": _Needs(after={r"^img_emb\.emb_pos$": "condition_embedder.image_embedder.pos_embed"}),
}
_SIDES = re.compile(r"(?P<stem>.*\.)(input_)?scale")


def match_diffusers(module: nn.Module, tensors: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> Matched | None:
    """`match`, for a file that may have the original names. None if the module is of no family of diffusers."""
    if not (family := _family_of(module, tensors, wanted)):
        return None
    renamed = None if wanted.keys() <= tensors.keys() else _converted(family, module, tensors, wanted)
    matched, scales = match(renamed or tensors, wanted)
    for name, tensor in matched.items():
        if isinstance(tensor, GGUFTensor) and not name.endswith("weight"):  # a small table that no matmul takes
            matched[name] = dense(tensor, None, torch.float32)
    return matched, scales


def _converted(
    family: str, module: nn.Module, tensors: Mapping[str, Tensor], wanted: Mapping[str, Tensor]
) -> dict[str, Tensor] | None:
    """The tensors and their per-tensor scales under diffusers' names, or None if their own fit the module as well."""
    sides = {name for name in tensors if (found := _SIDES.fullmatch(name)) and f"{found['stem']}weight" in tensors}
    weights = {name: tensor for name, tensor in tensors.items() if name not in sides}
    # Stand-ins that hold their own number show where each result comes from.
    names = list(weights)
    stand_ins = {
        name: torch.tensor(i, dtype=torch.int32, device="cpu").expand(weights[name].shape)
        for i, name in enumerate(names)
    }
    try:
        numbered, reading = _convert(family, module, stand_ins, wanted)
    except (IndexError, KeyError, RuntimeError, ValueError):  # another family's file
        return None
    sources = {name: names[int(tensor[(0,) * tensor.dim()])] for name, tensor in numbered.items()}
    if len(wanted.keys() & sources.keys()) <= len(wanted.keys() & tensors.keys()):
        return None

    # Errors use the file's names where they can. What a converter takes and drops belongs to another module.
    ignored = getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    used = {
        source for name, source in sources.items() if name in wanted or any(re.search(each, name) for each in ignored)
    }
    dropped = reading.taken - set(sources.values())
    missing = [name for name in wanted if name not in sources]
    refuse_unmatched(missing and (reading.absent or missing), [name for name in names if name not in used | dropped])

    converted = _convert(family, module, weights, wanted)[0]
    renamed = {}
    for name, like in wanted.items():
        renamed[name] = shaped(sources[name], converted[name], like)
        if (scale := sources[name].removesuffix("weight") + "scale") in sides:
            renamed[name.removesuffix("weight") + "scale"] = tensors[scale]
    return renamed


def _family_of(module: nn.Module, tensors: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> str | None:
    """The class of diffusers that the module is, or derives from. A copy of Flux's is known by its names."""
    classes = [each.__name__ for each in type(module).__mro__ if each.__module__.startswith("diffusers.")]
    if (
        "img_in.weight" in tensors
        and "time_text_embed.text_embedder.linear_1.weight" in wanted
        and find_spec("diffusers")
    ):
        classes.append(_FLUX)
    return next((name for name in classes if name in _table()), None)


def _table() -> Mapping[str, Any]:
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    return SINGLE_FILE_LOADABLE_CLASSES


def _convert(
    family: str, module: nn.Module, tensors: Mapping[str, Tensor], own: Collection[str]
) -> tuple[dict[str, Tensor], "_Checkpoint"]:
    needs = _NEEDS.get(family, _Needs())
    checkpoint = _Checkpoint(tensors, lambda name: needs.prefix + _replaced(name, needs.before))
    if needs.blank:
        checkpoint.setdefault(needs.blank, torch.empty(0))
    with _KeepingViews():
        results = _table()[family]["checkpoint_mapping_fn"](checkpoint=checkpoint, config=getattr(module, "config", {}))
    # What it leaves alone keeps its name, as a subclass's own weights need.
    results = {
        name: tensor for name, tensor in tensors.items() if name in own and name not in checkpoint.taken
    } | results
    return {_replaced(name, needs.after): tensor for name, tensor in results.items() if tensor.numel()}, checkpoint


def _replaced(name: str, patterns: Mapping[str, str]) -> str:
    for pattern, new in patterns.items():
        name = re.sub(pattern, new, name)
    return name


class _Checkpoint(dict[str, Tensor]):
    """What a converter takes its tensors from. It gives an empty one for a name that it lacks, and keeps count."""

    def __init__(self, tensors: Mapping[str, Tensor], rename: Callable[[str], str]) -> None:
        self._originals = {rename(name): name for name in tensors}
        super().__init__({name: tensors[original] for name, original in self._originals.items()})
        self.taken: set[str] = set()
        self.absent: list[str] = []

    def pop(self, name: str, *default: Any) -> Any:  # type: ignore[override]
        if name not in self and not default:
            self.absent.append(name)
            return torch.empty(0)
        self.taken.add(self._originals.get(name, name))
        return super().pop(name, *default)


class _KeepingViews(TorchFunctionMode):
    """Mends two habits of the converters.

    They copy a run of rows by joining it with nothing, which would take it out of the map. And Flux's and Chroma's
    split a matrix at the released model's width, where only the proportions hold for any model.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.cat and len(args[0]) == 1:
            return args[0][0]
        if func is torch.split and isinstance(sizes := args[1], tuple) and not (kwargs or {}).get("dim"):
            args = args[0], [size * len(args[0]) // sum(sizes) for size in sizes]
        return func(*args, **kwargs or {})
