import pytest
import transformers
from models import TEXTS, byte_level_tokenizer, edited, llama_tokenize, peer, sentencepiece_tokenizer, tiny_file

import torch_gguf as tg
from torch_gguf.hf.tokenizer.splits import SPLITS

VOCABULARIES = [
    "deepseek-coder",
    "deepseek-llm",
    "falcon",
    "gpt-2",
    "llama-spm",
    "mpt",
    "phi-3",
    "refact",
    "starcoder",
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_file(tmp_path_factory.mktemp("model"), tokenizer=byte_level_tokenizer())


def check_against_expected_ids(path):
    tokenizer = tg.load_tokenizer(path)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert ids == [int(id) for id in line.split()], text
        assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("name", VOCABULARIES)
def test_llama_cpps_test_vectors(reference_data, name):
    check_against_expected_ids(reference_data / "vocab" / f"ggml-vocab-{name}.gguf")


@pytest.mark.parametrize("name", ["llama-bpe", "qwen2"])
def test_the_test_vectors_in_llama_cpps_source(name):
    check_against_expected_ids(peer(f"llama*/vendor/llama.cpp/models/ggml-vocab-{name}.gguf"))


@pytest.mark.parametrize(
    "name", [name if name == "tekken" else pytest.param(name, marks=pytest.mark.exhaustive) for name in SPLITS]
)
def test_each_pre_tokenizer_agrees_with_llama_tokenize(tmp_path, name):
    # A large vocabulary that merges across digits and punctuation, so that a wrong cut shows.
    metadata = tg.GGUFFile(peer("llama*/vendor/llama.cpp/models/ggml-vocab-llama-bpe.gguf")).metadata
    tg.save_file({}, tmp_path / "a.gguf", metadata | {"tokenizer.ggml.pre": name})
    text = "<|eot_id|>".join(TEXTS)
    assert tg.load_tokenizer(tmp_path / "a.gguf").encode(text) == llama_tokenize(tmp_path / "a.gguf", text, tmp_path)


def test_sentencepiece_agrees_with_llama_tokenize_around_special_tokens(reference_data, tmp_path):
    path, text = reference_data / "vocab/ggml-vocab-llama-spm.gguf", "</s><s>".join(TEXTS)
    assert tg.load_tokenizer(path).encode(text) == llama_tokenize(path, text, tmp_path)


@pytest.mark.parametrize("build", [byte_level_tokenizer, sentencepiece_tokenizer])
def test_a_tokenizer_survives_conversion_and_saving(tmp_path, build):
    original = build()
    loaded = tg.load_tokenizer(tiny_file(tmp_path, tokenizer=original))
    loaded.save_pretrained(tmp_path / "saved")
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    for text in [*TEXTS, f"a{original.eos_token}b"]:
        assert saved.encode(text) == loaded.encode(text) == original.encode(text)
    assert [loaded.decode(loaded.encode(text), skip_special_tokens=True) for text in TEXTS] == TEXTS
    assert (loaded.bos_token, loaded.eos_token) == (original.bos_token, original.eos_token)


@pytest.mark.parametrize("build", [byte_level_tokenizer, sentencepiece_tokenizer])
def test_llama_cpp_gives_a_converted_tokenizers_ids(tmp_path, build):
    original, text = build(), "".join(TEXTS) + "<think><|im_end|></s>a"
    assert llama_tokenize(tiny_file(tmp_path, tokenizer=original), text, tmp_path) == original.encode(text)


def test_control_tokens_are_special_and_user_defined_ones_are_not(path):
    tokenizer = tg.load_tokenizer(path)
    ids = tokenizer.encode("<|im_start|><think><|im_end|>")
    assert len(ids) == 3 and tokenizer.decode(ids, skip_special_tokens=True) == "<think>"


def test_flags_options_and_named_templates(path):
    keys = {"ggml.add_bos_token": True, "ggml.add_eos_token": True, "chat_template.shout": "{{ messages[0].content }}!"}
    changes = {f"tokenizer.{key}": value for key, value in keys.items()} | {"general.architecture": "unheard-of"}
    tokenizer = tg.load_tokenizer(edited(path, changes), padding_side="left")
    assert tokenizer.decode(tokenizer.encode("a")) == "<|im_start|>a<|endoftext|>"
    assert tokenizer.padding_side == "left"
    chat = [{"role": "user", "content": "hi"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "<|im_start|>user\nhi<|im_end|>\n"
    assert tokenizer.apply_chat_template(chat, tokenize=False, chat_template="shout") == "hi!"


def test_unusable_tokens_keep_the_ids_in_place(path):
    tokens = list(tg.GGUFFile(path).metadata["tokenizer.ggml.tokens"])
    tokens[-4:] = "", "a", "\udcff", "last"
    tokenizer = tg.load_tokenizer(edited(path, {"tokenizer.ggml.tokens": tokens}))
    assert len(tokenizer) == len(tokens) and tokenizer.convert_tokens_to_ids("last") == len(tokens) - 1
    assert tokenizer.encode("a") == [tokens.index("a")]


def test_a_file_that_names_no_pre_tokenizer_warns(path):
    with pytest.warns(UserWarning, match="names no pre-tokenizer"):
        tg.load_tokenizer(edited(path, {"tokenizer.ggml.pre": None}))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("pre", "novel", "pre-tokenizer 'novel'.*original repository"),
        ("model", "rwkv", "model 'rwkv'"),
        ("model", "none", "no tokenizer"),
        ("merges", None, "merges' is missing"),
        ("tokens", [1, 2], "a string"),
        ("token_type", [1], "shorter"),
        ("remove_extra_whitespaces", True, "remove_extra_whitespaces"),
    ],
)
def test_what_cannot_be_tokenized_exactly_is_refused(path, key, value, message):
    with pytest.raises(tg.GGUFError, match=f"edited.gguf: .*{message}"):
        tg.load_tokenizer(edited(path, {f"tokenizer.ggml.{key}": value}))
