"""A kernel that is wrong, or does not compile, costs one warning and no result."""

import pytest
import torch
from helpers import gpu
from helpers.families import family_file
from helpers.generating import generate, load
from helpers.gpu import DEVICE
from helpers.models import random_ids
from helpers.support import relative_error
from torch.utils._pytree import tree_leaves

from torch_gguf.backends import proving, selection
from torch_gguf.ops import checking

gpu.skip_without_triton()

from triton.compiler.errors import CompilationError  # noqa: E402

from torch_gguf.backends.triton import launch  # noqa: E402

pytestmark = gpu.marks


def plant(monkeypatch, name, spoil):
    """Calls `spoil` with the arguments of each launch of the kernels that have this in their name."""
    run = launch.Launch._run

    def faulty(self, arguments):
        run(self, arguments)
        if name in self.kernel.fn.__name__:
            spoil(dict(zip(self.kernel.arg_names, arguments, strict=False)))

    proving.launched.clear()
    monkeypatch.setattr(launch.Launch, "_run", faulty)


def negate_results(arguments):
    for result in tree_leaves(next(arguments[name] for name in ("out", "outs", "caches") if name in arguments)):
        result.neg_()


@pytest.mark.parametrize("name", ["Q4_K", *checking.LAYERS])
def test_right_kernels_pass_and_a_wrong_one_is_replaced(monkeypatch, name):
    assert checking.check(name, torch.device(DEVICE)) is None
    plant(monkeypatch, "kernel", negate_results)
    monkeypatch.setattr(proving, "rehearsed", set())
    with pytest.warns(match="differs from the reference") as caught:
        assert checking.largest_error(name, torch.device(DEVICE)) < checking.TOLERANCE
    assert sum("Triton" in str(each.message) for each in caught) == 1
    assert selection.describe_backend(DEVICE) == "reference"


@pytest.mark.parametrize("kernel", ["gemv", "attention", "rotate_and_store"])
def test_a_generation_goes_on_with_the_right_logits(tmp_path, monkeypatch, simulated_graphs, kernel):
    path, ids = family_file(tmp_path, "llama", num_hidden_layers=1), random_ids(1, 5)
    expected = generate(load(path, dequantize=True), ids, tokens=5)
    plant(monkeypatch, kernel, negate_results)
    with gpu.with_large_tiles(), pytest.warns(match="differs from the reference"):
        found = generate(load(path, "fast"), ids, tokens=5)
    assert relative_error(torch.stack(found.logits), torch.stack(expected.logits)) < 3e-3


def test_a_kernel_that_does_not_compile_is_replaced(monkeypatch):
    from torch_gguf.backends.triton import decode

    def refuse(*arguments, **options):
        raise CompilationError(None, None, "no such instruction")

    launch.plans.clear()
    monkeypatch.setattr(decode.decode_kernel, "run", refuse)
    with pytest.warns(match="does not compile.*no such instruction"):
        assert "no such instruction" in checking.check("Q8_0", torch.device(DEVICE))
