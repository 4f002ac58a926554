"""`quantize_`: packs the weights of any module."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from torch import Tensor, nn

from torch_gguf.formats import Format, get_format
from torch_gguf.nn.installing import install, report_packed_size
from torch_gguf.quantization import quantize
from torch_gguf.quantization.presets import fitting_format
from torch_gguf.tensor import GGUFTensor
from torch_gguf.tensor.packed import reshaped

Module = TypeVar("Module", bound=nn.Module)
Filter = Callable[[nn.Module, str], bool]

LAYERS = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def quantize_(
    module: Module, format: str | Format, filter: Filter | None = None, importance: Mapping[str, Tensor] | None = None
) -> Module:
    """Quantizes the weights of a module's linear layers, embeddings and convolutions, in place.

    A weight whose rows are no whole number of blocks takes a format with blocks of 32, or else stays dense. Tied
    weights stay tied, and those that are packed already stay as they are.

    Args:
        module: any module.
        format: a block format, such as "Q4_K".
        filter: is given each such layer and its name, and says whether to pack it. By default, all are packed.
        importance: by the names of parameters, as `Importance.recording` gives it.

    Returns:
        `module` itself.

    Raises:
        ValueError: for an unknown format, a weight that is not finite or is on the meta device, or the importance of
            another module. The module is then unchanged.

    Example:
        >>> network = torch.nn.Sequential(torch.nn.Linear(256, 64), torch.nn.GELU(), torch.nn.Linear(64, 10))
        >>> [layer.weight.format.name for layer in tg.quantize_(network, "Q4_K")[::2]]
        ['Q4_K', 'Q5_0']
    """
    format, names = get_format(format), dict[Tensor, list[str]]()
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    if importance is not None and not any(name in importance for own in names.values() for name in own):
        raise ValueError("the importance names none of this module's parameters; collect it with Importance.recording")

    packed = {}
    for weight, own in names.items():
        layers = list(_layers(module, own))
        is_chosen = len(layers) == len(own) and all(filter is None or filter(*layer) for layer in layers)
        if is_chosen and weight.is_floating_point() and weight.numel() and not isinstance(weight, GGUFTensor):
            columns = next((importance[name] for name in own if name in importance), None) if importance else None
            packed[weight] = _packed(own[0], weight.detach(), format, columns)
    for weight, new in packed.items():
        if new is not None:
            for name in names[weight]:
                install(module, name, new)
    report_packed_size(module)
    return module


def _layers(module: nn.Module, names: list[str]) -> Iterator[tuple[nn.Module, str]]:
    """The layers of which these are the weights. An embedding with `max_norm` writes to its own."""
    for name in names:
        path, _, attribute = name.rpartition(".")
        layer = module.get_submodule(path)
        if attribute == "weight" and isinstance(layer, LAYERS) and getattr(layer, "max_norm", None) is None:
            yield layer, path


def _packed(name: str, weight: Tensor, wanted: Format, importance: Tensor | None) -> nn.Parameter | None:
    rows = weight.flatten(1)  # a convolution's row is all of one output channel's kernel
    if not isinstance(format := fitting_format(wanted.name, rows.shape[1]), Format):
        return None
    if weight.is_meta:
        raise ValueError(f"{name} is on the meta device, and has no values to quantize")
    try:
        packed = quantize(rows, format, None if importance is None else importance.to(rows.device))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    return nn.Parameter(reshaped(packed, weight.shape), requires_grad=False)
