"""Each kind of vocabulary, in a small file of the test's own. llama.cpp, where present, confirms the tokens."""

import pickle
import random
import struct

import numpy as np
import pytest
import transformers
from helpers.models import llama_tokenize

import torch_gguf as tg
from torch_gguf.hf.tokenizer.vocabulary import TokenType, special_token_ids

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def vocabulary(model, normal, control, user=(), **keys):
    """The control tokens come first."""
    types = [TokenType.CONTROL] * len(control) + [TokenType.USER_DEFINED] * len(user)
    types += [TokenType.BYTE if token in BYTES else TokenType.NORMAL for token in normal]
    return {"model": model, "tokens": [*control, *user, *normal], "token_type": list(map(int, types)), **keys}


def character_map(rules):
    """SentencePiece's double array, with a block of 256 units for the children of each node."""
    units, blocks, texts = [256 << 10] + [0] * 511, {b"": 256}, b""
    for source, target in rules.items():
        key = source.encode()
        for end in range(1, len(key) + 1):
            index = blocks[key[: end - 1]] ^ key[end - 1]
            if key[:end] not in blocks:
                blocks[key[:end]] = len(units)
                units[index] = (index ^ len(units)) << 10 | key[end - 1]
                units += [0] * 256
        units[index] |= 0x100
        units[blocks[key]] = 1 << 31 | len(texts)
        texts += target.encode() + b"\0"
    return np.frombuffer(struct.pack(f"<{len(units) + 1}I", 4 * len(units), *units) + texts, np.uint8)


