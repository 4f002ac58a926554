"""Every private name of another library that the package leans on. A new one must be listed, and each must still exist.

Many are read with a default, so a renamed one would fail in silence. The tests of each feature check what they mean.
"""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import torch_gguf

ATTRIBUTES = {
    "torch": "_C _assert_async _dynamo _inductor.cpp_builder _subclasses",
    "torch._C": """_AutoDispatchBelowAutograd _DisableAutocast _DisableTorchDispatch _SetExcludeDispatchKeyGuard
        _are_functorch_transforms_active _current_graph_task_id _disabled_torch_function_impl
        _dispatch_has_kernel_for_dispatch_key _dispatch_tls_is_dispatch_key_excluded _dispatch_tls_local_include_set
        _is_any_autocast_enabled _is_torch_function_mode_enabled _set_throw_on_mutable_data_ptr""",
    "torch:_C._dynamo.guards": "_empty_strided_cpu _empty_strided_cuda",
    "torch.autograd.forward_ad": "_current_level",
    "torch.autograd.profiler": "_is_profiler_enabled",
    "torch.cpu": "_init_amx _is_avx512_bf16_supported",
    "torch.nn.modules.module": "_global_forward_hooks _global_forward_pre_hooks",
    "torch:ops": "_c10d_functional.wait_tensor",
    "torch:ops.aten": "_has_compatible_shallow_copy_type _local_scalar_dense _pin_memory _to_copy _unsafe_view",
    "torch:ops.aten.add.Tensor": "_can_decompose _op_dk _overloadname _schema",
    "torch:Tensor": "_make_wrapper_subclass _version",
    "os:environ": "_data",
    "peft.tuners.lora:LoraLayer": "_check_forward_args",
    "torch.utils": "_python_dispatch _pytree",
    "huggingface_hub.serialization": "_base",
    "transformers:GenerationMixin": """_assisted_decoding _prefill _prepare_cache_for_generation _sample
        _update_model_kwargs_for_generation _valid_auto_compile_criteria""",
    "transformers:PreTrainedModel": """_can_compile_fullgraph _from_config _hf_peft_config_loaded _no_split_modules
        _skip_keys_device_placement _tied_weights_keys""",
    "transformers:PreTrainedConfig": "_attn_implementation",
    "sentence_transformers:SentenceTransformer": "_load_default_modules _load_modules _parse_model_config",
    "trl.trainer.utils": "_ChunkedLogProbFunction",
}
# Attributes of instances, and keys, by the source that sets or reads them.
IN_SOURCE = {
    "accelerate.hooks": "_hf_hook _old_forward",
    "diffusers.models.modeling_utils": "_keys_to_ignore_on_load_unexpected",
    "torch._dynamo.eval_frame": "_orig_mod",
    "torch.distributed.tensor._api": "_local_tensor",
    "torch.nn.modules.module": """_backward_hooks _backward_pre_hooks _buffers _compiled_call_impl _forward_hooks
        _forward_pre_hooks _modules _non_persistent_buffers_set _parameters""",
    "torch.nn.parallel.distributed": "_ddp_params_and_buffers_to_ignore",
    "torch._inductor.cudagraph_trees": "_cuda_clearCublasWorkspaces",
    "transformers.cache_utils": "_sliding_window_tensor",
    "transformers.configuration_utils": "_is_quantized _name_or_path",
    "transformers.generation.utils": "_from_model_config _is_user_defined _pad_token_tensor",
    "transformers.integrations.moe": "_apply_gate",
    "transformers.modeling_utils": "_is_hf_initialized _loss_function",
    "transformers.models.auto.auto_factory": "_adapter_model_path",
    "transformers.pipelines": "_from_pipeline",
    "transformers.tokenization_utils_tokenizers": "_tokenizer",
    "transformers.utils.generic": "_global_mapping _local_mapping",
    "transformers.utils.hub": "_raise_exceptions_for_missing_entries",
}
PUBLIC_IN_PYTHON = {"_asdict", "_exit", "_fields", "_make", "_replace"}
OURS = """_base_rows _drafts _gguf_origin _is_gathered _loops _on_read _packed_as _recorder _stand_in _stock_class
    _trains_its_members"""  # attributes that we put on other objects


def pairs(table):
    return [(place, name) for place, names in table.items() for name in names.split()]


def used_and_defined():
    used, defined = set(), set()
    for path in Path(torch_gguf.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case (
                    ast.FunctionDef(name)
                    | ast.AsyncFunctionDef(name)
                    | ast.ClassDef(name)
                    | ast.Name(name, ast.Store())
                ):
                    defined.add(name)
                case ast.Attribute(ast.Name("self"), name, ast.Store()):
                    defined.add(name)
                case ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
                    used.add(name)
                case ast.Call(ast.Name("getattr" | "hasattr"), [_, ast.Constant(str(name)), *_]):
                    used.add(name)
                case ast.Call(ast.Attribute(_, "get" | "pop"), [ast.Constant(str(name)), *_]):
                    used.add(name)
                case ast.ImportFrom(module) if not module.startswith("torch_gguf"):
                    used.update(module.split("."), (alias.name for alias in node.names))
    return {name for name in used if re.fullmatch(r"_[a-zA-Z]\w*", name)}, defined


def test_the_list_is_whole_and_no_longer():
    used, defined = used_and_defined()
    listed = {name.split(".")[0] for _, name in pairs(ATTRIBUTES) + pairs(IN_SOURCE)}
    assert used - defined - PUBLIC_IN_PYTHON - set(OURS.split()) - listed == set()
    source = "".join(path.read_text("utf-8") for path in Path(torch_gguf.__file__).parent.rglob("*.py"))
    assert {name for name in listed if not re.search(rf"\b{name}\b", source)} == set()


@pytest.mark.parametrize(("place", "name"), pairs(ATTRIBUTES))
def test_an_attribute_is_still_there(place, name):
    pkgutil.resolve_name(f"{place}.{name}")  # which raises if it is not


@pytest.mark.parametrize(("module", "name"), pairs(IN_SOURCE))
def test_a_name_is_still_in_use(module, name):
    assert re.search(rf"\b{name}\b", inspect.getsource(pkgutil.resolve_name(module)))
