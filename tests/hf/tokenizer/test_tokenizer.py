import pytest
import transformers
from helpers.models import TEXTS, byte_level_tokenizer, edited, llama_tokenize, peer, sentencepiece_tokenizer, tiny_file

import torch_gguf as tg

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


def expected_ids(path):
    separator = "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    return [(text, [int(id) for id in line.split()]) for text, line in zip(texts, lines, strict=True)]


def check_against_expected_ids(path):
    tokenizer = tg.load_tokenizer(path)
    for text, expected in expected_ids(path):
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert ids == expected, text
        assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("name", VOCABULARIES)
def test_llama_cpps_test_vectors(reference_data, name):
    check_against_expected_ids(reference_data / "vocab" / f"ggml-vocab-{name}.gguf")


@pytest.mark.parametrize("name", ["command-r", "gemma-4", "llama-bpe", "qwen2"])
@pytest.mark.slow
def test_the_test_vectors_in_llama_cpps_source(name):
    check_against_expected_ids(peer(f"llama*/vendor/llama.cpp/models/ggml-vocab-{name}.gguf"))


def test_an_older_qwen_file_is_normalized_as_the_original_is():
    """These vectors hold decomposed letters, which llama.cpp leaves so. They test the split behind the normalizer."""
    tokenizer = tg.load_tokenizer(path := peer("llama*/vendor/llama.cpp/models/ggml-vocab-qwen35.gguf"))
    texts, expected = zip(*expected_ids(path), strict=True)
    normalized = tokenizer(texts).input_ids
    tokenizer.backend_tokenizer.normalizer = transformers.Qwen3_5Tokenizer().backend_tokenizer.normalizer
    assert tokenizer(texts).input_ids == normalized != list(expected)
    tokenizer.backend_tokenizer.normalizer = None
    assert tokenizer(texts).input_ids == list(expected) and tokenizer.batch_decode(list(expected)) == list(texts)


def test_sentencepiece_needs_no_real_scores(reference_data, tmp_path):
    path = reference_data / "vocab/ggml-vocab-llama-spm.gguf"
    tg.save_file({}, tmp_path / "a.gguf", tg.GGUFFile(path).metadata | {"tokenizer.ggml.scores": [-1000.0] * 32000})
    texts, expected = zip(*expected_ids(path), strict=True)
    assert tg.load_tokenizer(tmp_path / "a.gguf")(texts, add_special_tokens=False).input_ids == list(expected)


def test_word_pieces_test_vectors(reference_data):
    path = reference_data / "vocab/ggml-vocab-bert-bge.gguf"
    tokenizer = tg.load_tokenizer(path)
    for text, expected in expected_ids(path):
        assert tokenizer.encode(text) == [101, *expected, 102], text
        # Case, accents and spacing are lost, but nothing more.
        assert tokenizer.encode(tokenizer.decode(expected), add_special_tokens=False) == expected


def test_a_real_unigram_agrees_with_llama_tokenize(tmp_path):
    path, text = peer("llama*/vendor/llama.cpp/models/ggml-vocab-nomic-bert-moe.gguf"), " <mask>".join(TEXTS)
    assert tg.load_tokenizer(path).encode(text) == llama_tokenize(path, text, tmp_path)


@pytest.mark.parametrize("name", ["llama-spm", "phi-3"])
def test_sentencepiece_agrees_with_llama_tokenize_around_special_tokens(reference_data, tmp_path, name):
    path, text = reference_data / f"vocab/ggml-vocab-{name}.gguf", "</s> <s> <|user|>\n".join(TEXTS)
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
    assert tokenizer.apply_chat_template(chat, tokenize=False, chat_template="shout") == "<|im_start|>hi!"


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
