import copy
import pickle
import sys
import weakref
from dataclasses import replace

import pytest
import torch
import transformers
from helpers.families import family_file, rope
from helpers.models import VOCAB_SIZE, edited, exact, peer, random_ids, tiny_file, tiny_model
from helpers.support import relative_error

import torch_gguf as tg
from torch_gguf.cli.answering import without_collection
from torch_gguf.hf import architectures
from torch_gguf.hf.loading import building

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # such as the one for dequantizing a packed weight

IDS = random_ids(2, 48)


def extended(kind, original, **parameters):
    return rope(kind, factor=1024 / original, original_max_position_embeddings=original, **parameters)


LONG_FACTORS = {"short_factor": [1 + i / 16 for i in range(16)], "long_factor": [1 + i / 2 for i in range(16)]}
VARIANTS = {
    "biases": ("Llama", {"attention_bias": True, "mlp_bias": True}),
    "tied": ("Llama", {"tie_word_embeddings": True}),
    "odd_rows": ("Llama", {"intermediate_size": 72}),
    "linear": ("Llama", rope("linear", factor=2.5)),
    "llama3": ("Llama", extended("llama3", 128, low_freq_factor=1.5, high_freq_factor=8.0)),
    "llama3_narrow": ("Llama", extended("llama3", 128, low_freq_factor=1.0, high_freq_factor=1.1)),
    "yarn": ("Qwen3", extended("yarn", 64, attention_factor=1.5, beta_fast=8.0, beta_slow=0.5, truncate=False)),
    "longrope_short": ("Llama", extended("longrope", 64, **LONG_FACTORS)),
    "longrope_long": ("Llama", extended("longrope", 32, **LONG_FACTORS)),
    "sliding_window": ("Mistral", {"sliding_window": 8}),
    "uneven_heads": ("Mistral", {"num_attention_heads": 6, "sliding_window": None}),
    "qwen2": ("Qwen2", {}),
    "qwen3_biases": ("Qwen3", {"attention_bias": True}),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_file(tmp_path_factory.mktemp("model"), attention_bias=True, tie_word_embeddings=True)


@torch.no_grad()
def logits(model, ids=IDS):
    return model(ids).logits


@pytest.mark.parametrize("variant", VARIANTS)
def test_our_conversion_matches_the_original_model(tmp_path, variant):
    family, settings = VARIANTS[variant]
    model, original = exact(tiny_file(tmp_path, family, **settings)), tiny_model(family, **settings)
    assert type(model) is type(original)
    assert relative_error(logits(model), logits(original)) < 1e-4
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(model))


def test_llama_3s_rope_parameters_are_recovered_from_their_tensor(tmp_path):
    scaling = {
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    settings = rope("llama3", rope_theta=5e5, **scaling)
    model = tg.from_pretrained(tiny_file(tmp_path, head_dim=64, max_position_embeddings=2**17, **settings))
    assert model.config.rope_parameters == settings["rope_parameters"]


def test_a_real_model_matches_its_dequantized_twin():
    path = peer("models/smollm2-135m-Q4_K_M.gguf")
    ids = tg.load_tokenizer(path)(
        "Paris is the capital of France. Rome is the capital of", return_tensors="pt"
    ).input_ids
    dense = logits(tg.from_pretrained(path, dequantize=True), ids)
    assert (logits(exact(path), ids) - dense).abs().max() < 1e-3
    assert logits(tg.from_pretrained(path), ids)[0, -1].argmax() == dense[0, -1].argmax()


def test_weights_stay_packed_frozen_tied_and_in_the_map(path):
    before = path.read_bytes()
    model = tg.from_pretrained(path)
    linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    assert len(linears) == 15 and all(type(module) is tg.QuantLinear for module in linears)
    assert all(module.weight.precision == "fast" and not module.weight.requires_grad for module in linears)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert not model.training and model.dtype == torch.float32

    infos = tg.GGUFFile(path).tensors.values()
    start = model.lm_head.weight.data_ptr()  # the file's first tensor
    assert {weight.data_ptr() - start for weight in model.parameters()} == {info.offset for info in infos}
    assert model.get_memory_footprint(return_buffers=False) == sum(info.nbytes for info in infos)
    assert path.read_bytes() == before


@pytest.mark.parametrize("dequantize", [False, True])
def test_a_load_builds_one_model(path, dequantize):
    def note(parent, name, child):
        built.extend([parent] * (name == "lm_head"))

    built = []
    with torch.nn.modules.module.register_module_module_registration_hook(note):
        model = exact(path, dequantize=dequantize)
    assert built == [model] and type(model) is transformers.LlamaForCausalLM


def test_a_load_frees_its_temporaries_without_a_collection(path, monkeypatch):
    def weights_of(description, request, empty):
        requests.append(weakref.ref(request))  # which is held wherever the tensors are
        return stock(description, request, empty)

    requests, stock = [], building.weights_of
    monkeypatch.setattr(building, "weights_of", weights_of)
    with without_collection():
        exact(path)
        assert [request() for request in requests] == [None]


def test_dequantize_gives_an_ordinary_model(path, tmp_path):
    model = tg.from_pretrained(path, dequantize=True)
    assert all(type(weight) is torch.nn.Parameter and weight.requires_grad for weight in model.parameters())
    model.save_pretrained(tmp_path)
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=False)
    assert relative_error(logits(reloaded), logits(exact(path))) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, "float16"])
