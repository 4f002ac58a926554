"""Files as other converters write them give what the same model does in today's form."""

import base64
import math

import pytest
import torch
from helpers.aliases import original
from helpers.families import YARN, family_file, family_model, output, rope
from helpers.models import byte_level_tokenizer, edited, exact, random_ids, sentencepiece_tokenizer, tiny_file
from helpers.ollama import OLLAMA, as_blob, as_embedding_blob, rewritten
from helpers.support import relative_error

import torch_gguf as tg
from torch_gguf.hf.architectures.dialects import translate

pytestmark = pytest.mark.filterwarnings("error:ignoring the key")

IDS = random_ids(2, 20)


@pytest.mark.parametrize("blob", OLLAMA)
def test_ollamas_blobs(tmp_path, blob):
    family, changes, *_ = OLLAMA[blob]
    model = original(family, **changes)
    path = tg.save_model(model, tmp_path / "a.gguf", None, "Q8_0", torch_only=True)
    loaded = exact(as_blob(path, blob))
    assert relative_error(output(loaded, IDS), output(model, IDS)) < 1e-4
    saved = tg.GGUFFile(tg.save_model(loaded, tmp_path / "b.gguf", torch_only=True))
    assert saved.tensors.keys() <= tg.GGUFFile(path).tensors.keys()


def test_ollamas_embedding_gemma(tmp_path):
    model = family_model("gemma_embedding", num_hidden_layers=6, layer_types=None)
    blob, _, last = as_embedding_blob(tg.save_model(model, tmp_path / "a.gguf"))
    loaded = exact(blob)
    assert relative_error(output(loaded, IDS), output(model, IDS)) < 1e-4
    assert torch.equal(loaded.dense_3.weight, last)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen2", {"use_parallel_residual": True, "attention.layer_norm_epsilon": 1e-5}),
        ("qwen3", {"expert_used_count": 2, "expert_feed_forward_length": 32, "rope.scaling.yarn_beta_fast": 16.0}),
        ("qwen3", {"attention.sliding_window": 2**17, "rope.scaling.original_context_length": 4096}),
        ("bert", {"rope.freq_base": 1e4, "attention.layer_norm_rms_epsilon": 1e-5}),
        ("mamba", {"attention.head_count_kv": 8}),
    ],
)
def test_keys_that_change_nothing_are_passed_over(tmp_path, family, keys):
    path = family_file(tmp_path, family)
    assert torch.equal(output(exact(rewritten(path, keys)), IDS), output(exact(path), IDS))


STANDARD = 1 + 0.1 * math.log(YARN["factor"])


@pytest.mark.parametrize(
    ("family", "keys", "expected"),
    [
        ("qwen3", {"attn_factor": 0.9}, 0.9 * STANDARD),
        ("qwen3", {"attn_factor": STANDARD}, STANDARD),
        ("olmo2", {"attn_factor": 1.25}, 1.25),
        ("qwen3", {"yarn_attn_factor": 1.25}, 1.25),
        ("qwen3", {"yarn_attn_factor": 1 / STANDARD}, STANDARD),
        ("qwen3", {"yarn_attn_factor": 1.0, "yarn_ext_factor": 1.0}, STANDARD),
    ],
)
def test_what_yarns_two_factors_have_meant(tmp_path, family, keys, expected):
    path = rewritten(
        family_file(tmp_path, family, **rope("yarn", **YARN)), {f"rope.scaling.{k}": keys[k] for k in keys}
    )
    assert exact(path).model.rotary_emb.attention_scaling == pytest.approx(expected)


@pytest.mark.parametrize("factor", [1.0, 1 / STANDARD, 1.25])
def test_our_own_factor_is_written_in_both_forms(tmp_path, factor):
    path = family_file(tmp_path, "olmo2", **rope("yarn", **YARN, attention_factor=factor))
    assert exact(path).model.rotary_emb.attention_scaling == pytest.approx(factor)
    assert tg.GGUFFile(path).metadata["olmo2.rope.scaling.attn_factor"] * STANDARD == pytest.approx(factor)


@pytest.mark.parametrize(
    ("architecture", "token", "expected"),
    [
        ("gptoss", "a", "gpt-4o"),
        ("lfm2", "a", "lfm2"),
        ("llama", "<|start_header_id|>", "llama-bpe"),
        ("llama", "[TOOL_CALLS]", "tekken"),
        ("llama", "a", "default"),
    ],
)
def test_a_default_split_is_replaced_where_the_right_one_is_known(architecture, token, expected):
    keys = {
        f"tokenizer.ggml.{key}": value for key, value in [("model", "gpt2"), ("pre", "default"), ("tokens", [token])]
    }
    assert translate(keys | {"general.architecture": architecture}, {})[0]["tokenizer.ggml.pre"] == expected


def test_ollamas_tokenizer_keys():
    metadata = {"general.architecture": "gemma4", "tokenizer.ggml.model": "llama", "tokenizer.ggml.merges": ["a b"]}
    assert translate(metadata, {})[0]["tokenizer.ggml.model"] == "gemma4"
    metadata = {
        "general.architecture": "bert",
        "tokenizer.ggml.precompiled_charsmap": [*base64.b64encode(b"ab").decode()],
    }
    assert translate(metadata, {})[0]["tokenizer.ggml.precompiled_charsmap"] == list(b"ab")


