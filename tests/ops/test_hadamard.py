"""The block Hadamard transform on each back end, against a product with the matrix itself."""

import pytest
import torch
from helpers.rotated import by_matrix, random_signs
from helpers.support import relative_error

from torch_gguf.backends import reference_layers
from torch_gguf.ops import layers

ERROR = {torch.float32: 1e-6, torch.bfloat16: 2**-8, torch.float16: 2**-11}


@pytest.mark.parametrize("dtype", ERROR, ids=str)
def test_every_block_size(isa, dtype):
    for block in (1 << bits for bits in range(12)):
        x, signs = torch.randn(3, 2, 3 * block).to(dtype).transpose(0, 1), random_signs(3 * block)
        for arguments in [(signs, block, False), (signs, block, True), (None, block, False)]:
            expected = by_matrix(x, *arguments)
            for backend in (layers, reference_layers):
                actual = backend.hadamard(x, *arguments)
                assert actual.dtype == dtype and relative_error(actual, expected) < ERROR[dtype]


@pytest.mark.slow
def test_the_gradient_is_the_transpose_and_keeps_no_input():
    x, signs, grad = torch.randn(5, 96, requires_grad=True), random_signs(96), torch.randn(5, 96)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.shape) or each, lambda each: each):
        out = layers.call_hadamard(x, signs, 32)
    assert saved == [signs.shape]
    expected = torch.autograd.grad(by_matrix(x, signs, 32, False), x, grad.double())
    assert relative_error(*torch.autograd.grad(out, x, grad), *expected) < 1e-6
    tangent = torch.func.jvp(lambda x: layers.call_hadamard(x, signs, 32), (x,), (grad,))[1]
    assert relative_error(tangent, by_matrix(grad, signs, 32, False)) < 1e-6
    checks = ("test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_static")
    torch.library.opcheck(layers.hadamard, (x, signs, 32, True), test_utils=checks)


def test_infinity_reaches_its_own_block_only(isa):
    for block in (2, 64):
        x = torch.ones(2, 128)
        x[0, block] = torch.inf
        assert (~layers.hadamard(x, None, block, False).isfinite()).nonzero().tolist() == [
            [0, column] for column in range(block, 2 * block)
        ]


def test_the_thread_count_changes_no_bit():
    x, before, results = torch.randn(300, 320), torch.get_num_threads(), []
    for count in (1, 3, before):
        torch.set_num_threads(count)
        results.append(layers.hadamard(x, None, 64, False))
    assert torch.equal(results[0], results[1])


@pytest.mark.parametrize("backend", [layers, reference_layers])
@pytest.mark.parametrize("block", [0, 24, 64])
def test_a_block_that_does_not_fit_is_refused(backend, block):
    with pytest.raises(ValueError, match="power of two that divides"):
        backend.hadamard(torch.ones(2, 96), None, block, False)
