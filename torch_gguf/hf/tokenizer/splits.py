"""What each value of `tokenizer.ggml.pre` means: how text is cut into words before byte-level BPE."""

from typing import NamedTuple


class Split(NamedTuple):
    patterns: tuple[str, ...]  # each cuts further the pieces that those before it made
    whole_words: bool = False  # a word that is a token skips the merges
    adds_bos: bool = False  # unless the file says
    dropped: str = ""  # a pattern for what is taken out of the text first


_CONTRACTION = r"(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"  # groups of three, counted from the right
_BLOOM = r" ?[^\s()|.,!?\x{2026}\x{3002}\x{ff0c}\x{3001}\x{964}\x{6d4}\x{60c}]+"
_CJK = r"[\x{0800}-\x{9fa5}\x{ac00}-\x{d7ff}&&\S]+"
# DeepSeek LLM lists the cased letters that it knows. This is the same set, by what it leaves out.
_DEEPSEEK_LETTER = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8f}\x{2d00}-\x{2d2d}\x{a790}-\x{a7ff}"
    r"\x{ab30}-\x{ab6f}\x{10570}-\x{105bc}\x{10d40}-\x{10d8f}\x{16e40}-\x{1dfff}]]"
)
_DEEPSEEK_PUNCTUATION = r"[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3001}\x{3002}]"
_HAN_AND_KANA = r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+"
_DEEPSEEK3_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
_SIGNS = r" ?[\p{P}\p{S}]+"
_DEEPSEEK3 = (_THREE_DIGITS, _HAN_AND_KANA, rf"{_DEEPSEEK3_WORDS}|{_SIGNS}[\r\n]*|{_SPACES}")
_NO_WORD = r" ?[^\s\p{L}\p{N}]+"
_YOUTU_SCRIPTS = (
    r"[\x{ac00}-\x{d7a3}\x{3131}-\x{318e}]+|[\x{3105}-\x{312f}]+|"
    r"[\x{ff01}\x{2026}\x{201c}\x{201d}\x{2018}\x{2019}\x{2014}\x{ff1a}\x{ff1b}\x{ff0c}\x{3001}-\x{303f}\x{fe30}-\x{fe4f}]+"
)
_AFMOE_SCRIPTS = (
    r"[\x{4e00}-\x{9fff}\x{3400}-\x{4dbf}\x{f900}-\x{faff}\x{3040}-\x{30ff}\x{ff65}-\x{ff9f}\x{2f00}-\x{2fdf}\x{e40}-\x{eff}"
    r"\x{1780}-\x{17ff}\x{1000}-\x{109f}\x{aa60}-\x{aa7f}\x{a9e0}-\x{a9ff}\x{ac00}-\x{d7af}\x{1100}-\x{11ff}]+"
)
_SPACES_BY_HALVES = r"\s*[\r\n]+|" + "".join(rf"\s{{{2**power}}}(?!\S)|" for power in range(9, -1, -1)) + r"\s"


def _gpt4(number: str, letters: str = r"\p{L}", spaces: str = _SPACES) -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{spaces}"


def _cased_words(ending: str = "", skipped: str = "") -> str:
    """A pattern that starts a word at a capital of any script, as the originals do. llama.cpp knows only ASCII's."""
    upper, lower = (rf"[\p{{L}}\p{{M}}&&[^{other}{skipped}]]" for other in (r"\p{Ll}", r"\p{Lu}\p{Lt}"))
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def _by_case(number: str, words: str = _cased_words()) -> str:
    return rf"{words}|{number}|{_NO_WORD}[\r\n/]*|{_SPACES}"


_WITH_CONTRACTIONS = _cased_words(f"{_CONTRACTION}?")
_GPT4O = _by_case(_THREE_DIGITS, _WITH_CONTRACTIONS)
_TEKKEN = _by_case(_DIGIT)
_TINY_AYA = (r"\d{1,3}(?=(?:\d{3})*\b)", _GPT4O)  # llama.cpp misses some of these cuts before digits
_BUT_HAN = _cased_words(f"{_CONTRACTION}?", r"\p{Han}")

