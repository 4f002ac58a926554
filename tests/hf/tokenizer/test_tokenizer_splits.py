"""Where each pre-tokenizer cuts. The vocabulary holds every piece of the text, so each word becomes one token."""

import json
import re

import pytest
from helpers.models import llama_tokenize, peer
from tokenizers import pre_tokenizers

import torch_gguf as tg
from torch_gguf.hf.tokenizer.bpe import pre_tokenizer_for
from torch_gguf.hf.tokenizer.original import PROBE
from torch_gguf.hf.tokenizer.splits import SPLITS, Split

TEXT = "It's I'LL  1234567x (aB/c)+=$5!\n/\r\n\r\n   e\u0301Яя 中文の。한 नमस्ते 🦙½ _id\t\n  "
ASCII_CAPITALS = TEXT.replace("Я", "я")  # llama.cpp starts no word at any other

# llama-tokenize's words, for common splits. Those that cut at "Я", or are in UNLIKE_LLAMA_CPP, are the originals'.
WORDS = {
    "gpt-2": (
        "It|'s| I|'|LL| | 1234567|x| (|aB|/|c|)+=$|5|!|\n|/|\r\n\r\n  | e|"
        "\u0301|Яя| 中文の|。|한| नमस|्|त|े| 🦙|½| _|id|\t\n  "
    ),
    "smollm": (
        "It|'s| I|'|LL|  |1|2|3|4|5|6|7|x| (|aB|/|c|)+=$|5|!|\n|/|\r\n\r\n  | e|"
        "\u0301|Яя| 中文の|。|한| नमस|्|त|े| 🦙|½| _|id|\t\n  "
    ),
    "llama-bpe": (
        "<s>|It|'s| I|'LL| | |123|456|7|x| (|aB|/c|)+=$|5|!\n|/\r\n\r\n|  | e|"
        "\u0301Яя| 中文の|。한| नमस|्त|े| 🦙|½| _|id|\t\n|  "
    ),
    "qwen2": (
        "It|'s| I|'LL| | |1|2|3|4|5|6|7|x| (|aB|/c|)+=$|5|!\n|/\r\n\r\n|  | e|"
        "\u0301Яя| 中文の|。한| नमस|्त|े| 🦙|½| _|id|\t\n|  "
    ),
    "kimi-k2": (
        "It's| I'LL| | |123|456|7|x| (|a|B|/c|)+=$|5|!\n|/\r\n\r\n|  | e"
        "\u0301|Яя| |中文|の|。한| नमस्ते| 🦙|½| _|id|\t\n|  "
    ),
    "flint": (
        "It's| I'LL|  |123|456|7|x| (|a|B|/c|)+=$|5|!\n|/\r\n\r\n|  | e"
        "\u0301|Яя| |中文の|。한| नमस्ते| 🦙|½| _|id|\t\n|  "
    ),
    "youtu": (
        "It's| I'LL| | |1|2|3|4|5|6|7|x| (|a|B|/c|)+=$|5|!\n/\r\n\r\n|  | e"
        "\u0301|Яя| |中文の|。|한| नमस्ते| 🦙|½| _|id|\t\n|  "
    ),
    "afmoe": (
        "It|'s| I|'LL|  |1|234|567|x| (|aB|/c|)+=$|5|!\n|/\r\n\r\n|  | e"
        "\u0301Яя| |中文の|。|한| नमस्ते| 🦙|½| _|id|\t\n|  "
    ),
    "qwen35": (
        "It|'s| I|'LL| | |1|2|3|4|5|6|7|x| (|aB|/c|)+=$|5|!\n|/\r\n\r\n|  | e"
        "\u0301Яя| 中文の|。한| नमस्ते| 🦙|½| _|id|\t\n|  "
    ),
    "tekken": (
        "<s>|It|'s| I|'LL| | |1|2|3|4|5|6|7|x| (|a|B|/c|)+=$|5|!\n/\r\n\r\n|  | e"
        "\u0301|Яя| 中文の|。한| नमस्ते| 🦙|½| _|id|\t\n|  "
    ),
    "tekken-num3": (
        "<s>|It|'s| I|'LL| | |1|234|567|x| (|a|B|/c|)+=$|5|!\n/\r\n\r\n|  | e"
        "\u0301|Яя| 中文の|。한| नमस्ते| 🦙|½| _|id|\t\n|  "
    ),
    "gpt-4o": (
        "It's| I'LL| | |123|456|7|x| (|a|B|/c|)+=$|5|!\n/\r\n\r\n|  | e\u0301|Яя| 中文の|。한| नमस्ते| 🦙|½| _|id|\t\n|  "
    ),
    "tiny_aya": (
        "It's| I'LL| | |123|456|7|x| (|a|B|/c|)+=$|5|!\n/\r\n\r\n|  | e\u0301|Яя| 中文の|。한| नमस्ते| 🦙|½| _|id|\t\n|  "
    ),
    "bloom": ("It's| I'LL| | 1234567x| (|aB/c|)|+=$5|!\n|/|\r\n\r\n  | e\u0301Яя| 中文の|。|한| नमस्ते| 🦙½| _id|\t\n  "),
    "viking": (
        "It's| I'LL| | |1|2|3|4|5|6|7|x| (|aB/c|)|+=$|5|!\n|/|\r\n\r\n  | e"
        "\u0301Яя| 中文の|。|한| नमस्ते| 🦙|½| _id|\t\n  "
    ),
    "minicpm5": (
        "It|'s| I|'LL|  |123|456|7|x| (|aB|/c|)+=$|5|!\n|/\r\n\r\n|  | e|"
        "\u0301Яя| 中文の|。한| नमस|्त|े| 🦙|½| _|id|\t\n|  "
    ),
    "deepseek-v3": (
        "It|'s| I|'LL|  |123|456|7|x| (|aB|/c|)+=$|5|!\n|/\r\n\r\n|  | e"
        "\u0301Яя| |中文の|。|한| नमस्ते| 🦙|½| _|id|\t\n|  "
    ),
    "deepseek-coder": (
        "It|'|s| I|'|LL|  |1|2|3|4|5|6|7|x| (|aB|/|c|)|+=$|5|!|\n|/|\r|\n|\r|\n|  | e|"
        "\u0301|Яя| |中文の|。|한| |नमस|्|त|े| 🦙|½| _|id|\t|\n|  "
    ),
    "deepseek-llm": (
        "It|'|s| I|'|LL|  |1234567|x| (|aB|/|c|)+=$|5|!|\n|/|\r|\n|\r|\n|  | e|"
        "\u0301|Яя| |中文の|。|한| |नमस्ते| 🦙|½| _|id|\t|\n|  "
    ),
    "falcon": (
        "It|'|s| I|'|LL| | |123|456|7|x| |(|aB|/|c|)+=$|5|!|\n|/|\r\n\r\n  | e|"
        "\u0301|Яя| 中文の|。|한| नमस|्|त|े| 🦙|½| |_|id|\t\n  "
    ),
    "default": (
        "It|'|s| I|'|LL| | |123|456|7|x| |(|aB|/|c|)+=$|5|!|\n|/|\r\n\r\n  | e|"
        "\u0301|Яя| 中文の|。|한| नमस|्|त|े| 🦙|½| |_|id|\t\n  "
    ),
}