def test_dtype(path, dtype):
    model = exact(path, dtype=dtype)
    assert {weight.dtype for weight in model.parameters()} == {model.dtype} and str(dtype) in str(model.dtype)
    assert relative_error(logits(model), logits(exact(path))) < 0.05


def test_dtype_comes_before_its_older_name(path):
    assert exact(path, dtype=torch.bfloat16, torch_dtype=None).dtype == torch.bfloat16
    assert exact(path, torch_dtype=torch.float16).dtype == torch.float16


def test_a_callers_generation_config_replaces_the_files(path):
    own = transformers.GenerationConfig(do_sample=True, temperature=0.5, suppress_tokens=[7])
    config = exact(edited(path, {"general.sampling.temp": 2.0}), generation_config=own).generation_config
    assert (config.temperature, config.suppress_tokens) == (0.5, [7])


def test_a_dense_file_keeps_its_dtype(path):
    dense = {name: t.dequantize().bfloat16() for name, t in tg.load_file(path).items() if isinstance(t, tg.GGUFTensor)}
    model = tg.from_pretrained(edited(path, tensors=dense))
    assert model.dtype == torch.bfloat16 and relative_error(logits(model), logits(exact(path))) < 0.05


@pytest.mark.parametrize("device_map", ["cpu", "auto"])
def test_device_map(path, device_map):
    model = exact(path, device_map=device_map, dtype=torch.float32)
    assert relative_error(logits(model, IDS.to(model.device)), logits(exact(path))) < 1e-4


def test_config_class_and_attention_can_be_chosen(path):
    model = exact(path, attn_implementation="eager", max_position_embeddings=99)
    assert (model.config._attn_implementation, model.config.max_position_embeddings) == ("eager", 99)

    config = copy.deepcopy(model.config)
    config.rms_norm_eps = 0.5
    assert exact(path, config=config).model.norm.variance_epsilon == 0.5

    base = exact(path, model_class=transformers.LlamaModel)
    assert type(base.layers[0].mlp.up_proj) is tg.QuantLinear
    assert relative_error(base(IDS).last_hidden_state, model.model(IDS).last_hidden_state) < 1e-5


def test_another_class_gets_the_constants_that_a_file_holds_as_keys(tmp_path):
    path = family_file(tmp_path, "qwen4_exp")
    base = exact(path, model_class=transformers.Qwen4ExpTextModel)
    assert torch.equal(base(IDS).last_hidden_state, exact(path).model(IDS).last_hidden_state)


