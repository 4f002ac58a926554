"""Writing each kind of tokenizer, from one built as its original is, and from one that a file gave."""

import json

import pytest
import tokenizers
import transformers
from helpers.models import CHAT_TEMPLATE, TEXTS, byte_level_tokenizer, llama_tokenize, sentencepiece_tokenizer
from test_tokenizer import expected_ids
from test_tokenizer_kinds import BYTES, KINDS, UNIGRAM, metadata_of
from test_tokenizer_splits import WORDS
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors

import torch_gguf as tg
from torch_gguf.hf.tokenizer import read_tokenizer
from torch_gguf.hf.tokenizer.bpe import pre_tokenizer_for
from torch_gguf.hf.tokenizer.export import checkpoint_tokenizer, write_tokenizer
from torch_gguf.hf.tokenizer.splits import SPLITS
from torch_gguf.hf.tokenizer.vocabulary import PREFIX, TokenType, special_token_ids

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PLAIN = "The  CAFÉ is undoing\tthe café,\n\n\nabc ab     ﬁn 中文 🦙 <b>a"
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "The", "cafe", "café", "un", "##do", "##ing", ",", "中"]
SCORED = [("▁", -2.0), ("a", -3.0), ("b", -3.0), ("c", -3.0), ("▁a", -3.5), ("▁ab", -4.0), ("bc", -1.0), ("fi", -4.0)]
MERGES = [("\n", "\n"), ("▁▁", "▁"), ("▁", "▁▁"), ("▁", "▁"), ("a", "b"), ("▁", "a"), ("▁a", "b"), ("▁", "ab")]


def numbered(tokens):
    return {token: id for id, token in enumerate(dict.fromkeys(tokens))}


def replaced(tokenizer, **parts):
    for name, part in parts.items():
        setattr(tokenizer.backend_tokenizer, name, part)
    return tokenizer


def bert(**options):
    return transformers.BertTokenizer(numbered(PIECES), **options)


def unigram(control, template, pair, fallback=False, **names):
    pieces = [*((token, 0.0) for token in control), *SCORED, *((token, 0.0) for token in BYTES)]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, control.index("<unk>"), fallback))
    backend.normalizer = normalizers.Precompiled(UNIGRAM["precompiled_charsmap"].tobytes())
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.post_processor = processors.TemplateProcessing(template, pair, list(numbered(control).items()))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>", **names)


def t5(**options):
    return unigram(["<pad>", "</s>", "<unk>"], "$A </s>", "$A </s> $B </s>", **options)


def umt5():
    """Its class cuts at all white space, and it has no character map that would do so in a file."""
    cuts = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    return replaced(t5(), normalizer=None, pre_tokenizer=cuts)


def xlmr():
    tokenizer = unigram(["<s>", "<pad>", "</s>", "<unk>"], "<s> $A </s>", "<s> $A </s> </s> $B </s>", bos_token="<s>")
    squeeze = normalizers.Replace(tokenizers.Regex(" {2,}"), " ")
    return replaced(tokenizer, normalizer=normalizers.Sequence([tokenizer.backend_tokenizer.normalizer, squeeze]))


def gemma(end="<end_of_turn>", merges=MERGES):
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", end, "<|channel>", *BYTES, *"▁abc\n"]
    vocab = numbered([*tokens, *map("".join, MERGES)])
    tokenizer = transformers.GemmaTokenizer(vocab, merges, add_bos_token=True, chat_template=CHAT_TEMPLATE)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ("▁▁", "▁▁▁", "\n\n", "<b>")])
    tokenizer.add_tokens([end, "<|channel>"], special_tokens=True)
    return tokenizer


def roberta():
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens({"mask_token": AddedToken("<mask>", lstrip=True, special=True)})
    frame = processors.RobertaProcessing(("<|endoftext|>", 0), ("<|im_start|>", 1))
    return replaced(tokenizer, pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=False), post_processor=frame)