@pytest.fixture(scope="module")
def file_for(tmp_path_factory):
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelled = bytewise.pre_tokenize_str(TEXT + ASCII_CAPITALS)[0][0]
    pieces = dict.fromkeys(spelled[start : start + size] for size in range(2, 33) for start in range(len(spelled)))
    keys = {
        "model": "gpt2",
        "tokens": list(dict.fromkeys(["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *pieces])),
        "merges": [f"{piece[:cut]} {piece[cut:]}" for piece in pieces for cut in range(1, len(piece))],
        "bos_token_id": 0,
    }
    path = tmp_path_factory.mktemp("splits") / "vocabulary.gguf"

    def write(name):
        metadata = {f"tokenizer.ggml.{key}": value for key, value in (keys | {"pre": name}).items()}
        tg.save_file({}, path, metadata | {"general.architecture": "llama"})
        return path

    return write


@pytest.mark.parametrize("name", WORDS)
def test_the_words_of_each_split(file_for, name):
    tokenizer = tg.load_tokenizer(file_for(name))
    assert "|".join(tokenizer.decode(id) for id in tokenizer.encode(TEXT)) == WORDS[name]


# These follow the original tokenizer where llama.cpp does not, and their words are recorded.
UNLIKE_LLAMA_CPP = [SPLITS[name] for name in ("tiny_aya", "kimi-k2", "flint", "youtu", "afmoe")]
BY_CASE = [SPLITS[name] for name in ("tekken", "nemotron-3.5-embed", "tekken-num3", "gpt-4o", "inkling2")]
ONE_OF_EACH = {split: name for name, split in reversed(SPLITS.items())}.values()


@pytest.mark.parametrize(
    "name",
    [
        name if name in ONE_OF_EACH else pytest.param(name, marks=pytest.mark.exhaustive)
        for name in SPLITS
        if SPLITS[name] not in UNLIKE_LLAMA_CPP
    ],
)
@pytest.mark.slow
def test_each_name_cuts_as_llama_tokenize_does(file_for, tmp_path, name):
    path, text = file_for(name), ASCII_CAPITALS if SPLITS[name] in BY_CASE else TEXT
    assert tg.load_tokenizer(path).encode(text) == llama_tokenize(path, text, tmp_path)


@pytest.mark.parametrize(("name", "kind"), [("tekken", "TEKKEN"), ("gpt-4o", "GPT4O")])
def test_capitals_of_any_script_cut_as_the_original_pattern_does(name, kind):
    source = peer("llama_cpp_python-*/vendor/llama.cpp/src/llama-vocab.cpp").read_text("utf-8")
    quoted = re.search(rf'case LLAMA_VOCAB_PRE_TYPE_{kind}:.*?original regex.*?// ("[^\n]*")', source, re.DOTALL)[1]
    original, text = Split((json.loads(quoted),)), f"{TEXT}ПриветМир ÉCOLEs étéÉté ΑθήναΕλλάδα's aǅb {PROBE}"
    ours, theirs = (pre_tokenizer_for(split).pre_tokenize_str(text) for split in (SPLITS[name], original))
    assert ours == theirs


def test_the_writers_probe_tells_all_splits_apart():
    splits = {split.patterns: split for split in SPLITS.values()}
    assert len({tuple(pre_tokenizer_for(split).pre_tokenize_str(PROBE)) for split in splits.values()}) == len(splits)


def test_every_name_in_llama_cpp_is_known(file_for):
    source = peer("llama_cpp_python-*/vendor/llama.cpp/src/llama-vocab.cpp").read_text()
    names = set(re.findall(r'tokenizer_pre == "([^"]+)"', source)) - {"default"}
    assert len(names) >= 100
    for name in names - SPLITS.keys():
        assert tg.load_tokenizer(file_for(name)).encode("It")


@pytest.mark.parametrize(("model", "name"), [("gpt2", "mmbert"), ("gpt2", "soprano"), ("whitespace", "whitespace")])
def test_splits_over_characters_cut_as_llama_tokenize_does(tmp_path, model, name):
    text = "It's  A_b 12x,\tÉé!\n\nnext 中文\n end"
    spelled = (
        text,
        text.lower(),
        " ".join(text.lower().split()),
        *(f" {line}".replace(" ", "▁") for line in text.split("\n")),
    )
    pieces = dict.fromkeys(each[i : i + size] for size in range(1, 9) for each in spelled for i in range(len(each)))
    merges = [f"{p[:cut]} {p[cut:]}" for p in pieces for cut in range(1, len(p)) if " " not in p]
    keys = {"model": model, "pre": name, "tokens": ["<unk>", *pieces], "merges": merges, "unknown_token_id": 0}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    tg.save_file({}, path := tmp_path / "vocabulary.gguf", metadata | {"general.architecture": "llama"})
    assert tg.load_tokenizer(path).encode(text) == llama_tokenize(path, text, tmp_path)
