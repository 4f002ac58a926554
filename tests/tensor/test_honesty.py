"""Under every kind of derivative, and every way of sharing memory, a packed tensor acts as its dense twin or raises."""

import copy
import functools
import inspect
import itertools
import subprocess
import sys
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from helpers.families import family_file, family_model
from helpers.models import random_ids
from helpers.support import relative_error
from torch.autograd import forward_ad

import torch_gguf as tg
from torch_gguf.tensor import fallback
from torch_gguf.tensor.matmul import expert_linear

pytestmark = pytest.mark.filterwarnings("ignore:.*dequantizes the whole", "ignore:There is a performance drop")


def weight(seed=0):
    return tg.quantize(torch.randn(32, 64, generator=torch.Generator().manual_seed(seed)), "Q8_0")


def dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def routed(stack, x):
    ids = x[:, :4].topk(2).indices
    return (
        expert_linear(x[:, None], stack, ids)
        if isinstance(stack, tg.GGUFTensor)
        else (stack[ids] * x[:, None, None]).sum(-1)
    )


PRODUCTS = {
    "linear": lambda w: lambda x: F.linear(x, w),
    "bias": lambda w: lambda x: F.linear(x, w, x[0, :32]),
    "transposed": lambda w: lambda x, w=w.T: F.linear(x[:, :32], w),
    "matmul": lambda w: lambda x: x @ w.T,
    "untransposed": lambda w: lambda x: x[:, :32] @ w,
    "experts": lambda w: functools.partial(routed, w.view(4, 8, 64)),
}
TRANSFORMS = {
    "dual": dual,
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),))[1],
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sin().sum())(x),
    "hessian": lambda f, x: torch.func.hessian(lambda x: f(x).sin().sum())(x[:1]),
    "per_sample": lambda f, x: torch.vmap(torch.func.grad(lambda x: f(x).sin().sum()))(x[:, None]),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("product", PRODUCTS)
def test_derivatives_are_those_of_the_dense_twin(product, transform):
    w, x = weight(), torch.randn(3, 64, generator=torch.Generator().manual_seed(1)) / 8
    twin = PRODUCTS[product](w.dequantize())
    assert relative_error(TRANSFORMS[transform](PRODUCTS[product](w), x), TRANSFORMS[transform](twin, x)) < 1e-5