ORIGINALS = {
    "uncased": (bert, {"model": "bert", "normalizer.lowercase": True, "bos_token_id": 2, "seperator_token_id": 3}),
    "cased": (lambda: bert(do_lower_case=False), {"normalizer.lowercase": False}),
    "accented": (lambda: bert(strip_accents=False), {"normalizer.strip_accents": False}),
    "t5": (t5, {"model": "t5", "add_space_prefix": True, "remove_extra_whitespaces": False}),
    "umt5": (umt5, {"remove_extra_whitespaces": True}),
    "xlmr": (xlmr, {"remove_extra_whitespaces": True, "add_sep_token": True}),
    "gemma3": (gemma, {"model": "llama", "add_space_prefix": False}),
    "gemma4": (lambda: gemma("<turn|>"), {"model": "gemma4"}),
    "listed": (lambda: gemma(merges=MERGES[:-2]), {"model": "gpt2", "pre": "sarvam-moe"}),
    "llama": (sentencepiece_tokenizer, {"model": "llama", "add_space_prefix": True}),
    "roberta": (roberta, {"pre": "roberta-bpe", "add_sep_token": True}),
}


def written(tokenizer, end_ids=()):
    return write_tokenizer(tokenizer, len(tokenizer) + 3, end_ids) | {"general.architecture": "llama"}


def saved(tokenizer, folder):
    tg.save_file({}, folder / "a.gguf", written(tokenizer))
    return folder / "a.gguf"


def sample(tokenizer):
    return PLAIN + "".join(f"{token}ab" for token in tokenizer.all_special_tokens)


@pytest.mark.parametrize("kind", ORIGINALS)
def test_an_original_keeps_its_ids(tmp_path, kind):
    build, expected = ORIGINALS[kind]
    original = build()
    loaded = tg.load_tokenizer(path := saved(original, tmp_path))
    assert {key: tg.GGUFFile(path).metadata[PREFIX + key] for key in expected} == expected
    for text in [sample(original), *map(str.strip, TEXTS[:2] + TEXTS[3:])]:
        assert loaded.encode(text) == original.encode(text)
    assert (loaded.chat_template or "").endswith(original.chat_template or "")  # after BOS, if it leaves that out
    if original.num_special_tokens_to_add(pair=True) > 2:
        assert loaded.encode("the a", "ab") == original.encode("the a", "ab")


@pytest.mark.parametrize("kind", ORIGINALS)
def test_llama_cpp_gives_an_originals_ids(tmp_path, kind):
    original = ORIGINALS[kind][0]()
    text, opens = sample(original), written(original)[PREFIX + "add_bos_token"]
    assert llama_tokenize(saved(original, tmp_path), text, tmp_path) == original.encode(text, add_special_tokens=opens)


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_tokenizer_is_written_back(tmp_path, kind):
    tg.save_file({}, tmp_path / "first.gguf", metadata_of(KINDS[kind]))
    first = tg.load_tokenizer(tmp_path / "first.gguf")
    second = tg.load_tokenizer(path := saved(first, tmp_path))
    assert [second.encode(text) for text in TEXTS] == [first.encode(text) for text in TEXTS]
    assert second.encode(sample(first), "ab") == first.encode(sample(first), "ab")
    metadata = tg.GGUFFile(path).metadata
    assert (metadata[PREFIX + "model"], metadata[PREFIX + "tokens"][:-3]) == (
        KINDS[kind]["model"],
        KINDS[kind]["tokens"],
    )
    assert write_tokenizer(second, len(second), [])[PREFIX + "token_type"][-1] == TokenType.UNUSED


@pytest.mark.parametrize("name", ["bert-bge", "llama-spm"])
def test_a_real_vocabulary_still_passes_llama_cpps_test_vectors(reference_data, name):
    path = reference_data / f"vocab/ggml-vocab-{name}.gguf"
    texts, expected = zip(*expected_ids(path), strict=True)
    assert read_tokenizer(written(tg.load_tokenizer(path)))(texts, add_special_tokens=False).input_ids == list(expected)