WORDS = ["▁the", "▁cafe", "▁café", "▁The", "▁un", "do", "ing", "▁!", "▁中", "▁文"]
BERT_IDS = {"unknown_token_id": 1, "bos_token_id": 2, "seperator_token_id": 3}
BERT = vocabulary("bert", WORDS, ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"], token_type_count=2, **BERT_IDS)
PIECES = {"▁": -2, "a": -3, "b": -3, "c": -3, "▁a": -3.5, "▁ab": -4, "bc": -1, "fi": -4, "é": -4}
UNIGRAM = {
    "add_space_prefix": True,
    "remove_extra_whitespaces": True,
    "precompiled_charsmap": character_map({"ﬁ": "fi", "\n": " ", "\r": " ", "\x01": "", "e\u0301": "é"}),
}
T5 = (
    vocabulary("t5", PIECES, ["<pad>", "</s>", "<unk>"], scores=[0.0] * 3 + list(map(float, PIECES.values()))) | UNIGRAM
)
XLMR_IDS = {"bos_token_id": 0, "eos_token_id": 2, "seperator_token_id": 2, "unknown_token_id": 3}
XLMR = vocabulary("t5", PIECES, ["<s>", "<pad>", "</s>", "<unk>"], scores=[0.0, *T5["scores"]], **XLMR_IDS)
XLMR |= UNIGRAM | {"token_type_count": 1, "add_bos_token": True}
LETTERS = [*BYTES, "▁", "a", "b", "\n", "\n\n", "▁▁", "ab", "▁a"]
GEMMA4 = vocabulary("gemma4", LETTERS, ["<eos>", "<bos>", "<turn|>"], ["<|channel>"], bos_token_id=1, eos_token_id=0)
GEMMA4 |= {"merges": ["\n \n", "▁ ▁", "a b", "▁ a"]}
LLAMA = vocabulary("llama", LETTERS, ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|user|>"])
KINDS = {"bert": BERT, "t5": T5, "xlmr": XLMR, "gemma4": GEMMA4, "llama": LLAMA}


def metadata_of(keys, name="model", architecture="llama"):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}
    return metadata | {"general.architecture": architecture, "general.name": name}


@pytest.fixture
def load(tmp_path):
    def load(keys, options=None, **general):
        tg.save_file({}, tmp_path / "a.gguf", metadata_of(keys, **general))
        return tg.load_tokenizer(tmp_path / "a.gguf", **(options or {}))

    return load


def tokens(tokenizer, *texts):
    return " ".join(tokenizer.convert_ids_to_tokens(tokenizer.encode(*texts)))


CASES = [
    (BERT, "The CAFÉ\tundoing!中文 undone[MASK]", "[CLS] the cafe un ##do ##ing ! 中 文 [UNK] [MASK] [SEP]"),
    (BERT | {"normalizer.lowercase": False}, "The café", "[CLS] The café [SEP]"),
    (BERT | {"normalizer.strip_accents": False}, "The CAFÉ", "[CLS] the café [SEP]"),
    (BERT | {"add_eos_token": False, "add_sep_token": True}, "the", "[CLS] the [SEP]"),
    (T5, "abc ab", "▁a bc ▁ab </s>"),
    (T5, "  a \r\n\x01 ﬁe\u0301 ", "▁a ▁ fi é </s>"),
    (T5, "a🦙🦙b</s> c", "▁a <unk> b </s> ▁ c </s>"),
    (T5, " \n ", "</s>"),
    (T5 | {"remove_extra_whitespaces": False}, "a\r\nb ", "▁a ▁ ▁ b ▁ </s>"),
    (T5 | {"remove_extra_whitespaces": False, "add_space_prefix": False}, "a a", "a ▁a </s>"),
    (T5 | {"precompiled_charsmap": None, "add_eos_token": False}, "aﬁ", "▁a <unk>"),
    (T5 | {"precompiled_charsmap": None, "normalizer.nfc": True}, "e\u0301", "▁ é </s>"),
    (T5 | {"precompiled_charsmap": UNIGRAM["precompiled_charsmap"].view(np.int8)}, "ﬁ", "▁ fi </s>"),
    (T5 | {"tokens": [*T5["tokens"][:-1], "c▁a"]}, "c a", "▁ c▁a </s>"),
    (XLMR, "ab 🦙", "<s> ▁ab ▁ <unk> </s>"),
    (GEMMA4, "ab   a ab\n\n\né", "<bos> ab ▁▁ ▁a ▁ ab \n\n \n <0xC3> <0xA9>"),
    (GEMMA4 | {"add_bos_token": False}, "a<turn|>a<|channel>", "<bos> a <turn|> a <|channel>"),
    (GEMMA4 | {"model": "gpt2", "pre": "domyn-small", "metaspace.prepend_scheme": "first"}, "a<eos>a", "▁a <eos> a"),
    (LLAMA | {"add_eos_token": True}, "a<|user|>\na", "<s> ▁a <|user|> ▁ \n a </s>"),
]


@pytest.mark.parametrize(("keys", "text", "expected"), CASES, ids=range(len(CASES)))
def test_the_expected_tokens(load, keys, text, expected):
    assert tokens(load(keys), text) == expected


@pytest.mark.parametrize(("keys", "text"), [case[:2] for case in CASES], ids=range(len(CASES)))
def test_llama_cpp_gives_the_same(load, tmp_path, keys, text):
    tokenizer = load(keys)
    ids = tokenizer.encode(text, add_special_tokens=tokenizer.add_bos_token)  # the program adds no EOS without a BOS
    assert ids == llama_tokenize(tmp_path / "a.gguf", text, tmp_path)


@pytest.mark.parametrize(
    ("kind", "text"), [("bert", "the undoing!"), ("t5", "abc a é"), ("xlmr", "a b"), ("gemma4", " a  🦙\n\n\tb ")]
)
def test_decoding_gives_the_text_back(load, kind, text):
    tokenizer = load(KINDS[kind])
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text


@pytest.mark.parametrize("lowercase", [True, False])
def test_word_piece_is_transformers_bert_tokenizer(load, lowercase):
    tokenizer = load(BERT | {"normalizer.lowercase": lowercase})
    original = transformers.BertTokenizer(tokenizer.get_vocab(), do_lower_case=lowercase)
    pairs = ["The café", "un" + "do" * 60], ["undoing [MASK]!", "中\x00文"]
    assert tokenizer(*pairs, padding=True) == original(*pairs, padding=True)
    assert tokenizer("the", "the")["token_type_ids"] == [0, 0, 0, 1, 1]


def test_an_old_bert_file_needs_no_keys(load):
    bare = {key: BERT[key] for key in ("model", "tokens")}
    assert tokens(load(bare), "The Café", "?") == "[CLS] the cafe [SEP] [UNK] [SEP]"
    capitals = [f"▁{chr(letter)}" for letter in range(ord("A"), ord("Z") + 1)]
    assert tokens(load(bare | {"tokens": BERT["tokens"] + capitals}), "The café") == "[CLS] The café [SEP]"
    assert tokens(load(bare | {"bos_token_id": 0, "eos_token_id": 1, "cls_token_id": 2}), "the") == "[CLS] the [SEP]"


def test_a_word_added_to_an_uncased_bert(load):
    assert tokens(load(vocabulary("bert", WORDS, ["[UNK]"], ["▁c++"])), "the C++") == "the c++"


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (T5, "▁a </s> ▁ab </s>"),
        (XLMR, "<s> ▁a </s> </s> ▁ab </s>"),
        (XLMR | {"add_sep_token": False}, "<s> ▁a </s> ▁ab </s>"),
        (LLAMA | {"add_sep_token": True, "seperator_token_id": 4}, "<s> ▁a <|user|> ▁ ab"),
        (LLAMA, "<s> ▁a <s> ▁ ab"),
        (BERT | {"add_eos_token": False, "add_sep_token": True}, "[CLS] [UNK] [SEP] [UNK] [SEP]"),
    ],
)
def test_pairs(load, keys, expected):
    assert tokens(load(keys), "a", "ab") == expected


