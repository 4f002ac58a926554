"""`save_model`: a dense, packed or merged transformers model as a GGUF file that llama.cpp runs."""

import os
from collections.abc import Mapping
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerFast, ProcessorMixin

from torch_gguf.hf.calibration.importance import Importance
from torch_gguf.hf.export.pipeline import export_model
from torch_gguf.hf.export.reading import read_model
from torch_gguf.hf.export.recipe import Recipe


def save_model(
    model: PreTrainedModel,
    path: str | os.PathLike[str],
    tokenizer: PreTrainedTokenizerFast | ProcessorMixin | None = None,
    preset: str | None = None,
    *,
    formats: Mapping[str, str] | None = None,
    importance: Importance | None = None,
    max_shard_size: int | None = None,
    calibration: str | None = None,
    effort: str | None = None,
    size: int | None = None,
    statistics: str | os.PathLike[str] | None = None,
    torch_only: bool = False,
    projector_format: str | None = None,
    rotate: bool | None = None,
) -> Path:
    """Writes a transformers model as a GGUF file that llama.cpp runs.

    Tensors are made one at a time. An old model at `path`, whole or in shards, is replaced only once the new one is
    complete. The towers of a multimodal model go to a projector beside it, `mmproj-NAME.gguf`: in F16 for any
    quantized preset.

    Args:
        model: a dense, packed or merged model of a supported architecture, or of an equivalent class such as RoBERTa's.
        path: the file to write.
        tokenizer: by default that of the file which the model came from, if any. A multimodal model's processor
            serves too, and brings its settings for images.
        preset: one of llama.cpp's mixes, such as "Q4_K_M". None keeps each tensor's format. A tensor that has the
            chosen format already is copied byte for byte.
        formats: regular expressions for the file's names of matrices, each with a format that overrides the preset.
            The first that is found in a name applies.
        importance: spends the precision on the columns that matter.
        max_shard_size: in bytes of tensors. A larger model becomes `NAME-00001-of-0000N.gguf` and so on.
        calibration: a text like those that the model will see. "high", "max" and `size` add text that they
            sample from the model, and can do with only that.
        effort: "quick" rounds each block alone. "high" measures what each error costs, by gradients, and lets later
            weights make up for earlier ones. "max" then has each matrix make up for the errors before it, and below
            four bits tunes the scales too. Both take minutes to hours, say so first, need a causal model, and resume
            if they are interrupted. The default is "quick", or "high" if that would erase a fine-tuning of the file's
            weights.
        size: the most bytes in the file. Each matrix's format is then chosen for the least KL, and not by the preset.
        statistics: a folder in which those measurements are kept, and from which later calls reuse them.
        torch_only: writes even a file that llama.cpp would refuse, or run as another model.
        projector_format: that of the projector's matrices, such as "Q8_0".
        rotate: whether matrices are stored after a Hadamard transform, which pays with the efforts "high" and "max".
            Only readers that know llama.cpp's `prism.hadamard` keys run such a file. None follows the model's own file.

    Returns:
        The path of the file, or of its first shard.

    Raises:
        TypeError: if `model` is no transformers model, or still has an adapter.
        ValueError: for an unknown preset or format, a model that no file can express or that llama.cpp would not run,
            a weight that is not finite, a size that no choice of formats meets, or a fine-tuning that no effort keeps.

    Example:
        >>> path = tg.save_model(tg.from_pretrained("model.gguf"), "smaller.gguf", preset="Q4_0")
    """
    folder = None if statistics is None else Path(statistics)
    recipe = Recipe(
        preset,
        formats or {},
        importance,
        max_shard_size,
        calibration,
        effort,
        size,
        folder,
        torch_only,
        projector_format,
        rotate,
    )
    return export_model(lambda scratch: read_model(model, tokenizer), Path(path), recipe).shards[0]