@pytest.mark.parametrize("name", [name for name in WORDS if name != "default"])
def test_each_split_gets_its_name(name):
    tokenizer = replaced(byte_level_tokenizer(), pre_tokenizer=pre_tokenizer_for(SPLITS[name]))
    tokenizer.backend_tokenizer.model.ignore_merges = SPLITS[name].whole_words
    assert written(tokenizer)[PREFIX + "pre"] == name


def test_an_added_token_tells_the_family():
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["<|START_OF_TURN_TOKEN|>"])
    assert written(tokenizer)[PREFIX + "pre"] == "command-r"


def test_falcons_cuts_inside_characters_do_not_hide_its_split():
    steps = [pre_tokenizers.Punctuation("contiguous"), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    steps += [pre_tokenizers.Digits(), pre_tokenizers.Split(tokenizers.Regex("[0-9]{3}"), "isolated")]
    tokenizer = replaced(byte_level_tokenizer(), pre_tokenizer=pre_tokenizers.Sequence(steps))
    assert written(tokenizer.train_new_from_iterator(TEXTS, 400))[PREFIX + "pre"] == "falcon"


@pytest.mark.parametrize(
    ("end", "token", "type"),
    [
        ("<end_of_turn>", "<b>", TokenType.USER_DEFINED),
        ("<end_of_turn>", "▁▁", TokenType.NORMAL),  # llama.cpp would print a user-defined one as it is spelled
        ("<turn|>", "<|channel>", TokenType.USER_DEFINED),
        ("<turn|>", "<turn|>", TokenType.CONTROL),
    ],
)
def test_the_types_of_gemmas_tokens(end, token, type):
    metadata = written(gemma(end))
    assert metadata[PREFIX + "token_type"][metadata[PREFIX + "tokens"].index(token)] == type


def test_a_space_before_only_the_first_text_is_recorded():
    first = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    for tokenizer in gemma(), gemma(merges=MERGES[:-2]):
        replaced(tokenizer, pre_tokenizer=first)
        assert read_tokenizer(written(tokenizer)).encode("a<eos>a") == tokenizer.encode("a<eos>a")


def test_only_added_tokens_may_lie_past_the_embeddings():
    tokenizer = gemma()
    size = len(tokenizer)
    tokenizer.add_special_tokens({"pad_token": "<image_soft_token>"})
    with pytest.warns(UserWarning, match="left out: '<image_soft_token>'"):
        metadata = write_tokenizer(tokenizer, size, [size])
    assert len(metadata[PREFIX + "tokens"]) == size
    assert not {PREFIX + "padding_token_id", PREFIX + "eot_token_id"} & metadata.keys()
    with pytest.raises(ValueError, match="only 100 embeddings"):
        write_tokenizer(tokenizer, 100, [])


def test_end_tokens_beyond_the_three_keys():
    tokenizer = gemma()
    assert special_token_ids(written(tokenizer, [5, 4, 6]), 99)["eos_token_id"] == [1, 4, 6, 5]
    with pytest.warns(UserWarning, match=r"will not stop at \[0\]"):
        assert special_token_ids(written(tokenizer, [4, 6, 0]), 99)["eos_token_id"] == [1, 4, 6, 0, 5]


def test_a_unigram_keeps_its_byte_fallback_or_its_lack():
    with pytest.warns(UserWarning, match="llama.cpp's Unigram has no byte fallback"):
        loaded = read_tokenizer(written(original := t5(fallback=True)))
    assert loaded.encode("a🦙") == original.encode("a🦙") != t5().encode("a🦙")
    assert read_tokenizer(written(t5())).encode("a🦙") == t5().encode("a🦙")


@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word"])
def test_how_an_added_token_is_matched_is_kept(tmp_path, flag):
    original, text = byte_level_tokenizer(), "a new b anewb <|im_end|> "
    original.add_tokens([AddedToken("new", normalized=False, **{flag: True})])
    assert tg.load_tokenizer(saved(original, tmp_path)).encode(text) == original.encode(text)


def test_a_mask_that_takes_no_space_stays_so(tmp_path):
    (original := t5()).add_special_tokens({"mask_token": "<mask>"})
    assert tg.load_tokenizer(path := saved(original, tmp_path)).encode("a <mask>") == original.encode("a <mask>")
    assert llama_tokenize(path, "a", tmp_path) == original.encode("a", add_special_tokens=False)


@pytest.mark.parametrize("cleans", [True, False])
def test_decoding_cleans_up_spaces_if_the_original_does(cleans):
    original = replaced(t5(clean_up_tokenization_spaces=cleans), decoder=tokenizers.decoders.Metaspace())
    original.add_tokens(["'re"])
    ids = original.convert_tokens_to_ids(["▁a", "▁", "'re"])
    assert read_tokenizer(written(original)).decode(ids) == original.decode(ids) == ("a're" if cleans else "a 're")


def test_qwens_split_implies_nfc_unless_the_file_denies_it():
    original = replaced(byte_level_tokenizer(), pre_tokenizer=pre_tokenizer_for(SPLITS["qwen2"]))
    metadata, text = written(original), "cafe\u0301"
    assert read_tokenizer(metadata).encode(text) == original.encode(text)
    del metadata[PREFIX + "normalizer.nfc"]
    qwen = transformers.Qwen2Tokenizer().backend_tokenizer.normalizer
    assert read_tokenizer(metadata).encode(text) == original.encode(qwen.normalize_str(text)) != original.encode(text)


def two_openers():
    return processors.TemplateProcessing("<bos> <pad> $A", special_tokens=[("<bos>", 2), ("<pad>", 0)])


INEXPRESSIBLE = {
    "of type WordLevel": lambda: replaced(bert(), model=tokenizers.models.WordLevel(numbered(PIECES), "[UNK]")),
    "between CLS and SEP": lambda: replaced(bert(), post_processor=processors.Sequence([])),
    "word pieces are the same": lambda: transformers.BertTokenizer(numbered([*PIECES, "##▁the"])),
    "other than BOS and EOS": lambda: replaced(gemma(), post_processor=two_openers()),
    "other token ids": lambda: replaced(byte_level_tokenizer(), normalizer=normalizers.NFKC()),
    "splits text unlike": lambda: replaced(byte_level_tokenizer(), pre_tokenizer=pre_tokenizers.ByteLevel()),
}


@pytest.mark.parametrize("cause", INEXPRESSIBLE)
def test_what_gguf_cannot_express_is_refused(cause):
    with pytest.raises(ValueError, match=f"GGUF cannot express this tokenizer: .*{cause}"):
        written(INEXPRESSIBLE[cause]())


def test_a_checkpoint_keeps_its_saved_steps_and_gains_its_special_tokens(tmp_path):
    original = byte_level_tokenizer()
    original.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    transformers.GPT2Config().save_pretrained(tmp_path)
    metadata = written(checkpoint_tokenizer(tmp_path))
    assert (metadata[PREFIX + "pre"], metadata[PREFIX + "eos_token_id"]) == ("smollm", original.eos_token_id)


def test_a_checkpoint_without_tokenizer_json(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="tokenizer"):
        checkpoint_tokenizer(tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(PIECES), encoding="utf-8")
    assert written(checkpoint_tokenizer(tmp_path)) == written(bert())


def test_a_checkpoints_own_code_is_not_run(tmp_path):
    byte_level_tokenizer().backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text("raise SystemExit")
    assert checkpoint_tokenizer(tmp_path).encode(PLAIN) == byte_level_tokenizer().encode(PLAIN)
