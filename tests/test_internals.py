"""What each private name in `torch_gguf.internals` means. A release that changes one fails here, by name."""

import copy

import accelerate
import pytest
import torch
import transformers
from helpers.models import exact, tiny_file, tiny_model
from torch import nn
from torch.autograd import forward_ad
from transformers.utils import cached_file

from torch_gguf.internals import of_accelerate, of_torch, of_transformers


class Seeing(of_torch.TorchDispatchMode):
    """Lists the operators that it is given, each with the result of `ask`."""

    def __init__(self, ask=lambda: None):
        super().__init__()
        self.ask, self.seen = ask, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen[func] = self.ask()
        return func(*args, **kwargs or {})


def test_the_operators_that_a_mode_is_given():
    x, weight = torch.ones(2, 3, 4), torch.ones(4, 5)
    with Seeing() as mode:
        x.double(), x @ weight
        with of_torch.without_dispatch_modes():
            x.sin()
    assert {of_torch.TO_COPY, of_torch.UNSAFE_VIEW} <= mode.seen.keys()
    assert torch.ops.aten.sin.default not in mode.seen
    assert of_torch.MAY_ASSIGN_DATA(x, weight) and not of_torch.MAY_ASSIGN_DATA(x, x.to_sparse())


def test_torch_functions_can_be_turned_off():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            raise KeyError

    x = torch.ones(2).as_subclass(Refusing)
    with pytest.raises(KeyError):
        x.sum()
    with of_torch.without_subclass_functions(), torch.device("meta"):
        assert x.sum() == 2 and torch.ones(1).is_meta
    with torch.device("meta"), of_torch.without_torch_functions():
        assert x.sum() == 2 and torch.ones(1).is_cpu


def test_trees_take_in_the_outputs_of_models():
    x = torch.ones(1)
    tree = [transformers.modeling_outputs.CausalLMOutput(logits=x), {"n": 3}]
    leaves, structure = of_torch.tree_flatten(tree)
    assert leaves == of_torch.tree_leaves(tree) == [x, 3] and structure.unflatten(leaves) == tree
    assert of_torch.tree_map_only(torch.Tensor, torch.neg, tree)[0].logits == -1


def test_a_dicts_version_changes_with_each_write():
    values = {"a": 1}
    version = of_torch.dict_version(values)
    assert values["a"] and of_torch.dict_version(values) == version
    values["a"] = 2
    assert of_torch.dict_version(values) != version


def test_a_schema_tells_writes_and_views():
    add, add_, out, t = (
        of_torch.schema_of(op)
        for op in (
            torch.ops.aten.add.Tensor,
            torch.ops.aten.add_.Tensor,
            torch.ops.aten.add.out,
            torch.ops.aten.t.default,
        )
    )
    assert add_.is_mutable and add_.arguments[0].alias_info.is_write and not add.is_mutable
    assert not t.arguments[0].alias_info.is_write and not add.arguments[0].alias_info
    assert [argument.name for argument in out.arguments if argument.is_out] == ["out"]


def test_a_tensor_without_storage_gives_no_address():
    class Hollow(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *args: NotImplemented)

    tensor = of_torch.without_storage(Hollow, (2, 3), (1, 2), dtype=torch.float16)
    assert (tensor.shape, tensor.stride(), tensor.dtype) == ((2, 3), (1, 2), torch.float16)
    with pytest.raises(RuntimeError, match="data pointer"):
        tensor.data_ptr()


def test_writes_below_the_dispatcher_count_only_on_request():
    x = torch.ones(2)

    def write():
        x.add_(1)
        unseen = of_torch.write_count(x)
        with of_torch.counting_writes():
            x.add_(1)
        return unseen, of_torch.write_count(x), of_torch.is_below_autograd()

    with Seeing(write) as mode:
        torch.ops.aten.relu_.default(torch.empty(0))
    assert mode.seen[torch.ops.aten.relu_.default][1:] == (of_torch.write_count(x), True)
    unseen, seen, _ = mode.seen[torch.ops.aten.relu_.default]
    assert seen == unseen + 1 and not of_torch.is_below_autograd()


def test_a_direct_allocation():
    made = of_torch.direct_allocator(torch.device("cpu"))((2, 3), (1, 2), torch.int8)
    assert (made.shape, made.stride(), made.dtype) == ((2, 3), (1, 2), torch.int8)
    assert torch.cpu.get_capabilities().get("amx_tile") or not of_torch.may_use_amx()


@pytest.mark.parametrize(
    ("state", "context"),
    [
        (of_torch.has_dispatch_mode, Seeing),
        (of_torch.in_forward_mode, forward_ad.dual_level),
        (of_torch.is_profiling, torch.autograd.profiler.profile),
    ],
)
def test_a_state_is_told_while_it_lasts(state, context):
    with context():
        assert state()
    assert not state()


def test_a_transform_is_told():
    states = []
    torch.vmap(lambda x: states.append((of_torch.in_func_transform(), of_torch.has_dispatch_mode())) or x)(
        torch.ones(1)
    )
    assert states == [(True, True)] and not of_torch.in_func_transform()


