"""Lays tensors out for a kernel, and checks that they fit together. A GPU's would read past the end of a small one."""

from collections.abc import Sequence

from torch import Tensor

from torch_gguf.backends import Layer


def with_rows(x: Tensor) -> Tensor:
    """`x` with a last dimension that is contiguous."""
    return x if x.stride(-1) == 1 else x.contiguous()


def as_floats(x: Tensor) -> Tensor:
    """`x` as contiguous float32."""
    return x.float().contiguous()


def check_fit(fits: bool, *tensors: Tensor | None) -> None:
    if not fits:
        shown = ", ".join(f"{each.dtype} {list(each.shape)}" for each in tensors if each is not None)
        raise ValueError(f"these tensors do not fit together: {shown}")


def strides_as(x: Tensor, leading: Sequence[int]) -> tuple[int, ...]:
    """The strides of `x`, broadcast to `leading` dimensions and its own last one."""
    missing = len(leading) + 1 - x.dim()
    sizes, strides = (1,) * missing + x.shape[:-1], (0,) * missing + x.stride()[:-1]
    check_fit(missing >= 0 and all(size in (1, wanted) for size, wanted in zip(sizes, leading, strict=True)), x)
    return tuple(0 if size == 1 else stride for size, stride in zip(sizes, strides, strict=True))


def check_layers(x: Tensor, layers: Sequence[Layer], is_gated: bool) -> None:
    """Checks the shapes of layers that share an input, which come to a back end unchecked."""
    for blocks, bias, format in layers:
        has_width = blocks.dim() == 2 and len(blocks) > 0 and format.columns(blocks.shape[1]) == x.shape[-1]
        takes_bias = bias is None or (bias.shape, bias.dtype, bias.device) == (blocks.shape[:1], x.dtype, x.device)
        if not (has_width and takes_bias and blocks.device == x.device):
            raise ValueError("the input does not fit every layer")
    if is_gated and len(layers[0][0]) != len(layers[1][0]):
        raise ValueError("the gate and the up projection differ in width")


def check_rotation(inputs: Sequence[Tensor], cos: Tensor, sin: Tensor, half: int) -> None:
    width, angles = inputs[0].shape[-1], cos.shape[-1]
    has_angles = angles == sin.shape[-1] and angles in (half, 2 * half)
    check_fit(has_angles and all(x.shape[-1] == width >= 2 * half for x in inputs), *inputs, cos, sin)


def check_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, sinks: Tensor | None) -> None:
    (batch, heads, _, key_size), (_, key_heads, keys, _) = query.shape, value.shape
    fits = key.shape == (batch, key_heads, keys, key_size) and len(value) == batch and heads % key_heads == 0
    fits &= (mask is None or mask.shape[-1] == keys) and (sinks is None or sinks.shape == (heads,))
    check_fit(fits, query, key, value, mask, sinks)


def check_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor | None, most_taps: int) -> None:
    (batch, channels, _), taps = x.shape, weight.shape[-1]
    fits = weight.shape == (channels, taps) and taps <= most_taps and (bias is None or bias.shape == (channels,))
    check_fit(fits and (history is None or history.shape == (batch, channels, taps)), x, weight, bias, history)


def check_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None
) -> None:
    (batch, tokens, heads, size), (key_heads, key_size) = value.shape, key.shape[2:]
    fits = query.shape == key.shape == (batch, tokens, key_heads, key_size) and heads % key_heads == 0
    fits &= log_decay.shape == beta.shape == value.shape[:3]
    fits &= state is None or state.shape == (batch, heads, key_size, size)
    check_fit(fits, query, key, value, log_decay, beta, state)


def check_hadamard(x: Tensor, signs: Tensor | None, block: int) -> None:
    if block < 1 or block & (block - 1) or x.shape[-1] % block:
        raise ValueError("a Hadamard block must be a power of two that divides the width")
    check_fit(signs is None or signs.shape == x.shape[-1:], x, signs)
