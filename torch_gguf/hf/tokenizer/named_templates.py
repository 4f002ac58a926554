"""The chat formats that llama.cpp knows by name, as Jinja templates. Some files hold only such a name."""

import json
from typing import Any, NamedTuple


class _Format(NamedTuple):
    """Each role's turn, in which `{}` stands for the message, and what opens the answer."""

    system: str
    user: str
    assistant: str
    answer: str = ""
    start: str = ""
    trimmed: str = ""  # the roles whose messages lose the white space around them
    is_system_inside: bool = False  # whether its turn lies inside the user's next, before the message
    default_system: str | None = None
    tool: str | None = None


_ALL = "system user assistant tool"


def _alike(turn: str, roles: str = _ALL, **changes: Any) -> _Format:
    """A format whose turns differ only in their `ROLE`, which it spells as in `roles`."""
    turns = {role: turn.replace("ROLE", name) for role, name in zip(_ALL.split(), roles.split(), strict=False)}
    fields: dict[str, Any] = {**turns, "answer": turns["assistant"].partition("{}")[0], **changes}
    return _Format(**fields)


def _wide(name: str) -> str:
    """A token between full-width bars, as DeepSeek and Hunyuan spell theirs."""
    return f"<\uff5c{name}\uff5c>".replace(" ", "\u2581")


def _instructed(system: str, user: str, assistant: str = "{}</s>", **changes: Any) -> _Format:
    return _Format(system, user, assistant, is_system_inside=True, **changes)


_LLAMA2 = _instructed("<<SYS>>\n{}\n<</SYS>>\n\n", "[INST] {} [/INST]")
_VICUNA = _Format("{}\n\n", "USER: {}\n", "ASSISTANT: {}</s>\n", "ASSISTANT:")
_BAILING = _alike("<role>ROLE</role>{}", "SYSTEM HUMAN ASSISTANT")
_DEEPSEEK_END = _wide("end of sentence")
_HY_SYSTEM, _HY_USER, _HY_ASSISTANT = (_wide(f"hy_{name}") for name in ("place holder no 3", "User", "Assistant"))