def test_a_modules_own_members():
    norm = nn.BatchNorm1d(2)
    outer = nn.Sequential(norm)
    assert of_torch.own_children(outer) == {"0": norm} and not of_torch.own_parameters(outer)
    assert of_torch.own_parameters(norm) == dict(norm.named_parameters())
    assert of_torch.own_buffers(norm) == dict(norm.named_buffers())
    assert not list(of_torch.with_parameters(norm, {}).parameters()) and norm.weight is not None

    of_torch.replace_children(twin := copy.copy(outer), {"0": (other := nn.ReLU())})
    assert [*twin] == [*of_torch.with_children(outer, {"0": other})] == [other] and [*outer] == [norm]


def test_each_kind_of_hook_is_found():
    layer, calls = nn.Identity(), []
    asks = {
        layer.register_forward_hook: of_torch.forward_hooks,
        layer.register_forward_pre_hook: of_torch.forward_pre_hooks,
        layer.register_full_backward_hook: of_torch.has_backward_hooks,
        layer.register_full_backward_pre_hook: of_torch.has_backward_hooks,
        nn.modules.module.register_module_forward_hook: lambda _: of_torch.has_global_hooks(),
        nn.modules.module.register_module_forward_pre_hook: lambda _: of_torch.has_global_hooks(),
    }
    for register, ask in asks.items():
        with register(print):
            assert ask(layer)
        assert not ask(layer)
    layer.register_forward_hook(lambda *_: calls.append(1))
    of_torch.without_forward_hooks(layer)(0), layer(0)
    assert calls == [1]


def test_compiled_modules():
    layer = nn.Identity()
    assert getattr(torch.compile(layer, backend="eager"), of_torch.COMPILED_MODULE) is layer
    assert not of_torch.is_compiled_in_place(layer)
    layer.compile(backend="eager")
    assert of_torch.is_compiled_in_place(layer)


def test_ddp_takes_the_names_to_ignore_from_this_attribute():
    layer = nn.Linear(1, 1)
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(layer, ["bias"])
    assert getattr(layer, of_torch.IGNORED_BY_DDP) == ["bias"]


def test_accelerates_hook_calls_the_wrapped_forward():
    layer, hook = nn.Identity(), accelerate.hooks.ModelHook()
    assert of_accelerate.hook_of(layer) is None
    accelerate.hooks.add_hook_to_module(layer, hook)
    setattr(layer, of_accelerate.WRAPPED_FORWARD, lambda x: -x)
    assert of_accelerate.hook_of(layer) is hook and layer(1) == -1


def test_what_a_model_says_of_itself():
    model = tiny_model()
    assert of_transformers.attention_of(model.config) == "sdpa"
    model.set_attn_implementation("eager")
    assert of_transformers.attention_of(model.config) == "eager"
    assert list(of_transformers.unsplittable_classes(model)) == ["LlamaDecoderLayer"]
    assert {"past_key_values", "cache"} & set(of_transformers.unmoved_arguments(model))
    assert of_transformers.runs_on_static_cache(model)
    assert not of_transformers.runs_on_static_cache(transformers.PreTrainedModel)


def test_a_config_remembers_its_quantizer(tmp_path):
    model = exact(tiny_file(tmp_path))
    assert of_transformers.was_quantized(model.dequantize().config)
    assert not of_transformers.was_quantized(tiny_model().config)


def test_an_initialized_module_keeps_its_values():
    model = transformers.LlamaModel(tiny_model().config)
    model.embed_tokens, model.norm = nn.Embedding(4, 4), nn.LayerNorm(4)
    for weight in (model.embed_tokens.weight, model.norm.weight):
        weight.data.fill_(7)
    of_transformers.mark_initialized(model.embed_tokens)
    model.initialize_weights()
    assert (model.embed_tokens.weight == 7).all() and (model.norm.weight == 1).all()


def test_an_untied_head_survives_tying():
    model = tiny_model(tie_word_embeddings=True)
    own = model.lm_head.weight = nn.Parameter(model.lm_head.weight.clone())
    of_transformers.untie(model, ["lm_head.weight"])
    model.tie_weights()
    assert model.lm_head.weight is own
    of_transformers.restore_ties(model)
    model.tie_weights()
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_the_gate_of_experts_is_between_their_matmuls():
    experts = tiny_model("Mixtral", num_local_experts=2).model.layers[0].mlp.experts
    x, first = torch.randn(1, 64), torch.zeros(1, 1, dtype=torch.long)
    by_hand = of_transformers.gate_of(experts)(x @ experts.gate_up_proj[0].T) @ experts.down_proj[0].T
    torch.testing.assert_close(by_hand, experts(x, first, torch.ones(1, 1)))


def test_a_missing_file_raises_unless_told_not_to(tmp_path):
    assert cached_file(tmp_path, "absent", **{of_transformers.RAISES_IF_MISSING: False}) is None
    with pytest.raises(OSError):
        cached_file(tmp_path, "absent")
