"""`load_processor`: a model's file and its projector as a stock transformers processor."""

import os
import warnings
from functools import partial
from typing import Any

import transformers
from transformers import ProcessorMixin
from transformers.utils import PushToHubMixin, is_torchvision_available, is_vision_available

from torch_gguf.errors import naming
from torch_gguf.hf.architectures.projectors.table import PIXEL_LIMITS, Preprocessing
from torch_gguf.hf.architectures.settings import Settings
from torch_gguf.hf.loading.pipeline import open_projector
from torch_gguf.hf.loading.request import LoadRequest
from torch_gguf.hf.tokenizer import read_tokenizer
from torch_gguf.hf.tokenizer.image_reading import reading_images
from torch_gguf.pickling import PickledByKey
from torch_gguf.sources.finding import take_hub_options


def load_processor(
    source: str | os.PathLike[str],
    gguf_file: str | None = None,
    *,
    mmproj: bool | str | os.PathLike[str] = True,
    **options: Any,
) -> Any:
    """Loads the processor of a multimodal model, which turns images, sound and text into its inputs. It needs Pillow.

    Args:
        source, gguf_file, mmproj: as in `from_pretrained`.
        options: the Hub's options, as in `from_pretrained`. Others go to the image processor if it has such a setting,
            as `size` does, and otherwise to the tokenizer, as `chat_template` and `padding_side` do.

    Returns:
        A stock transformers processor.

    Raises:
        GGUFError: if a file is damaged or holds no tokenizer, or if the projector is of another model.
        OSError: if there is no such file or repository, or no projector.

    Example:
        >>> processor = tg.load_processor("vision.gguf")
        >>> inputs = processor(text="<image>What is this?", images="photo.png", return_tensors="pt")
    """
    if not mmproj:
        raise ValueError("a processor needs a projector; load_tokenizer serves for text alone")
    if not is_vision_available():
        raise ImportError("images need Pillow: pip install pillow")
    hub = take_hub_options(options)
    projector, text = open_projector(LoadRequest(source, gguf_file, hub, mmproj=mmproj))
    config, table = projector.config(text), projector.table.preprocessing

    # transformers' own classes resize with torchvision if it is there.
    if not is_torchvision_available() and not hasattr(transformers, f"{table.image_processor}Pil"):
        raise ImportError(f"transformers' {table.image_processor} needs torchvision: pip install torchvision")
    image_class = getattr(transformers, table.image_processor + ("" if is_torchvision_available() else "Pil"))
    with naming(projector.path):
        colors, limits = _colors(table, projector.contents), _limits(table, projector.contents, config)
    own = {name: options.pop(name) for name in list(options) if name in image_class.valid_kwargs.__annotations__}
    if "min_pixels" in own or "max_pixels" in own:
        limits["size"] |= {new: own.pop(old) for old, new in PIXEL_LIMITS.items() if old in own}
    parts = {"image_processor": reading_images(image_class)(**colors | limits | table.for_images(config) | own)}
    if name := table.video_processor:
        build = getattr(transformers, name) if is_torchvision_available() else partial(NoVideos, name)
        parts["video_processor"] = build(**colors, **table.for_videos(config))
    if table.feature_extractor:
        parts["feature_extractor"] = getattr(transformers, table.feature_extractor)()

    with naming(os.fspath(source)):
        tokenizer = read_tokenizer(projector.text, **dict(projector.table.tokens) | options)
    tokenizer.name_or_path = os.fspath(source)
    if not tokenizer.chat_template:
        warnings.warn("the file has no chat template; for chats, pass the original's as chat_template=", stacklevel=2)
    return _built(table, **parts, **table.arguments(config), tokenizer=tokenizer, chat_template=tokenizer.chat_template)


def _colors(table: Preprocessing, keys: Settings) -> dict[str, Any]:
    colors = {}
    for name, known in zip(("image_mean", "image_std"), table.colors, strict=True):
        colors[name] = values = [float(value) for value in keys.list_of(f"vision.{name}", float, known)]
        if len(values) != 3 or not all(abs(value) < 1e6 and (value > 0 or name == "image_mean") for value in values):
            raise keys.error(f"vision.{name}", f"cannot be {values!r:.50}")
    return colors


def _limits(table: Preprocessing, keys: Settings, config: Any) -> dict[str, Any]:
    size = {name: keys.positive(key, int, known(config)) for name, (key, known) in table.limits.items()}
    return {name: each.read(keys) for name, each in table.recorded.items()} | ({"size": size} if size else {})


class NoVideos(PickledByKey, PushToHubMixin):
    """A placeholder for the video processor, which cannot be built without torchvision. Calling it raises."""

    model_input_names: tuple[str, ...] = ()
    _auto_class = None

    def __init__(self, name: str, **settings: Any) -> None:
        self._settings = {"video_processor_type": name, **settings}

    def to_dict(self) -> dict[str, Any]:
        """The settings that a processor saves for this placeholder."""
        return self._settings

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise ImportError("videos need torchvision: pip install torchvision")


def _built(table: Preprocessing, **arguments: Any) -> ProcessorMixin:
    """Builds the processor without its check of each part's class, which would refuse `NoVideos`."""
    processor_class = getattr(transformers, table.processor)
    processor = object.__new__(processor_class)
    processor.check_argument_for_proper_class = lambda name, part: None
    processor_class.__init__(processor, **arguments)
    del processor.check_argument_for_proper_class
    return processor
