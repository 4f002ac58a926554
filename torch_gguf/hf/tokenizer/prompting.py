"""Messages as token ids. A chat template is a program from the file, so it runs within limits."""

import contextlib
import copy
import functools
import inspect
import os
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tokenizers import normalizers
from transformers import PreTrainedTokenizerFast

from torch_gguf.hf.tokenizer.images import Images
from torch_gguf.hf.tokenizer.message_forms import Message, render_whole, with_text
from torch_gguf.hf.tokenizer.template_process import TemplateProcess

CHARACTERS_PER_TOKEN = 16  # four times that of English
_LONGEST_CONTEXT = 1 << 20  # tokens; a file that claims more is not believed
_LONG_TEXT = 100_000  # characters, from which encoding releases the GIL


class Prompt(NamedTuple):
    ids: list[int]
    media: Mapping[str, Any] = {}  # the model's other arguments, for the images among the ids
    turn_ends: Sequence[int] = ()  # lengths of the prefixes that a later prompt is likely to share
    ending: str = ""  # its last characters, in which a template may have begun the answer


class Prompter:
    """Makes the prompts of one tokenizer, on one thread at a time. Close it after use."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self.tokenizer, self._marker = tokenizer, uuid.uuid4().hex
        self.process = TemplateProcess(functools.partial(_render, tokenizer))
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
        self._controls = [token.content for token in added if token.special]

    def close(self) -> None:
        self.process.close()

    def message(self, prompt: str, system: str | None, raw: bool, images: Images | None = None) -> Prompt:
        """Makes the prompt for one user's message, through the chat template unless there is none or it is `raw`."""
        if self.tokenizer.chat_template and not raw:
            messages = [{"role": "system", "content": system}] if system is not None else []
            messages.append({"role": "user", "content": prompt})
            return self.chat(images.placed_in(messages) if images else messages, images)
        if system is not None:
            raise ValueError("a system message needs a chat template, and none is in use")
        text = _within_context(prompt, self.tokenizer)
        if images:
            return _as_prompt(images.inputs(text, self.tokenizer, is_raw=True))
        return _as_prompt({"input_ids": [_encode(self.tokenizer, text, frames=True)]})

    def chat(
        self,
        messages: list[Message],
        images: Images | None = None,
        tools: list[dict[str, Any]] | None = None,
        variables: Mapping[str, Any] = {},
    ) -> Prompt:
        """The prompt for the next answer. A control token that the arguments spell out stays text.

        A marker breaks it up while the tokenizer looks for control tokens, and the normalizer then takes that out.

        Args:
            messages: as transformers takes them, with a part of the type "image" for each of `images`.
            variables: for the template, such as `enable_thinking`.
        """
        arguments = inspect.signature(self.tokenizer.apply_chat_template).parameters.keys()
        if taken := variables.keys() & {*arguments, "self", "messages", "conversations"}:
            raise ValueError(f"chat_template_kwargs cannot set {min(taken)!r}")
        text, ends = self.process(*self._with_markers([messages, {**variables, "tools": tools}]))
        tokenizer = self._tokenizer_dropping_markers if self._marker in text else self.tokenizer
        prompt = _as_prompt(images.inputs(text, tokenizer) if images else {"input_ids": [_encode(tokenizer, text)]})
        turn_ends = [len(prompt.ids) - len(_encode(tokenizer, text[end:])) for end in ends]
        return prompt._replace(turn_ends=turn_ends, ending=text[ends[-1] :][-200:])

    def _with_markers(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._with_markers(key): self._with_markers(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._with_markers, value))
        return self._starts.sub(rf"\g<0>{self._marker}", value) if isinstance(value, str) and self._controls else value

    @functools.cached_property
    def _starts(self) -> re.Pattern[str]:
        firsts = re.escape("".join({control[0] for control in self._controls}))
        return re.compile(f"(?=[{firsts}])(?={'|'.join(map(re.escape, self._controls))}).", re.DOTALL)

    @functools.cached_property
    def _tokenizer_dropping_markers(self) -> PreTrainedTokenizerFast:
        backend = (tokenizer := copy.deepcopy(self.tokenizer)).backend_tokenizer
        steps = [normalizers.Replace(self._marker, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        return tokenizer


def encode_prompt(
    tokenizer: PreTrainedTokenizerFast, prompt: str, system: str | None, raw: bool, images: Images | None = None
) -> Prompt:
    """`Prompter.message`, for a single prompt."""
    with contextlib.closing(Prompter(tokenizer)) as prompter:
        return prompter.message(prompt, system, raw, images)


def _encode(tokenizer: PreTrainedTokenizerFast, text: str, frames: bool = False) -> list[int]:
    backend = tokenizer.backend_tokenizer
    if len(text) > _LONG_TEXT:  # Only the call for batches releases the GIL.
        return backend.encode_batch([text], add_special_tokens=frames)[0].ids
    return backend.encode(text, add_special_tokens=frames).ids


def _as_prompt(inputs: dict[str, Any]) -> Prompt:
    inputs.pop("attention_mask", None)
    if not (ids := list(map(int, inputs.pop("input_ids")[0]))):
        raise ValueError("the prompt is empty")
    return Prompt(ids, inputs)


def _within_context(text: str, tokenizer: PreTrainedTokenizerFast) -> str:
    context = min(tokenizer.model_max_length, _LONGEST_CONTEXT)
    if len(text) > CHARACTERS_PER_TOKEN * context:
        raise ValueError(
            f"the prompt has {len(text):,} characters, far more than the model's context of {context:,} tokens holds"
        )
    return text


def _render(
    tokenizer: PreTrainedTokenizerFast, messages: list[Message], variables: dict[str, Any]
) -> tuple[str, list[int]]:
    """The prompt, and where in it the last message's text starts and its turn ends."""

    template: Any = tokenizer.apply_chat_template

    def apply(given: list[Message], **changes: Any) -> str:
        options = {"add_generation_prompt": True, "tokenize": False, **variables, **changes}
        return render_whole(lambda each: _within_context(template(each, **options), tokenizer), given)

    text = apply(messages)
    if (tools := variables["tools"]) and (
        not all(tool["function"]["name"] in text for tool in tools)
        or _shared_length(text, apply, messages, tools=None) < 0
    ):
        raise ValueError("it does not show the model any `tools`; leave them out")
    question = _shared_length(text, apply, [*messages[:-1], with_text(messages[-1], "\N{SECTION SIGN}")])
    turn = _shared_length(text, apply, messages, add_generation_prompt=False)
    return text, [max(question, 0), len(text) if turn < 0 else turn]


def _shared_length(text: str, apply: Any, messages: list[Message], **changes: Any) -> int:
    """For how many characters another prompt agrees with `text`: -1 for all, and 0 if the template refuses it."""
    try:
        other = apply(messages, **changes)
    except Exception:
        return 0
    return -1 if other == text else len(os.path.commonprefix([text, other]))  # noqa: RUF071 (of characters)
