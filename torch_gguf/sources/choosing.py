"""Picks the model that a name or a tag means among the files of a folder or a repository."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from torch_gguf.file.reader import shard_names

# Files that lie beside a model: a projector, an importance matrix, a per-layer embedding, or a draft model.
_COMPANION = re.compile(r"mmproj|^imatrix|\.imatrix\.gguf$|^(ple|mtp|dflash|dspark|eagle3)-", re.IGNORECASE)
# Elsewhere in a path these words may also describe a model, so such a file only comes second.
_DOUBTFUL = re.compile(r"(?<![a-z])(imatrix|(?<!no[-_])ple|mtp|dflash|dspark|eagle3|draft)(?![a-z])", re.IGNORECASE)
_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)", re.IGNORECASE)
_USUAL_TAGS = ("Q4_K_M", "Q8_0")  # in llama.cpp's order


def match(names: list[str], wanted: str, place: str) -> str:
    """Finds the file that is called `wanted`: exactly, else in any letter case, else in some folder."""
    for pattern in (re.escape(wanted), f"(?i){re.escape(wanted)}", f"(?i).*/{re.escape(wanted)}"):
        if matches := sorted(name for name in names if re.fullmatch(pattern, name)):
            if len(matches) > 1:
                raise ValueError(f"{wanted!r} could be any of these files in {place}: {', '.join(matches)}")
            return matches[0]
    raise FileNotFoundError(f"found no {wanted!r} in {place}, among: {', '.join(sorted(names)) or 'no GGUF files'}")


def choose(names: Iterable[str], tag: str | None, subfolder: str | None, place: str, guesses: bool) -> str:
    """Chooses the one model that `tag` names. If it `guesses`, it chooses without a tag as llama.cpp does."""
    folder = PurePosixPath((subfolder or "").lower())
    models = sorted(
        {
            shard_names(name)[0]
            for name in names
            if (path := PurePosixPath(name.lower())).is_relative_to(folder)
            and not _COMPANION.search(path.name)
            and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        }
    )
    if not models:
        raise FileNotFoundError(f"{place} holds no GGUF model{f' under {subfolder}' if subfolder else ''}")
    # Some repositories hold a model both whole and in shards.
    models = [model for model in models if (whole := _SHARD.sub("", model)) == model or whole not in models]
    matches = _likeliest(models, tag)
    if guesses and not tag:
        matches = next(filter(None, (_tagged(matches, usual) for usual in _USUAL_TAGS)), matches)[:1]
    if len(matches) == 1:
        return matches[0]
    choices = f"Name one with a tag, as in {place}:Q4_K_M, or with gguf_file: {', '.join(matches or models)}"
    if not matches:
        raise FileNotFoundError(f"no model in {place} matches {tag!r}. {choices}")
    raise ValueError(f"{place} holds {len(matches)} models{f' that match {tag!r}' if tag else ''}. {choices}")


def _likeliest(models: list[str], tag: str | None) -> list[str]:
    """The matching models with the fewest words, such as "draft", that suggest a companion file."""
    doubts = {model: len(_DOUBTFUL.findall(model)) for model in models}
    for limit in sorted(set(doubts.values())):
        likely = [model for model in models if doubts[model] <= limit]
        if matches := _tagged(likely, shard_names(tag)[0]) if tag else likely:
            return matches
    return []


def _tagged(models: list[str], tag: str) -> list[str]:
    """Keeps the names that end with the tag, or else hold it as a word. `Q6_K` is not `Q6_K_L`, nor `F16` `BF16`."""
    word = rf"(^|[-._/]){re.escape(tag)}"
    for pattern in (rf"{word}((-\d+-of-\d+)?\.gguf)?$", rf"{word}[-./]"):
        if matches := [model for model in models if re.search(pattern, model, re.IGNORECASE)]:
            return _plainest(matches)
    return []


def _plainest(models: list[str]) -> list[str]:
    """Drops each model whose name only adds words to another's, as `X-UD-Q4_K_M` does to `X-Q4_K_M`."""
    words = {model: set(re.split(r"[-.]", _SHARD.sub("", PurePosixPath(model.lower()).name))) for model in models}
    return [model for model in models if not any(other < words[model] for other in words.values())]
