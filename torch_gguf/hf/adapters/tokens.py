"""The tokenizer that an adapter was trained with. A trainer saves it beside the adapter."""

from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerFast

from torch_gguf.hf.tokenizer.export import checkpoint_tokenizer
from torch_gguf.sources.json_files import read_json

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
_SETTINGS = ("special_tokens_map.json", "tokenizer_config.json", "processor_config.json", "chat_template.json")


def tuned_tokenizer(adapter: Path, base: PreTrainedTokenizerFast | None, size: int) -> PreTrainedTokenizerFast | None:
    """The tokenizer in an adapter's folder, or `base` with the settings there. None if the folder changes nothing.

    `size` is the number of embeddings, once the adapter is applied.
    """
    settings = {key: value for name in _SETTINGS for key, value in (read_json(adapter / name) or {}).items() if value}
    template, written = settings.get("chat_template"), adapter / "chat_template.jinja"
    template = written.read_text("utf-8") if written.is_file() else template
    if any((adapter / name).is_file() for name in _VOCABULARIES):
        tokenizer = checkpoint_tokenizer(adapter)
        tokenizer.chat_template = tokenizer.chat_template or template or (base and base.chat_template)
    elif base is not None and (template or settings or (adapter / "added_tokens.json").is_file()):
        tokenizer = _with_settings(base, settings, adapter)
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}
        tokenizer.chat_template = template or tokenizer.chat_template
    else:
        return None
    _check_embedded(tokenizer, size, adapter)
    return tokenizer


def add_end_tokens(model: Any, adapter: Path, tokenizer: PreTrainedTokenizerFast | None) -> None:
    """Makes the model stop at the adapter's end tokens, besides its own."""
    if not model.can_generate():
        return
    named = (
        tokenizer and tokenizer.eos_token_id,
        (read_json(adapter / "generation_config.json") or {}).get("eos_token_id"),
        model.generation_config.eos_token_id,
    )
    ids = [id for each in named if each is not None for id in torch.as_tensor(each).flatten().tolist()]
    if set(ids) != set(torch.as_tensor([] if named[-1] is None else named[-1]).flatten().tolist()):
        model.generation_config.eos_token_id = list(dict.fromkeys(ids))


def _with_settings(tokenizer: PreTrainedTokenizerFast, settings: dict[str, Any], folder: Path) -> Any:
    """Gives a tokenizer the added and special tokens of a folder that has its settings, but no vocabulary."""
    added = {id: {"content": token} for token, id in (read_json(folder / "added_tokens.json") or {}).items()}
    added |= {int(id): token for id, token in settings.get("added_tokens_decoder", {}).items()}
    for id, token in sorted(added.items()):
        if token["content"] not in tokenizer.added_tokens_encoder:
            tokenizer.add_tokens([token["content"]], special_tokens=bool(token.get("special")))
        if tokenizer.backend_tokenizer.token_to_id(token["content"]) != id:
            raise ValueError(f"{folder} adds the token {token['content']!r}, but lacks the tokenizer.json that has it")
    for name in settings.keys() & {"bos_token", "eos_token", "pad_token"}:
        token = settings[name]["content"] if isinstance(settings[name], dict) else settings[name]
        if tokenizer.backend_tokenizer.token_to_id(token) is None:
            raise ValueError(f"{folder} names the token {token!r}, but lacks the tokenizer.json that has it")
        setattr(tokenizer, name, token)
    return tokenizer


def _check_embedded(tokenizer: PreTrainedTokenizerFast, size: int, folder: Path) -> None:
    """Raises if an added token has no embedding. Padding and Gemma 3's marks for images need none."""
    named = tokenizer.special_tokens_map.items()
    idle = {token for name, token in named if isinstance(token, str) and name not in ("bos_token", "eos_token")}
    if beyond := [token for token, id in tokenizer.get_added_vocab().items() if id >= size and token not in idle]:
        raise ValueError(
            f"the tokenizer in {folder} has the new token {beyond[0]!r}, but the adapter has no embedding for it; "
            "save the adapter with save_embedding_layers=True"
        )
