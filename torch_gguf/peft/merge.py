"""`requantize`: packs the weights that merging an adapter made dense."""

from typing import TypeVar

from torch import nn

from torch_gguf.formats import get_format
from torch_gguf.quantization.encoding import encode
from torch_gguf.tensor.packed import Encoding, wrap

Module = TypeVar("Module", bound=nn.Module)


def requantize(model: Module) -> Module:
    """Packs every weight that a merge made dense into its former format, and returns `model`.

    This loses much of a small update, which is why merging does not do it.
    """
    for module in model.modules():
        for name, fields in list(vars(module).get("_packed_as", {}).items()):
            weight, encoding = module.get_parameter(name).detach(), Encoding(*fields)
            blocks = encode(weight.mT if encoding.transposed else weight, get_format(encoding.format))
            setattr(
                module, name, nn.Parameter(wrap(blocks, encoding._replace(dtype=weight.dtype)), requires_grad=False)
            )
            del vars(module)["_packed_as"][name]
    return model