# A tokenizer that is written to a file gets the first name that fits, unless its tokens point to another.
_NAMED = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4": Split((_GPT2,)),
    "roberta-bpe modern-bert jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": Split((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Split((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": Split(
        (_gpt4(_THREE_DIGITS),), True, True
    ),
    "dbrx smaug-bpe chatglm-bpe": Split((_gpt4(_THREE_DIGITS),)),
    "glm4 glm5": Split((_gpt4(_THREE_DIGITS),), whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo hunyuan solar-open grok-2 f2llmv2": Split((_gpt4(_DIGIT),)),
    "domyn-edge bailingmoe bailingmoe2 llada-moe": Split((_gpt4(_DIGIT),)),
    "qwen35": Split((_gpt4(_DIGIT, r"\p{L}\p{M}"),)),
    "tekken pixtral": Split((_TEKKEN,), True, True),
    "nemotron-3.5-embed": Split((_TEKKEN,), True, True, dropped=r"(?<=[\[<])\x{200c}"),
    "tekken-num3": Split((_by_case(_THOUSANDS),), True, True),
    "gpt-4o llama4 kanana2 minimax-m2 talkie": Split((_GPT4O,)),
    "inkling2 granite-embed-multi-97m": Split((_GPT4O,), whole_words=True),
    "tiny_aya cohere2moe": Split(_TINY_AYA),
    "bloom poro-chat gpt3-finnish": Split((_BLOOM,)),
    "viking": Split((_BLOOM, _DIGIT)),
    "minicpm5": Split((_THREE_DIGITS, _gpt4(r"\p{N}+")), whole_words=True),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": Split(_DEEPSEEK3),
    "deepseek-coder": Split((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    "deepseek-llm": Split(
        (r"[\r\n]", rf"\s?{_DEEPSEEK_LETTER}+", rf"\s?{_DEEPSEEK_PUNCTUATION}+", r"\s+$", _CJK, r"\p{N}+")
    ),
    "falcon": Split((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "kimi-k2": Split((rf"\p{{Han}}+|{_BUT_HAN}|{_THREE_DIGITS}|{_NO_WORD}[\r\n]*|{_SPACES}",)),
    "flint": Split((_THREE_DIGITS, _HAN_AND_KANA, rf"{_WITH_CONTRACTIONS}|{_SIGNS}[\r\n]*|{_SPACES}")),
    "youtu": Split((f"{_YOUTU_SCRIPTS}|{_HAN_AND_KANA}", _by_case(_DIGIT, _WITH_CONTRACTIONS)), whole_words=True),
    "spark2_5": Split((*_DEEPSEEK3[:2], rf"{_DEEPSEEK3_WORDS}|{_SIGNS}|[\r\n]|\s+(?!\S)|\s+", _DIGIT)),
    "afmoe": Split((_THOUSANDS, _AFMOE_SCRIPTS, _DEEPSEEK3[2])),
    "jais-2": Split((_gpt4(_THREE_DIGITS, spaces=_SPACES_BY_HALVES),)),
    "laguna": Split((r"[^\n]+|\n+", _gpt4(_DIGIT))),
    "seed-coder": Split((rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{_DIGIT}|{_NO_WORD}|{_SPACES}",)),
    "ufakzeka": Split((rf"{_LEAD}\p{{L}}+|{_DIGIT}|{_NO_WORD}[\r\n]*|{_SPACES}",)),
    "k2-horizon": Split(
        (rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}\x{{200c}}\x{{200d}}]+|{_THREE_DIGITS}|{_NO_WORD}[\r\n]*|{_SPACES}",)
    ),
    # In these a token may span several words.
    "exaone-moe": Split(
        (rf"{_CONTRACTION}|{_LEAD}\p{{L}}(?:\p{{M}}| ?\p{{L}})*|{_DIGIT}|{_NO_WORD}[\r\n/]?|{_SPACES}",)
    ),
    "superbpe": Split((r"\p{N}+", r"\d{3}(?=(?:\d{3})*(?!\d))")),
    "zonos3": Split((rf"{_THREE_DIGITS}| ?[^\s\p{{L}}\p{{N}}]{{2,}}[\r\n/]*| +(?!\S)",)),
    "chameleon": Split(
        ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", _DIGIT, r"[\p{P}!-/:-@\[-`{-~]", _GPT2),
        adds_bos=True,
    ),
    "default": Split((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}

SPLITS = {name: split for names, split in _NAMED.items() for name in names.split()}

# These cut nothing, and merge characters rather than bytes.
UNSPLIT = ("gemma4", "granite-embed-multi-311m", "sarvam-moe", "domyn-small")

# The families that normalize text to NFC, which llama.cpp's converter did not record. Others cut in the same places and
# share the name of the split, so the vocabulary must have this token of the family too.
NFC_FAMILIES = {
    **dict.fromkeys(("qwen2", "qwen35"), "<|endoftext|>"),
    "deepseek-r1-qwen": "<|vision_start|>",
    **dict.fromkeys(("mpt", "olmo", "modern-bert"), "<|padding|>"),
    "command-r": "<|START_OF_TURN_TOKEN|>",
}