@pytest.mark.parametrize(
    "options", [{"precision": "best"}, {"dtype": "int8"}, {"model_class": transformers.AutoModel}, {"revison": "main"}]
)
def test_a_bad_argument_is_named(path, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        tg.from_pretrained(path, **options)


def test_fused_projections_with_biases(path):
    tensors, fused = tg.load_file(path), {}
    for name in ("weight", "bias"):
        parts = [f"blk.0.attn_{part}.{name}" for part in "qkv"]
        fused |= {f"blk.0.attn_qkv.{name}": torch.cat([tensors[part] for part in parts]), **dict.fromkeys(parts)}
    assert torch.equal(logits(exact(edited(path, tensors=fused))), logits(exact(path)))


def test_absent_keys_mean_what_gguf_says_not_what_the_config_class_does(tmp_path):
    settings = {"head_dim": 16, "num_key_value_heads": 4, **rope("linear", factor=2.0, rope_theta=1e4)}
    optional = ["attention.head_count_kv", "attention.key_length", "attention.value_length", "rope.dimension_count"]
    optional += ["rope.freq_base", "vocab_size", "rope.scaling.type", "rope.scaling.factor"]
    changes = {f"qwen3.{key}": None for key in optional} | {"qwen3.rope.scale_linear": 2.0}
    changes |= {"qwen3.feed_forward_length": [96, 96], "qwen3.expert_count": 0, "quantize.imatrix.file": "x"}
    model = exact(edited(tiny_file(tmp_path, "Qwen3", **settings), changes))
    assert relative_error(logits(model), logits(tiny_model("Qwen3", **settings))) < 1e-4
    assert model.generation_config.eos_token_id is None


def test_generation_stops_at_every_end_token(path):
    tokens = [f"<{id}>" for id in range(VOCAB_SIZE)]
    tokens[7:9] = "<|im_end|>", "</s>"
    third = int(exact(path).generate(IDS[:1], max_new_tokens=1)[0, -1])
    keys = {
        "tokens": tokens,
        "eos_token_id": 5,
        "eot_token_id": 6,
        "eom_token_id": third,
        "padding_token_id": 2**32 - 1,
    }
    model = exact(edited(path, {f"tokenizer.ggml.{key}": value for key, value in keys.items()}))
    assert model.generation_config.eos_token_id == [5, 6, third, 7]
    assert model.generate(IDS[:1], max_new_tokens=9).shape[1] == IDS.shape[1] + 1


def test_suppressed_tokens_are_never_generated(path):
    likeliest = int(exact(path).generate(IDS[:1], max_new_tokens=1)[0, -1])
    model = exact(edited(path, {"tokenizer.ggml.suppress_tokens": [likeliest]}))
    assert model.generate(IDS[:1], max_new_tokens=1)[0, -1] != likeliest


def test_a_family_that_transformers_lacks_names_the_version_that_has_it(path, monkeypatch):
    monkeypatch.setattr(architectures, "ARCHITECTURES", [replace(architectures.text.llama.LLAMA, since="99.1")])
    with pytest.raises(tg.GGUFError, match=r"LlamaForCausalLM of transformers 99\.1 or later"):
        tg.from_pretrained(path)
    monkeypatch.setattr(architectures, "ARCHITECTURES", [replace(architectures.text.llama.LLAMA, model_class="Absent")])
    with pytest.raises(tg.GGUFError, match=r"Absent of transformers 5\.17 or later"):
        tg.from_pretrained(path)


def test_a_key_that_gguf_does_not_define_is_reported(path):
    with pytest.warns(UserWarning, match=r"llama\.flavour"):
        tg.from_pretrained(edited(path, {"llama.flavour": "mint"}))


REFUSED = {
    "'rwkv6' is not supported, only .*bert, .*qwen35.*load_file.*load_into": ({"general.architecture": "rwkv6"}, {}),
    "a LoRA adapter": ({"general.type": "adapter"}, {}),
    "adapter, not a model": ({"general.type": None, "adapter.type": "lora"}, {}),
    "an importance matrix": ({"general.type": "imatrix"}, {}),
    "hidden_activation": ({"llama.hidden_activation": "gelu"}, {}),
    "nextn_predict_layers": ({"llama.nextn_predict_layers": 2}, {}),
    "projector": ({"general.architecture": "clip"}, {}),
    "expert_used_count' is missing": ({"llama.expert_count": 8}, {}),
    "embedding_length' is missing": ({"llama.embedding_length": None}, {}),
    "must be an integer": ({"llama.block_count": "two"}, {}),
    "block_count is 100000000": ({"llama.block_count": 10**8}, {}),
    "cannot be 0": ({"llama.attention.head_count": 0}, {}),
    "3 key-value heads": ({"llama.attention.head_count_kv": 3}, {}),
    "differs between layers": ({"llama.feed_forward_length": [96, 64]}, {}),
    "rope.dimension_count": ({"llama.rope.dimension_count": 16}, {}),
    "logit_scale": ({"llama.logit_scale": 0.5}, {}),
    "type 'spiral'": ({"llama.rope.scaling.type": "spiral"}, {}),
    "type 'longrope'": ({"llama.rope.scaling.type": "longrope"}, {}),
    "the heads need": ({}, {"rope_freqs.weight": torch.ones(3)}),
    "missing: 'blk.1.ffn_up.weight'": ({}, {"blk.1.ffn_up.weight": None}),
    "missing: 'blk.0.attn_output.bias'": ({}, {"blk.0.attn_output.bias": None}),
    "unused: 'blk.1": ({"llama.block_count": 1}, {}),
    "must hold one scale": ({}, {"blk.0.ffn_up.scale": torch.ones(96)}),
    "not finite": ({}, {"blk.0.ffn_up.scale": torch.tensor([torch.nan])}),
    "the model needs": ({"llama.feed_forward_length": 128}, {}),
    "not weights": ({}, {"output_norm.weight": torch.ones(64, dtype=torch.int32)}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_loaded_exactly_is_refused(path, cause):
    with pytest.raises(tg.GGUFError, match=f"edited.gguf: .*{cause}"):
        tg.from_pretrained(edited(path, *REFUSED[cause]))


def test_plain_torch_compile_has_no_graph_break(path):
    model = exact(path)
    assert relative_error(logits(torch.compile(model, fullgraph=True, backend="aot_eager")), logits(model)) < 1e-5


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a private map need not follow its file")
def test_rows_that_are_in_order_stay_the_files_own_pages(tmp_path):
    path = family_file(tmp_path, "qwen3_5", linear_num_key_heads=6)
    blocks = tg.from_pretrained(path).model.layers[0].linear_attn.in_proj_qkv.weight.blocks
    assert blocks.any()
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert not blocks.any()
