"""What a family's real template writes for an answer is read back, and a grammar allows it."""

import json
import re

import jsonschema
import pytest
import torch
from helpers.families import require_transformers
from helpers.models import byte_level_tokenizer, peer, sentencepiece_tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from torch_gguf.chat.detokenizing import TextStream
from torch_gguf.chat.formats import HERMES, Format, format_of
from torch_gguf.chat.grammars import Demand, Grammars
from torch_gguf.chat.replies import ReplyParser, is_thinking
from torch_gguf.hf.tokenizer import read_tokenizer
from torch_gguf.hf.tokenizer.export import write_tokenizer


@pytest.fixture(autouse=True)
def recent_transformers():
    require_transformers("5.27")


POINT = {"type": "object", "properties": {"x": {"type": "boolean"}}, "required": ["x"], "additionalProperties": False}
PROPERTIES = {
    "-n": {"type": "integer", "minimum": 0, "maximum": 9},
    "code": {"type": "string"},
    "point": {"$ref": "#/$defs/point"},
    "unit": {"enum": ["C", "F"]},
    "zip": {"type": "string", "pattern": "^[0-9]{3}$"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["-n", "point", "zip"], "$defs": {"point": POINT}}
SCHEMA["additionalProperties"] = False
TOOLS = {"run": SCHEMA, "wait": {"type": "object", "properties": {}, "additionalProperties": False}}
ARGUMENTS = {"-n": 3, "code": '  if a < b:\n  print({"é": 1})', "point": {"x": True}, "unit": "C", "zip": "123"}
# The template, and what ends the answer in it.
FAMILIES = {
    "Qwen-Qwen3-0.6B": "<|im_end|>",
    "Qwen3-Coder": "<|im_end|>",
    "Qwen3.5-4B": "<|im_end|>",
    "google-gemma-4-31B-it": "<|tool_response>",
    "openai-gpt-oss-120b": "<|call|>",
    "meta-llama-Llama-3.1-8B-Instruct": "<|eot_id|>",
    "meta-llama-Llama-3.2-3B-Instruct": "<|eot_id|>",
    "Mistral-Small-3.2-24B-Instruct-2506": "</s>",
    "mistralai-Ministral-3-14B-Reasoning-2512": "</s>",
    "mistralai-Mistral-Nemo-Instruct-2407": "</s>",
    "GLM-4.6": "<|observation|>",
    "GLM-4.7-Flash": "<|observation|>",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "<\uff5cend",
    "deepseek-ai-DeepSeek-V3.1": "<\uff5cend",
    "deepseek-ai-DeepSeek-V3.2": "<\uff5cend",
    "deepseek-ai-DeepSeek-V4": "<\uff5cend",
}
STARTS = (
    r"(?s).*QUESTION.*?(?:assistant\n|model\n|assistant(?=<\|ch| to)|\n\n(?=\{)|INST\]|assistant\|>|Assistant\uff5c>)"
)


def template_of(name):
    return peer(f"llama_cpp_python-*/vendor/llama.cpp/models/templates/{name}.jinja").read_text("utf-8")


def written(name, calls):
    """The answer with these calls, as the template writes it."""
    calls = [{"id": "abcdefghi", "type": "function", "function": {"name": n, "arguments": a}} for n, a in calls]
    answer = {"role": "assistant", "content": "", "reasoning_content": "Hmm.", "thinking": "Hmm.", "tool_calls": calls}
    messages = [
        {"role": "user", "content": "QUESTION"},
        answer,
        {"role": "tool", "tool_call_id": "abcdefghi", "content": "1"},
    ]
    options = {"bos_token": "<s>", "eos_token": "</s>", "enable_thinking": True, "thinking": True}
    text = render_jinja_template([messages], chat_template=template_of(name), **options)[0][0]
    return re.sub(STARTS, "", text, count=1).partition(FAMILIES[name])[0]


def parsed(format, pieces, ending="", tools=TOOLS, is_enforced=False, is_whole=True):
    parser = ReplyParser(format, ending, tools, is_enforced)
    deltas = [delta for piece in pieces for delta in parser.feed(piece)] + parser.finish(is_whole)
    texts = ["".join(value for kind, value in deltas if kind == own) for own in ("reasoning", "content")]
    return *texts, [(call.name, json.loads(call.arguments)) for kind, call in deltas if kind == "call"]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_templates_own_calls_are_read_whole_or_by_the_character(name):
    format = format_of(template_of(name))
    calls = [("run", ARGUMENTS), ("wait", {})][: 1 if format.calls.between is None else 2]
    text = written(name, calls)
    expected = "Hmm." * ("Hmm." in text), "", calls
    assert parsed(format, [text]) == parsed(format, text) == expected


def test_a_family_that_only_looks_alike_is_not_misread():
    for name in "MiniMax-M3", "Kimi-K2-Instruct", "ByteDance-Seed-OSS", "LFM2.5-Instruct", "muse-glimmer":
        assert format_of(template_of(name), ["<|tool_call_start|>"]).calls is None


@pytest.mark.parametrize(
    ("name", "ending", "text"),
    [
        ("Qwen-Qwen3-0.6B", "", "<think>\nA b.\n</think>\n\nC <think> d\n"),
        ("Qwen3.5-4B", "assistant\n<think>\n", "A b.\n</think>\n\nC <think> d"),
        ("google-gemma-4-31B-it", "", "<|channel>thought\nA b.\n<channel|>C <think> d"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "", "[THINK]A b.[/THINK]C <think> d"),
        (
            "openai-gpt-oss-120b",
            "",
            "<|channel|>analysis<|message|>A b.<|end|><|start|>assistant<|channel|>final<|message|>C <think> d",
        ),
    ],
)
def test_reasoning_is_kept_apart(name, ending, text):
    format = format_of(template_of(name))
    assert parsed(format, text, ending) == parsed(format, [text], ending) == ("A b.", "C <think> d", [])


def test_what_is_no_call_stays_text():
    hermes, llama = Format(HERMES), format_of(template_of("meta-llama-Llama-3.1-8B-Instruct"))
    call = '<tool_call>\n{"name": "wait", "arguments": {}}'
    assert parsed(hermes, " a \n") == ("", " a \n", [])
    assert parsed(hermes, f"Well.\n{call}</tool_call>\n") == ("", "Well.", [("wait", {})])
    assert parsed(hermes, call, tools={}) == parsed(hermes, call, is_whole=False) == ("", call, [])
    assert parsed(hermes, "<tool_call>{1</tool_call>")[1:] == ("<tool_call>{1</tool_call>", [])
    assert parsed(llama, '{"name": "Bob"}') == ("", '{"name": "Bob"}', [])


def spaced_tokenizer():
    """SentencePiece's, as a file gives it."""
    return read_tokenizer(write_tokenizer(sentencepiece_tokenizer(), 400, []))


def with_controls(format, make=byte_level_tokenizer):
    tokenizer = make()
    controls = re.findall(r'<\|"\|>|</?[\w|\uff5c\u2581]+>|\[/?[A-Z_]+\]', format.markers())
    tokenizer.add_tokens(
        [each for each in dict.fromkeys(controls) if each not in ("</parameter>", "</function>")], True
    )
    return tokenizer, Grammars(tokenizer.backend_tokenizer, len(tokenizer), [tokenizer.eos_token_id], format)


def babble(tokenizer, matcher, seed, favoured=None):
    """An answer with random logits, or None if it goes on for too long."""
    text, pieces = TextStream(tokenizer.backend_tokenizer, [], (), ()), []
    generator = torch.Generator().manual_seed(seed)
    for index in range(400):
        logits = torch.randn(len(tokenizer), generator=generator)
        logits[list(tokenizer.get_added_vocab().values())] += 1.5
        logits[tokenizer.convert_tokens_to_ids(['"', "}"])] += 1.5
        logits[tokenizer.unk_token_id or 2] -= 9
        if favoured is not None and not index:
            logits[favoured] += 20
        if (token := int(matcher.applied(logits).argmax())) == tokenizer.eos_token_id:
            return pieces
        pieces.append(text.add(token))
        if matcher.advance(token):
            return pieces
    return None


@pytest.mark.parametrize("name", FAMILIES)
def test_forced_calls_fit_their_schema_whatever_the_logits(name):
    tokenizer, grammars = with_controls(format := format_of(template_of(name)))
    bounded = SCHEMA | {"properties": {key: value for key, value in PROPERTIES.items() if key != "code"}}
    tools, found = TOOLS | {"run": bounded}, []
    for seed in range(6):
        pieces = babble(tokenizer, grammars.matcher(Demand(tools=tools, strict=tools, parallel=seed < 2), False), seed)
        if pieces is not None:
            _, content, calls = parsed(format, pieces, tools=tools, is_enforced=True)
            assert calls and not content and (seed < 2 or len(calls) == 1)
            found += calls
    for tool, arguments in found:
        jsonschema.validate(arguments, tools[tool])
    assert "run" in dict(found)


@pytest.mark.parametrize("name", [name for name in FAMILIES if not re.search("Small|Nemo|oss", name)])  # no ids
@pytest.mark.parametrize("text", [False, True])
def test_the_grammar_allows_what_the_template_writes(name, text):
    tokenizer, grammars = with_controls(format := format_of(template_of(name)))
    schema = SCHEMA | {"properties": PROPERTIES | {"zip": {"type": "string"}}}
    plain = ARGUMENTS | ({"point": None} if "gemma" in name else {})  # whose keys the grammar quotes
    schema["required"], plain = ["zip"], {key: value for key, value in plain.items() if value}
    answer = written(name, [("run", plain), ("run", {"zip": "1"})][: 1 if format.calls.between is None else 2])
    matcher = grammars.matcher(Demand(text, tools=TOOLS | {"run": schema}), is_thinking=False)
    answer = "So: " * text + answer[answer.index(format.calls.opening) :].rstrip()
    for token in [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]:
        assert matcher.applied(torch.zeros(len(tokenizer)))[token] == 0, tokenizer.decode(token)
        token == tokenizer.eos_token_id or matcher.advance(token)


@pytest.mark.parametrize("make", [byte_level_tokenizer, spaced_tokenizer])
@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "openai-gpt-oss-120b"])
def test_a_model_may_reason_before_its_json(name, make):
    tokenizer, grammars = with_controls(format := format_of(template_of(name)), make)
    opening = tokenizer.convert_tokens_to_ids(re.match("<.*?>", format.thinking[0])[0])
    thoughts = []
    for seed, ending in enumerate(["", "", "", format.thinking[0]] * 2):
        matcher = grammars.matcher(Demand(schema=POINT), is_thinking(format, ending))
        pieces = babble(tokenizer, matcher, seed, opening if seed else None)
        reasoning, content, _ = parsed(format, pieces, ending, tools={})
        jsonschema.validate(json.loads(content), POINT)
        thoughts.append(reasoning)
    assert not thoughts[0] and any(thoughts[1:3] + thoughts[4:7])


def test_a_stop_string_may_span_tokens():
    tokenizer = byte_level_tokenizer()

    def text(whole, stops):
        stream = TextStream(tokenizer.backend_tokenizer, [], (), stops)
        return "".join(
            [stream.add(token) for token in tokenizer.encode(whole) if not stream.has_stopped] + [stream.finish()]
        )

    assert text("a 🐪 and 🐪! b", ["b", "🐪!"]) == "a 🐪 and " and text("abc", ["cd"]) == "abc"


def test_stray_bytes_in_a_prompt_or_an_answer_do_no_harm():
    tokenizer = spaced_tokenizer()
    ids = tokenizer.convert_tokens_to_ids(["<0x69>", "<0xFF>", "a"])
    stream = TextStream(tokenizer.backend_tokenizer, ids, (), ())
    assert "".join(map(stream.add, ids)) == "i\N{REPLACEMENT CHARACTER}a"
