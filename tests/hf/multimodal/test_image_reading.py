"""Transparent and deep images reach the model as a viewer shows them."""

import base64
import copy
import functools
import http.server
import threading

import numpy as np
import pytest
import torch
from PIL import Image

import torch_gguf as tg
from torch_gguf.hf.tokenizer.image_reading import read_image

GREYS = np.arange(256, dtype=np.uint8).reshape(16, 16)


def ink(level):
    """Ink of one grey, at every opacity."""
    return Image.fromarray(np.stack([np.full_like(GREYS, level)] * 3 + [GREYS], -1))


def palette():
    image = Image.fromarray(GREYS).convert("P")
    image.putpalette([0] * 768)
    image.info["transparency"] = bytes(range(256))
    return image


def keyed(image, clear):
    image.info["transparency"] = clear
    return image


DEEP = GREYS.astype(np.uint16) * 257
IMAGES = {
    "black ink.png": (ink(0), 255 - GREYS),
    "black ink.webp": (ink(0), 255 - GREYS),
    "grey and alpha.png": (ink(0).convert("LA"), 255 - GREYS),
    "palette.png": (palette(), 255 - GREYS),
    "white ink.png": (ink(255), GREYS),
    "opaque white.png": (Image.new("RGBA", (16, 16), "white"), GREYS | 255),
    "one clear grey.png": (keyed(Image.fromarray(GREYS), 0), np.where(GREYS, GREYS, 255)),
    "16 bits.png": (Image.fromarray(DEEP), GREYS),
    "16 bits with a clear grey.png": (keyed(Image.fromarray(DEEP), 257), np.where(GREYS == 1, 255, GREYS)),
    "16 bits.pgm": (Image.fromarray(DEEP), GREYS),
    "big-endian.tiff": (Image.fromarray(DEEP.astype(">u2")), GREYS),
    "signed.tiff": (Image.fromarray(GREYS.astype(np.int32) * 10 - 1000), GREYS),
    "floats.tiff": (Image.fromarray(GREYS / np.float32(255)), GREYS),
}


@pytest.mark.parametrize("name", IMAGES)
def test_a_file_gives_what_it_shows(tmp_path, name):
    image, expected = IMAGES[name]
    image.save(tmp_path / name, lossless=True)
    assert np.array_equal(read_image(tmp_path / name), np.stack([expected] * 3, -1))


@pytest.mark.parametrize("name", ["black ink.png", "16 bits.png"])
def test_the_processor_reads_so_from_every_source(files, tmp_path, name):
    (image, shown), processor = IMAGES[name], copy.deepcopy(tg.load_processor(files("gemma3")))
    image.save(path := tmp_path / "a.png")

    def pixels(source):
        messages = [{"role": "user", "content": [{"type": "image", "image": source}]}]
        inputs = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
        return inputs["pixel_values"]

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        link, data = f"http://127.0.0.1:{server.server_port}/a.png", base64.b64encode(path.read_bytes()).decode()
        for source in link, image, str(path), data, f"data:image/png;base64,{data}":
            assert torch.equal(pixels(source), pixels(Image.fromarray(shown).convert("RGB")))
    with pytest.raises(ValueError, match=r"'absent\.png' is no file"):
        pixels("absent.png")