@pytest.mark.parametrize("transform", ["dual", "jvp", "grad"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_derivatives_of_a_whole_model_with_fused_layers(tmp_path, family, transform):
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    packed = tg.from_pretrained(path := family_file(tmp_path, family), attn_implementation="eager")
    x = family_model(family).get_input_embeddings()(random_ids(1, 5)).detach()
    actual, expected = (
        TRANSFORMS[transform](lambda x, model=model: model(inputs_embeds=x, use_cache=False).logits / 64, x)
        for model in (packed, tg.from_pretrained(path, dequantize=True, **options))
    )
    assert relative_error(actual, expected) < 0.1  # activations are rounded to int8


@pytest.mark.slow
def test_a_compiled_forward_derivative():
    w, x = weight(), torch.randn(3, 64)
    compiled = torch.compile(lambda x: TRANSFORMS["jvp"](PRODUCTS["linear"](w), x), backend="aot_eager")
    assert relative_error(compiled(x), x.cos() @ w.dequantize().T) < 1e-5


@pytest.mark.parametrize("used", [lambda w: w, lambda w: w[:8], lambda w: w.T.T, torch.Tensor.detach])
@pytest.mark.parametrize("written", [lambda w: w, lambda w: w[:8]])
def test_a_write_between_forward_and_backward_raises(used, written):
    w = weight()
    out = F.linear(torch.randn(3, 64, requires_grad=True), used(w))
    written(w).copy_(written(weight(seed=1)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize(
    "copy",
    [
        lambda w: w.to(torch.float64, copy=True),
        lambda w: w.to(torch.float64, False, True),
        lambda w: w.to("cpu", torch.float64, copy=True),
        lambda w: w.to(copy=True),
        torch.tensor,
    ],
)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_a_copy_that_was_asked_for_is_one(copy):
    backup = copy(w := weight())
    w.copy_(weight(seed=1))
    assert torch.equal(backup.dequantize().float(), weight().dequantize())


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w[:, :3]])
@pytest.mark.parametrize("share", [torch.from_dlpack, np.from_dlpack, torch.utils.dlpack.to_dlpack])
def test_dlpack_is_refused(view, share):
    with pytest.raises((BufferError, RuntimeError)):
        share(view(weight()))


VIEWS = {
    "whole": lambda w: w,
    "transposed": lambda w: w.T,
    "rows": lambda w: w[8:24],
    "detached rows": lambda w: w.split(16)[1].detach(),
    "every other row": lambda w: w[::2],
    "blocks of columns": lambda w: w[:, 32:],
    "columns": lambda w: w[:, 3:9],
    "columns of rows": lambda w: w[8:][:, 3:9],
    "columns of every other row": lambda w: w[::2][:, 3:9],
    "permuted": lambda w: w.view(4, 8, 64).transpose(0, 1),
    "copy of rows": lambda w: copy.deepcopy(w[8:24].clone()),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", VIEWS)
def test_as_strided_reads_what_the_dense_twin_has_there_or_raises(name, mode):
    with mode():
        view, twin = VIEWS[name](weight()), VIEWS[name](weight().dequantize())
        layouts = [((2, 5), (64, 1)), ((3, 3), (33, 2)), (twin.shape, twin.stride())]
        for layout, offset, call in itertools.product(
            layouts, (None, 0, 70), (torch.as_strided, torch.as_strided_copy)
        ):
            if offset and layout[0] == twin.shape:  # which would run past the end
                continue
            try:
                found = call(view, *layout, offset)
            except RuntimeError as error:
                assert "dequantize()" in str(error) and name not in ("whole", "transposed", "columns", "copy of rows")
                assert offset is not None or name != "rows"
            else:
                assert torch.equal(found.dequantize(), call(twin, *layout, offset))


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w[8:], lambda w: w[:, :3]])
@pytest.mark.parametrize(
    "use",
    [
        lambda storage: torch.empty(0).set_(storage),
        lambda storage: torch.empty(0).set_(storage, 0, (4, 3), (64, 1)),
        lambda storage: storage.fill_(0),
        lambda storage: storage.tolist(),
        lambda storage: storage.cpu(),
        lambda storage: storage.data_ptr(),
    ],
)
def test_the_storage_cannot_be_used(view, use):
    with pytest.raises(RuntimeError):
        use(view(weight()).untyped_storage())


def test_a_tensor_whose_storage_was_asked_for_is_still_copied():
    storage = (w := weight()).untyped_storage()
    twin = copy.deepcopy(w)
    assert torch.equal(twin.blocks, w.blocks) and twin.untyped_storage() is not storage is w.untyped_storage()


def test_a_dense_parameter_refuses_packed_data_and_keeps_its_own():
    layer = torch.nn.Linear(64, 32)
    before = layer.weight.clone()
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        layer.weight.data = weight()
    assert torch.equal(layer.weight, before)


def test_the_error_from_safetensors_names_the_way_out():
    with pytest.raises(RuntimeError, match="safe_serialization=False"):
        safetensors.torch.save({"weight": weight()})


def test_asking_whether_it_is_pinned_reads_no_values():
    fallback._warned.clear()
    assert not torch.ops.aten.is_pinned(weight()) and not fallback._warned


def sweep():
    """Calls every method and attribute that takes no argument, or one tensor."""
    warnings.simplefilter("ignore")
    skipped = {"element_size", "data_ptr", "const_data_ptr", "nbytes", "itemsize", "type", "volatile", "name"}
    for name in sorted(name for name in dir(torch.Tensor) if not name.startswith("_") and name not in skipped):
        for count in (0, 1):
            print(name, flush=True)
            results = []
            for make in (weight, lambda seed=0: weight(seed).dequantize()):
                torch.manual_seed(0)
                try:
                    found = getattr(make(), name)
                    results.append(found(*[make(1)] * count) if inspect.isroutine(found) else found)
                except Exception:
                    break
            if len(results) == 2 and isinstance(results[1], torch.Tensor | bool | int | float):
                actual, expected = (torch.as_tensor(each).to_dense() for each in results)
                actual = actual.dequantize() if isinstance(actual, tg.GGUFTensor) else actual
                if not name.startswith("new"):  # whose values are not set
                    torch.testing.assert_close(actual, expected, equal_nan=True, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_every_method_acts_as_on_the_dense_twin_or_raises():
    result = subprocess.run([sys.executable, "-c", SWEEP], capture_output=True, text=True)
    assert result.returncode == 0 and len(result.stdout.split()) > 1000, (result.stdout[-30:], result.stderr[-1000:])


SWEEP = f"import runpy, sys; sys.path[:] = {sys.path!r}; runpy.run_path({__file__!r})['sweep']()"
