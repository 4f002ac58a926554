"""What each value of `tokenizer.ggml.pre` means: how text is cut into words before byte-level BPE."""

from typing import NamedTuple


class Split(NamedTuple):
    patterns: tuple[str, ...]  # each cuts further the pieces that those before it made
    whole_words: bool = False  # a word that is a token skips the merges
    adds_bos: bool = False  # unless the file says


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
_DEEPSEEK3 = (
    _THREE_DIGITS,
    r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)


def _gpt4(number: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(number: str, ending: str = "", capital: str = "A-Z", small: str = "a-z") -> str:
    """Starts a new word at a capital. By default, as in llama.cpp, a letter outside ASCII counts as either case."""
    upper, lower = (rf"[\p{{L}}\p{{M}}&&[^{other}]]" for other in (small, capital))
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_GPT4O = _by_case(_THREE_DIGITS, f"{_CONTRACTION}?")
# The original's cuts. llama.cpp misses those at capitals and some of those before digits.
_TINY_AYA = (r"\d{1,3}(?=(?:\d{3})*\b)", _by_case(_THREE_DIGITS, f"{_CONTRACTION}?", r"\p{Lu}\p{Lt}", r"\p{Ll}"))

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
    "qwen35": Split((_gpt4(_DIGIT, r"\p{L}\p{M}"),)),
    "tekken pixtral": Split((_by_case(_DIGIT),), True, True),
    "tekken-num3": Split((_by_case(_THOUSANDS),), True, True),
    "gpt-4o llama4 kanana2 minimax-m2 talkie": Split((_GPT4O,)),
    "tiny_aya cohere2moe": Split(_TINY_AYA),
    "bloom poro-chat gpt3-finnish": Split((_BLOOM,)),
    "viking": Split((_BLOOM, _DIGIT)),
    "minicpm5": Split((_THREE_DIGITS, _gpt4(r"\p{N}+")), whole_words=True),
    "deepseek-v3 hunyuan-dense joyai-llm": Split(_DEEPSEEK3),
    "deepseek-coder": Split((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    "deepseek-llm": Split(
        (r"[\r\n]", rf"\s?{_DEEPSEEK_LETTER}+", rf"\s?{_DEEPSEEK_PUNCTUATION}+", r"\s+$", _CJK, r"\p{N}+")
    ),
    "falcon": Split((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "default": Split((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}

SPLITS = {name: split for names, split in _NAMED.items() for name in names.split()}

# These cut nothing, and merge characters rather than bytes.
UNSPLIT = ("gemma4", "granite-embed-multi-311m", "sarvam-moe", "domyn-small")
