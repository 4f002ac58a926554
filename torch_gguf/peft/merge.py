"""`requantize`: packs the weights that merging an adapter made dense."""

from typing import TypeVar

from torch import nn

from torch_gguf.formats import held_format
from torch_gguf.quantization.encoding import encode
from torch_gguf.tensor.packed import Encoding, wrap

Module = TypeVar("Module", bound=nn.Module)


def requantize(model: Module) -> Module:
    """Packs every weight that merging an adapter made dense into its former format, in place.

    This loses much of a small update, which is why merging does not do it. `save_model` at a higher effort keeps it.

    Args:
        model: a model after PEFT's `merge_and_unload()`. Any other stays as it is.

    Returns:
        `model` itself.

    Raises:
        ValueError: if a weight is not finite, or too large for its format.

    Example:
        >>> tuned = peft.get_peft_model(tg.from_pretrained("model.gguf"), peft.LoraConfig(target_modules=["q_proj"]))
        >>> model = tg.requantize(tuned.merge_and_unload())
    """
    for module in model.modules():
        for name, fields in list(vars(module).get("_packed_as", {}).items()):
            weight, encoding = module.get_parameter(name).detach(), Encoding(*fields)
            blocks = encode(weight.mT if encoding.transposed else weight, held_format(encoding.format))
            setattr(
                module, name, nn.Parameter(wrap(blocks, encoding._replace(dtype=weight.dtype)), requires_grad=False)
            )
            del vars(module)["_packed_as"][name]
    return model
