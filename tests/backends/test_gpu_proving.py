"""A kernel that is wrong, or does not compile, costs one warning and no result."""

import pytest
import torch
from helpers import gpu
from helpers.families import family_file
from helpers.generating import generate, load
from helpers.gpu import DEVICE
from helpers.layer_cases import delta_inputs, scan_inputs
from helpers.models import random_ids
from helpers.support import relative_error
from torch.utils._pytree import tree_leaves

from torch_gguf.backends import proving, reference_layers, selection
from torch_gguf.backends.metal import launch as metal_launch
from torch_gguf.ops import checking, layers

gpu.skip_without_gpu()

pytestmark = gpu.marks

FALLBACK = {"triton": "reference", "metal": "compiled"}[gpu.BACKEND]


@pytest.fixture(autouse=True)
def without_inductor():
    """Its compiler would be most of the time that Metal's fallback takes."""
    with torch.compiler.set_stance("force_eager"):
        yield
    if gpu.BACKEND == "metal":
        metal_launch.kernel.cache_clear()  # No later test may find an edited shader.


def negate_triton_results(monkeypatch, name):
    from torch_gguf.backends.triton.launch import Launch, plans

    def faulty(self, arguments, run=Launch._run):
        run(self, arguments)
        if name in self.kernel.fn.__name__:
            given = dict(zip(self.kernel.arg_names, arguments, strict=False))
            for result in tree_leaves(next(given[name] for name in ("out", "outs", "caches") if name in given)):
                result.neg_()

    monkeypatch.setattr(Launch, "_run", faulty)
    plans.clear()  # A launch that has run goes straight to the driver, and is not proved again.


def edit_shaders(monkeypatch, old, new):
    original = metal_launch.source_of
    monkeypatch.setattr(metal_launch, "source_of", lambda *name, **macros: original(*name, **macros).replace(old, new))
    metal_launch.kernel.cache_clear()


@pytest.fixture
def negate_results(monkeypatch):
    """Gives a function that spoils the Triton kernels with a name, or all of Metal's."""

    def plant(name="kernel"):
        proving.launched.clear(), proving.rehearsed.clear()
        if gpu.BACKEND == "triton":
            negate_triton_results(monkeypatch, name)
        else:
            edit_shaders(monkeypatch, "*at = narrow(T(0), x)", "*at = narrow(T(0), -x)")

    return plant


@pytest.mark.parametrize("name", ["Q4_K", *checking.LAYERS])
def test_right_kernels_pass_and_a_wrong_one_is_replaced(negate_results, name):
    if gpu.BACKEND == "metal" and name in ("cross-entropy", "selective scan", "sum of experts"):
        pytest.skip("torch's own operators run")
    assert checking.check(name, torch.device(DEVICE)) is None
    negate_results()
    with pytest.warns(match="differs from the reference") as caught:
        assert checking.largest_error(name, torch.device(DEVICE)) < checking.TOLERANCE
    assert sum("back end, since" in str(each.message) for each in caught) == 1
    assert selection.describe_backend(DEVICE) == FALLBACK


@gpu.needs_triton
def test_a_wrong_sampler_is_replaced_before_it_appends(monkeypatch):
    from torch_gguf.backends.triton import launch, sampler

    assert checking.check("sampling", torch.device(DEVICE)) is None
    score = sampler._score
    monkeypatch.setattr(sampler, "_score", lambda *given: score(*given[:3], -given[3], *given[4:]))
    proving.launched.clear(), proving.rehearsed.clear(), launch.plans.clear()
    with pytest.warns(match="its sample differs from the reference"):
        assert checking.largest_error("sampling", torch.device(DEVICE)) == 0


@gpu.needs_triton
@pytest.mark.parametrize("kernel", ["gemv", "attention", "rotate_and_store"])
def test_a_generation_goes_on_with_the_right_logits(tmp_path, negate_results, simulated_graphs, kernel):
    path, ids = family_file(tmp_path, "llama", num_hidden_layers=1), random_ids(1, 5)
    expected = generate(load(path, dequantize=True), ids, tokens=5)
    negate_results(kernel)
    with gpu.with_large_tiles(), pytest.warns(match="differs from the reference"):
        found = generate(load(path, "fast"), ids, tokens=5)
    assert relative_error(torch.stack(found.logits), torch.stack(expected.logits)) < 3e-3


@gpu.needs_triton
@pytest.mark.parametrize(
    ("kernel", "name", "inputs"),
    [
        ("convolution_backward", "causal_conv", lambda: (torch.randn(1, 3, 9), torch.randn(3, 2), None, True)),
        ("delta_rule_sweep", "delta_rule", lambda: (*(x[:1] for x in delta_inputs(2, 4, 4)[:5]), None)),
        ("scan_backward", "scan", lambda: scan_inputs(9, 1, 2, 1, 4, 1)),
    ],
)
def test_a_wrong_backward_kernel_is_replaced(negate_results, kernel, name, inputs):
    first, *rest = (x.to(DEVICE) if torch.is_tensor(x) else x for x in inputs())

    def gradient(operators):
        out = tree_leaves(getattr(operators, name)(first.requires_grad_(), *rest))[0]
        return torch.autograd.grad(out[:, -1].sum(), first)[0]

    negate_results(kernel)
    with pytest.warns(match=f"{name}_backward differs from the reference"):
        assert relative_error(gradient(layers), gradient(reference_layers)) < 1e-5


@gpu.needs_triton
def test_each_size_of_a_recurrent_kernel_is_proven(monkeypatch):
    proving.rehearsed.clear()
    x = torch.randn(1, 3, 5, device=DEVICE)
    layers.causal_conv(x, torch.randn(3, 2, device=DEVICE), None, True)
    negate_triton_results(monkeypatch, "convolution")
    if gpu.EMULATOR == "interpreter":  # which has one kernel for all sizes
        proving.launched.clear()
    with pytest.warns(match="differs from the reference"):
        layers.causal_conv(x, torch.randn(3, 4, device=DEVICE), None, True)


@gpu.needs_metal
def test_a_shader_that_does_not_compile_is_replaced(monkeypatch):
    edit_shaders(monkeypatch, "metal::simd_sum", "metal::simd_total")
    with pytest.warns(match="compiled back end.*does not compile.*simd_total"):
        assert "simd_total" in checking.check("Q8_0", torch.device(DEVICE))
    assert checking.check("Q4_0", torch.device(DEVICE)) is checking.check("rotation", torch.device(DEVICE)) is None


@gpu.needs_triton
def test_a_kernel_that_does_not_compile_is_replaced(monkeypatch):
    from triton.compiler.errors import CompilationError

    from torch_gguf.backends.triton import decode, launch

    def refuse(*arguments, **options):
        raise CompilationError("call()\n^", None) from ValueError("no such instruction")  # as for an inner function

    launch.plans.clear()
    monkeypatch.setattr(decode.decode_kernel, "run", refuse)
    with pytest.warns(match="does not compile.*no such instruction"):
        assert "no such instruction" in checking.check("Q8_0", torch.device(DEVICE))