def test_options_override_the_files_flags(load):
    assert tokens(load(XLMR, {"add_bos_token": False}), "a") == "▁a </s>"
    assert tokens(load(GEMMA4, {"add_bos_token": False}), "a") == "a"


def test_unigram_knows_its_words_and_may_lack_the_first_space(load):
    assert load(T5)("abc ab").word_ids() == [0, 0, 1, None]
    assert tokens(load(T5 | {"add_space_prefix": False}), " a  a") == "a ▁a </s>"


def extended(keys, new, type):
    return keys | {
        "tokens": keys["tokens"] + new,
        "token_type": keys["token_type"] + [int(type)] * len(new),
        "scores": keys["scores"] + [0.0] * len(new),
    }


def test_byte_tokens_of_a_unigram_spell_what_it_lacks_and_are_never_matched(load):
    tokenizer = load(extended(extended(T5, BYTES, TokenType.BYTE), list("<0x41>"), TokenType.NORMAL))
    assert tokens(tokenizer, "<0x41>") == "▁ < 0 x 4 1 > </s>"
    assert tokens(tokenizer, "añ") == "▁a <0xC3> <0xB1> </s>"
    assert tokenizer.decode(tokenizer.convert_tokens_to_ids(["<0xC3>", "<0xA9>"])) == "é"


def test_the_tokens_that_the_converter_drops_are_restored(load):
    full = extended(T5, [f"piece{id}" for id in range(len(T5["tokens"]), 32000)], TokenType.NORMAL)
    tokenizer = load(extended(full, [f"[PAD{id}]" for id in range(32000, 32128)], TokenType.UNUSED))
    assert tokenizer.encode("<extra_id_0> <extra_id_99>") == [32099, 32000, 1]
    tokenizer = load(extended(XLMR, ["[PAD12]"], TokenType.UNUSED))
    assert tokens(tokenizer, "a <mask>") == "<s> ▁a <mask> </s>" and tokenizer.mask_token_id == 13


@pytest.mark.parametrize("general", [{"name": "Phi3"}, {"name": "Phi 3.5 Mini"}, {"architecture": "phi3"}])
def test_phi3s_tokens_take_the_space_after_them(load, general):
    assert tokens(load(LLAMA, **general), "<|user|>\n a<|endoftext|>\n") == "<s> <|user|> ▁a <|endoftext|> ▁ \n"


def test_robertas_mask_takes_the_space_before_it(load):
    keys = vocabulary("gpt2", ["a", "Ġ"], ["<mask>"], merges=["a a"])
    assert tokens(load(keys | {"pre": "roberta-bpe"}), "a <mask> a") == "a <mask> Ġ a"
    assert tokens(load(keys | {"pre": "gpt-2"}), "a <mask> a") == "a Ġ <mask> Ġ a"


