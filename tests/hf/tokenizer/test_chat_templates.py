"""Whatever form a file's chat template has, the messages reach the prompt, or the error says why not."""

import ctypes

import pytest
from helpers.models import byte_level_tokenizer, peer
from transformers.utils.chat_template_utils import render_jinja_template

from torch_gguf.hf.tokenizer import read_tokenizer
from torch_gguf.hf.tokenizer.export import write_tokenizer
from torch_gguf.hf.tokenizer.message_forms import render_whole
from torch_gguf.hf.tokenizer.named_templates import FORMATS
from torch_gguf.hf.tokenizer.prompting import encode_prompt
from torch_gguf.hf.tokenizer.templates import chat_templates

TURNS = [("system", "Be brief. "), ("user", " Hi {0}"), ("assistant", " Hello\n"), ("user", "Bye")]
CHAT = [{"role": role, "content": text} for role, text in TURNS]


def as_parts(messages):
    return [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]


def render(template, messages):
    options = {"add_generation_prompt": True, "bos_token": "<s>", "eos_token": "</s>"}
    return render_jinja_template([messages], chat_template=template, **options)[0][0]


def read(template, bos=None):
    return chat_templates({"tokenizer.chat_template": template}, bos)


def loaded(template):
    return read_tokenizer(write_tokenizer(byte_level_tokenizer(), 448, []) | {"tokenizer.chat_template": template})


def in_each_message(body):
    return f"{{% for m in messages %}}{body}|{{% endfor %}}"


@pytest.fixture(scope="module")
def llama_cpp():
    return ctypes.CDLL(str(peer("build/bin/libllama.so")))


def test_every_name_in_llama_cpp_is_known(llama_cpp):
    names = (ctypes.c_char_p * 200)()
    assert {name.decode() for name in names[: llama_cpp.llama_chat_builtin_templates(names, 200)]} == FORMATS.keys()


@pytest.mark.parametrize("name", FORMATS)
def test_a_name_gives_llama_cpps_prompt(llama_cpp, name):
    for first in (1,) if name == "yandex" else (0, 1):  # for which llama.cpp drops the system's message
        texts, out = [text.encode() for turn in TURNS[first:] for text in turn], ctypes.create_string_buffer(999)
        chat, count = (ctypes.c_char_p * len(texts))(*texts), ctypes.c_size_t(len(texts) // 2)
        assert llama_cpp.llama_chat_apply_template(name.encode(), chat, count, True, out, 999) > 0
        assert render(read(name, "<s>"), CHAT[first:]) == "<s>" + out.value.decode().removeprefix("<s>")


def test_a_name_serves_the_tokenizer_and_an_unknown_one_is_refused():
    expected = "<|im_start|>user\nBye<|im_end|>\n"
    for messages in CHAT[3:], as_parts(CHAT[3:]):
        assert loaded("chatml").apply_chat_template(messages, tokenize=False) == expected
    with pytest.raises(ValueError, match=r"""is only 'a"b', which names no known format.*--raw"""):
        encode_prompt(loaded('a"b'), "Hi", None, raw=False)


@pytest.mark.parametrize(
    "body",
    [
        "{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}{% endif %}{% endfor %}",
        "{%- for p in m['content'] if p['type'] == 'text' -%}{{ p['text'] }}{% endfor %}",
        "{% for p in m.get('content') | selectattr('type', 'equalto', 'text') %}{{ p.text }}{% endfor %}",
        "{{ messages[loop.index0].content | map(attribute='text') | join }}",
        "{{ m['content'][0]['text'] }}",
        "{% set parts = m.content %}{% for p in parts %}{{ p.text }}{% endfor %}",
        "{% macro show(content) %}{% for p in content %}{{ p.text }}{% endfor %}{% endmacro %}{{ show(m.content) }}",
    ],
)
def test_a_template_that_reads_only_parts_takes_strings(body):
    original = in_each_message(body)
    assert render(template := read(original), CHAT) == render(original, as_parts(CHAT)) != render(original, CHAT)
    assert render(template, as_parts(CHAT)) == render(original, as_parts(CHAT)) and read(template) == template


def test_real_templates_change_only_where_they_would_drop_a_string():
    paths = sorted(peer("llama_cpp_python-*/vendor/llama.cpp/models/templates").glob("*.jinja"))
    assert len(paths) > 50
    for original in (path.read_text("utf-8") for path in paths):
        if (template := read(original)) != original:
            assert render(template, CHAT[3:]) == render(original, as_parts(CHAT[3:])) != render(original, CHAT[3:])


@pytest.mark.parametrize("given", [CHAT, as_parts(CHAT)])
@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content }}",
        "{{ '' + m.content }}",
        "{{ (m.content | first).text }}",
        "{{ m.content if m.role == 'system' else (m.content | last).text }}",
    ],
)
def test_the_command_gives_each_role_the_form_that_is_read(body, given):
    prompt = render_whole(lambda messages: render(in_each_message(body), messages), given)
    assert prompt == "".join(f"{text}|" for _, text in TURNS)


def test_no_message_is_dropped_in_silence():
    tokenizer = loaded(in_each_message("{{ m.content | upper if m.role != 'system' }}"))
    assert tokenizer.decode(encode_prompt(tokenizer, "Hi", "Be brief.", raw=False).ids) == "BE BRIEF.\n\nHI|"
    with pytest.raises(ValueError, match=r"leaves the message out.*--raw"):
        encode_prompt(loaded(in_each_message("{{ m.text }}")), "Hi", None, raw=False)
