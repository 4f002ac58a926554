"""A model that is given labels computes its logits a chunk at a time. The reference is its dense twin."""

import copy
import pickle

import pytest
import torch
from helpers.families import family_file
from helpers.models import edited, exact, random_ids, tiny_file
from helpers.support import random_blocks, relative_error
from helpers.tuning import tuned
from trl.trainer import utils as trl_utils

import torch_gguf as tg
from torch_gguf import ops
from torch_gguf.hf.fused import logits, trl_head

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error:.*packed form")

IDS = random_ids(2, 12)
LABELS = IDS.masked_fill(torch.arange(12) < 3, -100)
CHUNK = 5
TARGETS = {"target_modules": "all-linear"}
ON_HEAD = {"target_modules": ["lm_head", "k_proj"]}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_file(tmp_path_factory.mktemp("model"))


@pytest.fixture
def heights(monkeypatch):
    """Makes chunks small. Gives a function from a model to a list of how many tokens each call of its head has."""

    def follow(model):
        vocabulary, found, stock = model.config.get_text_config().vocab_size, [], ops.call_linear
        monkeypatch.setattr(logits, "CPU_CHUNK", CHUNK * vocabulary)

        def noting(x, blocks, *rest):
            found.extend([x.shape[:-1].numel()] * (len(blocks) == vocabulary))
            return stock(x, blocks, *rest)

        monkeypatch.setattr(ops, "call_linear", noting)
        return found

    return follow


def gradients(model, loss, **options):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, trained, **options)])


def twins(path, **settings):
    return [tuned(exact(path, dequantize=twin), **settings) for twin in (False, True)]


@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("llama", TARGETS, {}),
        ("llama", TARGETS, {"num_items_in_batch": torch.tensor(50)}),
        ("llama", TARGETS, {"shift_labels": LABELS.flip(1)}),
        ("llama", ON_HEAD, {}),
        ("gemma2", TARGETS, {}),
        ("gemma2", ON_HEAD, {}),
        ("granite", TARGETS, {}),
        ("cohere2", TARGETS, {}),
    ],
)
def test_the_loss_and_its_gradients_are_the_dense_models(tmp_path, heights, family, settings, options):
    ours, dense = twins(family_file(tmp_path, family), **settings)
    calls = heights(ours)
    found, expected = (model(input_ids=IDS, labels=LABELS, **options) for model in (ours, dense))
    assert relative_error(found.loss, expected.loss) < 1e-6
    assert relative_error(gradients(ours, 3 * found.loss), gradients(dense, 3 * expected.loss)) < 1e-4
    assert max(calls) == CHUNK and sum(calls) == (LABELS >= 0).sum() * (2 if settings is ON_HEAD else 1)
    assert relative_error(found.logits, expected.logits) < 1e-5


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_logits_are_those_of_a_call_without_labels(path, heights, mode):
    model = pickle.loads(pickle.dumps(tuned(tg.from_pretrained(path))))
    calls, expected = heights(model), model(input_ids=IDS, labels=LABELS).loss
    with mode():
        output = model(input_ids=IDS, labels=LABELS)
        assert output.logits.shape[:2] == IDS.shape and output.logits.float().requires_grad == torch.is_grad_enabled()
        assert max(calls) == CHUNK and torch.equal(output.loss, expected)
        plain = model(input_ids=IDS).logits
        assert type(plain) is torch.Tensor and torch.equal(output.logits, plain)
        assert "forward" not in vars(model.lm_head)


READERS = {
    "numpy": lambda x: torch.from_numpy(x.detach().numpy()),
    "list": lambda x: torch.tensor(x.tolist()),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "copy": lambda x: copy.deepcopy(x.detach()),
    "data": lambda x: x.data.mT,
    "write": lambda x: x[0].mul_(2).sum() + x * 2,
    "cast": lambda x: x.to(torch.float64)[..., :7],
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_the_logits_keep_their_values_through_a_step(path, heights, read):
    model = tuned(exact(path), **ON_HEAD)
    heights(model)
    expected, output = read(model(input_ids=IDS).logits), model(input_ids=IDS, labels=LABELS)
    output.loss.backward()
    torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 10).step()
    assert relative_error(read(output.logits), expected) < 1e-5


@pytest.mark.parametrize("use", ["another loss", "retain_grad", "hook", "second derivative"])
def test_autograd_sees_the_logits_between_the_head_and_the_loss(path, heights, use):
    found = []
    for model in twins(path, target_modules=["lm_head" if use == "hook" else "down_proj"], layers_to_transform=None):
        heights(model)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            output = model(input_ids=IDS, labels=LABELS)
        loss = output.loss
        if use == "another loss":
            loss = loss + output.logits.logsumexp(-1).square().mean()
        elif use == "hook":
            output.logits.register_hook(lambda grad: grad.flip(1))
        elif use == "second derivative":
            loss = gradients(model, loss, create_graph=True).square().sum()
        if use == "retain_grad":
            output.logits.retain_grad()
            loss.backward()
        found.append(output.logits.grad if use == "retain_grad" else gradients(model, loss))
    assert relative_error(*found) < 1e-4


def test_a_hook_on_the_head_and_an_error_leave_it_as_it_is(path, heights):
    model, seen = exact(path), []
    heights(model)
    with pytest.raises(IndexError, match="out of range"):
        model(input_ids=IDS, labels=IDS + 10_000)
    assert "forward" not in vars(model.lm_head)
    model.lm_head.register_forward_hook(lambda module, inputs, output: seen.append(type(output)))
    model(input_ids=IDS, labels=LABELS)
    assert seen == [torch.Tensor]


def test_a_head_with_a_per_tensor_scale(path, heights):
    weight = tg.GGUFTensor.from_blocks(random_blocks("NVFP4", *exact(path).lm_head.weight.shape), "NVFP4")
    ours, dense = twins(edited(path, tensors={"output.weight": weight, "output.scale": torch.tensor([0.03])}))
    calls = heights(ours)
    for options in ({}, {"fused_lm_head": True}):
        found = [gradients(model, model(input_ids=IDS, labels=LABELS, **options).loss) for model in (ours, dense)]
        assert relative_error(*found) < 1e-4 and max(calls) == CHUNK
        for model in (ours, dense):
            trl_utils.add_fused_lm_head(model.get_base_model())


SETS = torch.stack([IDS, IDS + 1, IDS * 0 - 1], -1)


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {}), ("gemma2", {}), ("granite", {}), ("llama", {"support_ids": SETS})]
)
def test_trls_own_head_runs_on_ours(tmp_path, heights, family, options):
    """This fails when a release of TRL changes the function that ours stands in for."""
    fields, found = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"), []
    stock, models = getattr(trl_utils, trl_head.NAME), twins(family_file(tmp_path, family))
    calls, labels = heights(models[0]), LABELS.clone()
    if not options:
        labels[0, 1:] = models[1](input_ids=IDS).logits[0, :-1].argmax(-1)
    for model in models:
        trl_utils.add_fused_lm_head(model.get_base_model(), temperature=0.8, outputs=fields)
        output = model(input_ids=IDS, labels=labels, fused_lm_head=True, **options)
        losses = (output.log_probs * IDS[:, 1:]).sum(), output.entropy.square().sum()
        found.append([*(output[name].float() for name in fields)])
        found[-1] += [gradients(model, loss, retain_graph=True) for loss in losses]
    for ours, theirs in zip(*found, strict=True):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()
    assert max(calls) <= CHUNK and getattr(trl_utils, trl_head.NAME) is stock
