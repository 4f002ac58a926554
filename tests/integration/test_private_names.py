"""Every private name of another library that the package leans on, and the files that may hold it.

Most are in `torch_gguf/internals`, whose docstrings give the reasons, and whose meanings `test_internals.py` checks.
The others belong to one feature each, and are listed here with the reason and the test of that feature.
"""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import torch_gguf

ROOT = Path(torch_gguf.__file__).parent
NAMES = {
    "internals/of_torch.py": """
        _C _DisableTorchDispatch _SetExcludeDispatchKeyGuard _are_functorch_transforms_active
        _backward_hooks _backward_pre_hooks _buffers _c10d_functional _compiled_call_impl _cuda_clearCublasWorkspaces
        _current_level _ddp_params_and_buffers_to_ignore _dispatch_tls_is_dispatch_key_excluded
        _dispatch_tls_local_include_set _dynamo _empty_strided_cpu _empty_strided_cuda _forward_hooks _forward_pre_hooks
        _global_forward_hooks _global_forward_pre_hooks _has_compatible_shallow_copy_type _init_amx _is_profiler_enabled
        _make_wrapper_subclass _modules _orig_mod _parameters _pin_memory _python_dispatch _pytree _schema
        _set_throw_on_mutable_data_ptr _to_copy _unsafe_view _version""",
    "internals/of_transformers.py": """
        _adapter_model_path _apply_gate _attn_implementation _can_compile_fullgraph _from_pipeline _is_hf_initialized
        _is_quantized _no_split_modules _raise_exceptions_for_missing_entries _skip_keys_device_placement
        _tied_weights_keys""",
    "internals/of_accelerate.py": "_hf_hook _old_forward",
    # Dynamo's limit on recompiling and its dynamic sizes have no public switch. Importing it is slow. test_inductor.py
    "backends/inductor.py": "_dynamo",
    # A table of rules by the names of torch's operators. test_native_operators.py
    "backends/native_operators/elementwise.py": "_to_copy",
    "backends/native_operators/sums.py": "_scaled_dot_product_flash_attention_for_cpu _softmax",
    # Only Inductor knows which compiler it would use. test_selection.py
    "backends/selection.py": "_inductor",
    # Only this tells which of a converter's results diffusers itself drops. test_diffusion_families.py
    "checkpoint/diffusion/converters.py": "_keys_to_ignore_on_load_unexpected",
    # `modules=` would skip the default modules of each class, and the saved settings. test_sentence_transformers.py
    "hf/by_name/sentences.py": "_load_default_modules _load_modules _parse_model_config",
    # Our loops take the place of transformers' own. test_loop.py and test_prediction.py
    "hf/decoding/assisted.py": "_assisted_decoding _is_user_defined _prefill",
    "hf/decoding/loop.py": "_is_user_defined _pad_token_tensor _prefill _sample _update_model_kwargs_for_generation",
    # The last two are attributes in the first release's pickles. test_released.py
    "hf/decoding/compile.py": "_assisted_decoding _sample _prepare_cache_for_generation _valid_auto_compile_criteria",
    # A cache layer's tensor that is no state. test_compile.py
    "hf/decoding/static_cache.py": "_sliding_window_tensor",
    # Only this shows the router logits that transformers' hooks have collected. test_layer_pieces.py
    "hf/fused/layer_pieces.py": "_active_collector",
    # TRL has no setting for its chunked loss. test_trl.py
    "hf/fused/trl_head.py": "_ChunkedLogProbFunction",
    # A processor reads it from each of its parts when it is saved. test_images.py
    "hf/loading/processor.py": "_auto_class",
    # Without it, AOTAutograd cannot cache a graph with packed weights. test_tensor.py
    "tensor/packed.py": "_stable_hash_for_caching",
}
# Names whose loss no test on a CPU would notice, by a module whose source must still have them.
STILL_IN_SOURCE = {
    "torch._inductor.cudagraph_trees": "_cuda_clearCublasWorkspaces",
    "torch._inductor.codegen.wrapper": "_empty_strided_cuda",
    "torch._functorch._aot_autograd.autograd_cache": "_stable_hash_for_caching",
    "transformers.pipelines": "_from_pipeline",
}
# Documented, in spite of the underscore: Python's own, and the methods that a quantizer or a wrapt proxy defines.
DOCUMENTED = """_asdict _exit _fields _make _replace _dequantize _process_model_after_weight_loading
    _process_model_before_weight_loading _self_load"""
OURS = """_base_rows _drafts _gguf_origin _is_gathered _loops _on_read _packed_as _recorder _stand_in _stock_class
    _trains_its_members"""  # attributes that we put on other objects


def names_in(path):
    """The private names that a file takes from other objects, those that it defines, and its strings."""
    used, defined, spelled = set(), set(), set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                defined.add(name)
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                defined.add(name)
            case ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))) | ast.keyword(str(name)):
                used.add(name)
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(str(name)), *_]):
                used.add(name)
            case ast.Call(ast.Attribute(_, "get" | "pop"), [ast.Constant(str(name)), *_]):
                used.add(name)
            case ast.Constant(str(name)):  # Outside `internals` it may also be the end of a tensor's name.
                (used if path.parent.name == "internals" else spelled).add(name)
            case ast.ImportFrom(module) if not module.startswith("torch_gguf"):
                used.update(module.split("."), (alias.name for alias in node.names))
    return {name for name in used if re.fullmatch(r"_[a-zA-Z]\w*", name)}, defined, spelled


def test_each_name_is_listed_and_stays_in_its_files():
    files = {path.relative_to(ROOT).as_posix(): names_in(path) for path in ROOT.rglob("*.py")}
    listed = {name for names in NAMES.values() for name in names.split()}
    allowed = {*DOCUMENTED.split(), *OURS.split()}.union(*(defined for _, defined, _ in files.values())) - listed
    found = {}
    for file, (used, defined, spelled) in files.items():
        own = set(NAMES.get(file, "").split())
        if names := (used - allowed - defined) | (own & (defined | spelled)):
            found[file] = names
    assert found == {file: set(names.split()) for file, names in NAMES.items()}


@pytest.mark.parametrize(("module", "name"), STILL_IN_SOURCE.items())
def test_a_name_is_still_in_use(module, name):
    assert re.search(rf"\b{name}\b", inspect.getsource(pkgutil.resolve_name(module)))