@pytest.mark.parametrize(("architecture", "adds_space"), [("gemma3", False), ("gemma3n", False), ("llama", None)])
def test_only_gemma_is_known_to_put_no_space_before_a_text(architecture, adds_space):
    metadata = {"general.architecture": architecture, "tokenizer.ggml.model": "llama"}
    assert translate(metadata, {})[0].get("tokenizer.ggml.add_space_prefix") is adds_space


def test_gemma_3ns_bytes_are_typed_as_bytes():
    keys = {"tokenizer.ggml.tokens": ["<pad>", "<0x0A>", "a"], "tokenizer.ggml.token_type": [3, 1, 1]}
    assert translate(keys | {"general.architecture": "gemma3n"}, {})[0]["tokenizer.ggml.token_type"] == [3, 6, 1]


def test_ollamas_gemma_gets_a_template(tmp_path):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_tokens(["<start_of_turn>", "<end_of_turn>"], special_tokens=True)
    path = rewritten(
        tg.save_model(family_model("gemma3"), tmp_path / "a.gguf", tokenizer), {"mm.tokens_per_image": 256}
    )
    chat = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]
    turns = "user\ns\n\nu", "model\na", "user\nu"
    expected = "<s>" + "".join(f"<start_of_turn>{turn}<end_of_turn>\n" for turn in turns) + "<start_of_turn>model\n"
    assert tg.load_tokenizer(path).apply_chat_template(chat, tokenize=False, add_generation_prompt=True) == expected
    parts = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hi"}]}]
    assert "user\n<start_of_image>Hi<end_of_turn>" in tg.load_tokenizer(path).apply_chat_template(parts, tokenize=False)


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<s>", "{# was bos_token #}", "  {% if true %}{% endif %}"])
def test_a_chat_prompt_has_one_bos(tmp_path, start):
    path = tiny_file(tmp_path, tokenizer=sentencepiece_tokenizer())
    keys = {"tokenizer.chat_template": start + "{{ messages[0].content }}"}
    for adds in (True, False):
        tokenizer = tg.load_tokenizer(edited(path, keys | {"tokenizer.ggml.add_bos_token": adds}))
        text = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False)
        assert text == "<s>" * (adds or start in ("{{ bos_token }}", "<s>")) + "hi"


def test_turn_markers_end_a_generation_whatever_their_type(tmp_path):
    path = tiny_file(tmp_path, tokenizer=byte_level_tokenizer())
    tokens, types = (list(tg.GGUFFile(path).metadata[f"tokenizer.ggml.{key}"]) for key in ("tokens", "token_type"))
    tokens[-3:], types[-3:] = ["<start_of_turn>", "<end_of_turn>", "</s>"], [1, 1, 1]
    keys = {"tokens": tokens, "token_type": types, "eos_token_ids": [0, 77]}
    path = edited(path, {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    assert sorted(exact(path).generation_config.eos_token_id) == [0, 2, 77, len(tokens) - 2]
    assert tg.load_tokenizer(path).encode("<start_of_turn><end_of_turn>") == [len(tokens) - 3, len(tokens) - 2]


def test_a_config_that_holds_one_end_token_leaves_the_others_to_generation(tmp_path):
    path = tg.save_model(family_model("inkling2_loop"), tmp_path / "a.gguf", byte_level_tokenizer())
    model = exact(edited(path, {"tokenizer.ggml.eos_token_id": 7}))
    assert model.config.eos_token_id == 7 and sorted(model.generation_config.eos_token_id) == [0, 2, 7]
    again = exact(tg.save_model(model, tmp_path / "b.gguf"))
    assert again.generation_config.eos_token_id == model.generation_config.eos_token_id


def test_sampling_settings_wait_until_sampling_is_asked_for(tmp_path):
    keys = {"temp": 0.6, "top_k": 1, "top_p": 0.9, "min_p": 0.0, "mirostat": 2}
    path = edited(plain := tiny_file(tmp_path), {f"general.sampling.{key}": value for key, value in keys.items()})
    model, greedy = exact(path, dequantize=True), exact(plain).generate(IDS, max_new_tokens=6)
    config = model.generation_config
    assert (config.temperature, config.top_k, config.top_p, config.min_p) == (
        0.6,
        1,
        0.9,
        None,
    ) and not config.do_sample
    assert torch.equal(model.generate(IDS, max_new_tokens=6, do_sample=True), greedy)
    model.save_pretrained(tmp_path / "dense")


def test_changed_sampling_settings_reach_the_file(tmp_path):
    keys = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.mirostat": 2}
    model = exact(edited(tiny_file(tmp_path), keys))
    model.generation_config.update(do_sample=True, temperature=0.25, top_k=None, min_p=0.125, suppress_tokens=[5])
    saved = tg.GGUFFile(tg.save_model(model, tmp_path / "b.gguf")).metadata
    sampling = {key.rpartition(".")[2]: value for key, value in saved.items() if ".sampling." in key}
    assert sampling == {"temp": 0.25, "min_p": 0.125, "mirostat": 2}
    assert exact(tmp_path / "b.gguf").generation_config.suppress_tokens == [5]


def test_a_type_of_ik_llama_cpp_is_named(tmp_path):
    data = bytearray((path := tiny_file(tmp_path)).read_bytes())
    data[data.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 16] = 139
    path.write_bytes(data)
    with pytest.raises(tg.GGUFError, match=r"139, which is one of ik_llama\.cpp's"):
        exact(path)
