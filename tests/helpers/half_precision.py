"""The matmuls with F16 and BF16 matrices, for any back end."""

import torch

from helpers.support import relative_error
from torch_gguf import ops

TOLERANCE = {torch.float32: 3e-6, torch.bfloat16: 2**-8, torch.float16: 2**-11}
PAIRS = [("F16", torch.float32), ("BF16", torch.float32), ("F16", torch.bfloat16), ("BF16", torch.float16)]


def check_half_precision(name, dtype, tokens, columns, device="cpu"):
    stack = torch.randn(3, 21, columns).to(device, torch.float16 if name == "F16" else torch.bfloat16)
    x, bias = torch.randn(tokens, 1, columns).to(device, dtype).requires_grad_(), torch.randn(21).to(device, dtype)
    ids, blocks, wide = torch.randint(3, (tokens, 2), device=device), stack.view(torch.uint8), x.cpu().double()
    exact = stack.cpu().double()  # MPS has no float64.
    for actual, expected in [
        (ops.linear(x, blocks[1], bias, name, True), wide @ exact[1].T + bias.cpu()),
        (ops.experts(x, blocks, ids, name, True), (exact[ids.cpu()] @ wide[..., None])[..., 0]),
    ]:
        assert actual.dtype == dtype and relative_error(actual, expected) < TOLERANCE[dtype]
        gradients = (torch.autograd.grad(each.sum(), x, retain_graph=True)[0] for each in (actual, expected))
        assert relative_error(*gradients) < 2 * TOLERANCE[dtype]
    assert torch.equal(ops.embedding(ids, blocks[0], name, dtype), stack[0][ids].to(dtype))