@pytest.mark.parametrize("kind", KINDS)
def test_a_tokenizer_survives_saving_and_pickling(load, tmp_path, kind):
    tokenizer = load(KINDS[kind], name="Phi3")
    tokenizer.chat_template = {"default": "a", "tool_use": "b"}
    tokenizer.save_pretrained(tmp_path / "saved")
    pair = "The  abc ﬁ<|user|>\n</s>", "café [MASK] 🦙"
    for copy in transformers.AutoTokenizer.from_pretrained(tmp_path / "saved"), pickle.loads(pickle.dumps(tokenizer)):
        assert copy(*pair) == tokenizer(*pair)
        assert copy.decode(copy.encode(*pair)) == tokenizer.decode(tokenizer.encode(*pair))
        assert (copy.special_tokens_map, copy.chat_template) == (tokenizer.special_tokens_map, tokenizer.chat_template)


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        ("<|return|> <|endoftext|> <|call|>", "<|start|> <|end|> <|message|>"),  # gpt-oss
        ("<|endoftext|> <|end|>", "<|user|> <|tool_call|>"),  # Phi
        ("<eos> <end_of_turn>", "</s> <start_of_turn>"),  # Gemma 3
        ("<eos> <|tool_response> <turn|>", "<|turn> <tool_response|>"),  # Gemma 4
        ("<|endoftext|> <|user|> <|observation|>", "[gMASK] <|assistant|>"),  # GLM
        ("<EOS_TOKEN> <|END_OF_TURN_TOKEN|>", "<PAD> <|END_RESPONSE|>"),  # Command R
        ("<|end_of_text|> <|eom_id|> <|eot_id|>", "<|end_header_id|>"),  # Llama 3
        ("<|end_of_text|> <|eom|> <|eot|>", "<|header_start|>"),  # Llama 4
        ("<|end_of_text|> <|eot|>", "<|start|> <|message|> <|eom|>"),  # Muse Glimmer
    ],
)
def test_where_each_family_stops(ends, others):
    keys = vocabulary("gpt2", ["a"], ends.split(), others.split(), eos_token_id=0)
    assert special_token_ids(metadata_of(keys), 99)["eos_token_id"] == list(range(len(ends.split())))


def test_gpt_oss_goes_on_past_an_end_that_its_file_records():
    keys = vocabulary("gpt2", ["a"], ["<|return|>", "<|end|>", "<|call|>"], eos_token_id=0, eot_token_id=1)
    assert special_token_ids(metadata_of(keys), 4)["eos_token_id"] == [0, 2]


def test_t5s_default_ids():
    assert special_token_ids(metadata_of(T5), 12) == {"bos_token_id": None, "pad_token_id": 0, "eos_token_id": 1}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (BERT | {"unknown_token_id": 99}, "unknown_token_id' names no token"),
        (T5 | {"unknown_token_id": 99}, "unknown_token_id' names no token"),
        (T5 | {"scores": [0.0]}, "scores' is shorter"),
        (T5 | {"scores": [float("nan")] * 12}, "finite"),
        (T5 | {"precompiled_charsmap": [1, 2]}, "charsmap' is damaged"),
        (T5 | {"precompiled_charsmap": UNIGRAM["precompiled_charsmap"][:2000]}, "charsmap' is damaged"),
        (T5 | {"normalizer.lowercase": True}, "lowercase"),
        (GEMMA4 | {"merges": None}, "merges' is missing"),
        (LLAMA | {"metaspace.prepend_scheme": "last"}, "cannot be 'last'"),
    ],
)
def test_a_faulty_vocabulary_is_refused(load, keys, message):
    with pytest.raises(tg.GGUFError, match=f"a.gguf: .*{message}"):
        load(keys)


def test_a_damaged_character_map_is_refused_or_harmless(load):
    generator, refused = random.Random(0), 0
    for _ in range(200):
        data = UNIGRAM["precompiled_charsmap"].copy()
        data[generator.choice(np.flatnonzero(data))] = generator.randrange(256)
        try:
            assert load(T5 | {"precompiled_charsmap": data}).encode("aﬁ\r\n\x01e\u0301")[-1] == 1
        except tg.GGUFError:
            refused += 1
    assert 0 < refused < 200