_NAMED = {
    "chatml": _alike("<|im_start|>ROLE\n{}<|im_end|>\n"),
    "llama2": _LLAMA2._replace(system="{}\n"),
    "llama2-sys": _LLAMA2,
    "llama2-sys-bos": _LLAMA2._replace(user=f"<s>{_LLAMA2.user}"),
    "llama2-sys-strip": _LLAMA2._replace(trimmed=_ALL),
    "llama3": _alike("<|start_header_id|>ROLE<|end_header_id|>\n\n{}<|eot_id|>", trimmed=_ALL),
    "llama4": _alike("<|header_start|>ROLE<|header_end|>\n\n{}<|eot|>", trimmed=_ALL),
    "mistral-v1": _instructed("{}\n\n", " [INST] {} [/INST]", " {}</s>"),
    "mistral-v3": _instructed("{}\n\n", "[INST] {}[/INST]", " {}</s>", trimmed="assistant"),
    "mistral-v3-tekken": _instructed("{}\n\n", "[INST]{}[/INST]"),
    "mistral-v7": _Format("[SYSTEM_PROMPT] {}[/SYSTEM_PROMPT]", "[INST] {}[/INST]", " {}</s>"),
    "mistral-v7-tekken": _Format("[SYSTEM_PROMPT]{}[/SYSTEM_PROMPT]", "[INST]{}[/INST]", "{}</s>"),
    "gemma": _instructed(
        "{}\n\n",
        "<start_of_turn>user\n{}<end_of_turn>\n",
        "<start_of_turn>model\n{}<end_of_turn>\n",
        answer="<start_of_turn>model\n",
        trimmed=_ALL,
    ),
    "phi3": _alike("<|ROLE|>\n{}<|end|>\n"),
    "phi4": _alike("<|im_start|>ROLE<|im_sep|>{}<|im_end|>"),
    "falcon3": _alike("<|ROLE|>\n{}\n"),
    "zephyr": _alike("<|ROLE|>\n{}<|endoftext|>\n"),
    "monarch": _alike("<s>ROLE\n{}</s>\n"),
    "orion": _instructed("{}\n\n", "Human: {}\n\nAssistant: </s>"),
    "openchat": _Format(
        "{}<|end_of_turn|>",
        "GPT4 Correct User: {}<|end_of_turn|>",
        "GPT4 Correct Assistant: {}<|end_of_turn|>",
        "GPT4 Correct Assistant:",
    ),
    "vicuna": _VICUNA,
    "vicuna-orca": _VICUNA._replace(system="SYSTEM: {}\n"),
    "deepseek": _Format("{}", "### Instruction:\n{}\n", "### Response:\n{}\n<|EOT|>\n", "### Response:\n"),
    "deepseek2": _Format("{}\n\n", "User: {}\n\n", "Assistant: {}" + _DEEPSEEK_END, "Assistant:"),
    "deepseek3": _Format("{}\n\n", _wide("User") + "{}", _wide("Assistant") + "{}" + _DEEPSEEK_END, _wide("Assistant")),
    "deepseek-ocr": _alike("{}"),
    "command-r": _alike(
        "<|START_OF_TURN_TOKEN|><|ROLE_TOKEN|>{}<|END_OF_TURN_TOKEN|>", "SYSTEM USER CHATBOT", trimmed=_ALL
    ),
    "chatglm3": _alike("<|ROLE|>\n {}", start="[gMASK]sop", answer="<|assistant|>"),
    "chatglm4": _alike("<|ROLE|>\n{}", start="[gMASK]<sop>"),
    "glmedge": _alike("<|ROLE|>\n{}", answer="<|assistant|>"),
    "minicpm": _Format("{}", "<用户>{}<AI>", "{}", trimmed=_ALL),
    "exaone3 exaone4": _alike("[|ROLE|]{}[|endofturn|]\n", user="[|user|]{}\n", trimmed=_ALL),
    "exaone-moe": _alike("<|ROLE|>\n{}<|endofturn|>\n", trimmed=_ALL),
    "rwkv-world": _Format("System: {}\n\n", "User: {}\n\n", "Assistant: {}\n\n", "Assistant:", trimmed=_ALL),
    "granite granite-4.0 granite-4.1": _alike("<|start_of_role|>ROLE<|end_of_role|>{}<|end_of_text|>\n"),
    "gigachat": _alike(
        "ROLE<|role_sep|>{}<|message_sep|>",
        start="<s>",
        system="{}<|message_sep|>",
        user="user<|role_sep|>{}<|message_sep|>available functions<|role_sep|>[]<|message_sep|>",
    ),
    "megrez": _alike("<|role_start|>ROLE<|role_end|>{}<|turn_end|>"),
    "yandex": _instructed("{}\n\n", " Пользователь: {}\n\n", " Ассистент: {}\n\n", answer=" Ассистент:[SEP]"),
    "bailing": _BAILING,
    "bailing-think": _BAILING._replace(answer=f"{_BAILING.answer}<think>"),
    "bailing2": _alike(
        "<role>ROLE</role>{}<|role_end|>", "SYSTEM HUMAN ASSISTANT", default_system="detailed thinking off"
    ),
    "smolvlm": _Format(
        "{}\n\n", "User: {}<end_of_utterance>\n", "Assistant: {}<end_of_utterance>\n", "Assistant:", "<|im_start|>"
    ),
    "hunyuan-moe": _Format("<|startoftext|>{}<|extra_4|>", "<|startoftext|>{}<|extra_0|>", "{}<|eos|>"),
    "hunyuan-dense": _Format(
        "{}" + _HY_SYSTEM, _HY_USER + "{}" + _HY_ASSISTANT, _HY_ASSISTANT + "{}" + _wide("hy_place holder no 2")
    ),
    "hunyuan-vl": _Format("{}" + _HY_SYSTEM, "{}" + _HY_USER, "{}" + _HY_ASSISTANT, "", _wide("hy_begin of sentence")),
    "gpt-oss": _alike(
        "<|start|>ROLE<|message|>{}<|end|>",
        assistant="<|start|>assistant<|message|>{}<|return|>",
        answer="<|start|>assistant",
    ),
    "kimi-k2": _alike("<|im_ROLE|>ROLE<|im_middle|>{}<|im_end|>", tool="<|im_system|>tool<|im_middle|>{}<|im_end|>"),
    "seed_oss": _alike("<seed:bos>ROLE\n{}<seed:eos>", trimmed="assistant"),
    "grok-2": _alike("ROLE: {}<|separator|>\n\n", "System Human Assistant", answer="Assistant:", trimmed="system user"),
    "pangu-embedded": _alike("[unused9]ROLE\uff1a{}[unused10]", "系统 用户 助手 工具", default_system=""),
    "solar-open": _alike("<|begin|>ROLE<|content|>{}<|end|>", answer="<|begin|>assistant"),
}
FORMATS = {name: format for names, format in _NAMED.items() for name in names.split()}

_CONVERSATION = """{{- start }}
{%- if default_system is string and messages[0].role != 'system' %}{{ default_system }}{% endif %}
{%- set held = namespace(system='') %}
{%- for message in messages %}
    {%- if message.role not in turns %}{{ raise_exception('this chat format has no role ' ~ message.role) }}{% endif %}
    {%- set text = message.content if message.content is string else message.content | map(attribute='text') | join %}
    {%- set text = text | trim if message.role in trimmed else text %}
    {%- set turn = turns[message.role][0] ~ held.system ~ text ~ turns[message.role][1] %}
    {%- if is_system_inside and message.role == 'system' %}
        {%- set held.system = turn %}
    {%- else %}
        {%- set held.system = '' %}
        {{- turn }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ answer }}{% endif %}"""


def template_named(name: str, bos: str | None) -> str:
    """The template of a format, which opens with `bos`. For an unknown name, one that raises when it is used."""
    if (format := FORMATS.get(name.strip().lower())) is None:
        problem = f"the chat template is only {name!r:.50}, which names no known format"
        return f"{{{{ raise_exception({_literal(f'{problem}; pass the original as chat_template=, or try --raw')}) }}}}"
    fields = format._asdict()
    has_bos = bos is None or (format.start or format.user).startswith(bos)
    values = {
        "turns": {role: fields[role].split("{}") for role in _ALL.split() if fields[role]},
        "start": format.start if has_bos else f"{bos}{format.start}",
        "answer": format.answer,
        "trimmed": format.trimmed.split(),
        "is_system_inside": format.is_system_inside,
        "default_system": format.default_system is not None and format.system.format(format.default_system),
    }
    return "".join(f"{{%- set {key} = {_literal(value)} %}}\n" for key, value in values.items()) + _CONVERSATION


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
