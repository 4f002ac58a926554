"""Images as a viewer shows them. Pillow's conversion to RGB drops transparency, and clips 16-bit values to white."""

import base64
import functools
import io
import os
from typing import Any

import numpy as np
from transformers import image_utils
from transformers.utils import is_vision_available

from torch_gguf.pickling import subclass

_PALEST_INK = 224  # that still shows on white, of 255


def read_image(source: str | os.PathLike[str] | io.BytesIO) -> Any:
    """An image file in 8-bit RGB, turned as its EXIF data says."""
    if not is_vision_available():
        raise ImportError("images need Pillow: pip install pillow")
    from PIL import Image, ImageOps, UnidentifiedImageError

    name = "the data" if isinstance(source, io.BytesIO) else source
    try:
        with Image.open(source) as image:
            return _flattened(ImageOps.exif_transpose(image)).convert("RGB")
    except UnidentifiedImageError:
        raise ValueError(f"{name} is no image that Pillow reads; save it as PNG or JPEG") from None
    except OSError as error:
        raise OSError(f"cannot read {name}: {error.strerror or error}") from None


def _flattened(image: Any) -> Any:
    """An image without transparency, and with 8 bits to a value. One that is so already comes back as it is."""
    from PIL import Image

    if image.mode.startswith(("I", "F")):
        values, clear = np.asarray(image), image.info.get("transparency")
        image = Image.fromarray(_in_8_bits(values))
        if clear is not None:
            image.putalpha(Image.fromarray(values != clear))
    if not image.has_transparency_data:
        return image
    on_white, on_black = (
        Image.alpha_composite(Image.new("RGBA", image.size, ground), image.convert("RGBA")).convert("RGB")
        for ground in ("white", "black")
    )
    light, dark = np.asarray(on_white), np.asarray(on_black)
    is_white_ink = light.min() > _PALEST_INK and np.ptp(dark) > np.ptp(light)
    return on_black if is_white_ink else on_white


def _in_8_bits(values: np.ndarray) -> np.ndarray:
    """Scales pixels to 8 bits. 32-bit ones get the narrowest usual range that holds them, or else their own."""
    usual = (65535,) if values.itemsize == 2 else (1, 255, 65535)
    values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    low, high = min(values.min(), 0), values.max()
    high = next((white for white in usual if high <= white and not low), high)
    return ((values - low) * (255 / ((high - low) or 1))).round().astype(np.uint8)


@functools.cache
def reading_images(stock: type) -> type:
    """An image processor's class, whose paths, links and Pillow images go through this module. It saves as `stock`."""

    def fetch_images(self: Any, images: Any) -> Any:
        if isinstance(images, list | tuple):
            return [fetch_images(self, each) for each in images]
        if isinstance(images, str):
            return read_image(_opened(images))
        return _flattened(images) if image_utils.is_pil_image(images) else stock.fetch_images(self, images)  # type: ignore[attr-defined]

    return subclass(stock, "image_processor", fetch_images=fetch_images)


def _opened(source: str) -> str | io.BytesIO:
    """Resolves an image's name, as transformers would, for Pillow: a link, a path, or its bytes in base64."""
    if source.startswith(("http://", "https://")):
        return io.BytesIO(image_utils.httpx.get(source, follow_redirects=True, timeout=None).raise_for_status().content)
    if os.path.isfile(source):
        return source
    try:
        return io.BytesIO(base64.b64decode("".join(source.rpartition(";base64,")[2].split()), validate=True))
    except ValueError:
        raise ValueError(f"the image {source!r:.100} is no file, no link and no base64 data") from None
