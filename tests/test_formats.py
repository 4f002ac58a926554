import gguf
import numpy as np
import pytest
import torch
from helpers.support import random_blocks

from torch_gguf.backends import inductor, reference
from torch_gguf.formats import FORMATS, PLAIN_TYPES

ACTIVATION_FORMATS = {"Q8_1", "Q8_K"}  # ggml uses these for activations, so its tools write no samples of them
UNKNOWN_TO_GGUF = {"Q1_0", "Q2_0", "F8_E4M3", *ACTIVATION_FORMATS}


@pytest.mark.parametrize("name", sorted({*FORMATS, *PLAIN_TYPES} - UNKNOWN_TO_GGUF))
def test_ids_and_sizes_match_the_gguf_package(name):
    kind = FORMATS.get(name) or PLAIN_TYPES[name]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    assert (kind.type_id, kind.row_bytes(block_size)) == (gguf.GGMLQuantizationType[name], block_bytes)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", sorted(FORMATS.keys() - UNKNOWN_TO_GGUF))
def test_any_bytes_decode_as_in_the_gguf_package(name):
    blocks = np.random.default_rng(0).integers(0, 256, (1024, 2 * FORMATS[name].block_bytes), dtype=np.uint8)
    actual = reference.dequantize(torch.from_numpy(blocks), FORMATS[name], torch.float32)
    np.testing.assert_array_equal(actual, gguf.dequantize(blocks, gguf.GGMLQuantizationType[name]))


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("Q1_0", [("d", "<f2"), ("qs", "u1", 16)]),
        ("Q2_0", [("d", "<f2"), ("qs", "u1", 16)]),
        ("Q8_1", [("d", "<f2"), ("s", "<f2"), ("qs", "i1", 32)]),
        ("Q8_K", [("d", "<f4"), ("qs", "i1", 256), ("bsums", "<i2", 16)]),
    ],
)
def test_the_other_formats_decode_as_their_c_structs_say(name, layout):
    blocks = random_blocks(name, 64, FORMATS[name].block_size)
    structs = blocks.numpy().view(np.dtype(layout))[:, 0]
    codes = structs["qs"].astype(np.float32)
    if name in ("Q1_0", "Q2_0"):
        bits = np.unpackbits(structs["qs"], axis=1, bitorder="little").astype(np.float32)
        codes = 2 * bits - 1 if name == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
    expected = structs["d"].astype(np.float32)[:, None] * codes
    np.testing.assert_array_equal(reference.dequantize(blocks, FORMATS[name], torch.float32), expected)


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - ACTIVATION_FORMATS))
@pytest.mark.parametrize(
    "backend", [reference, pytest.param(inductor, marks=pytest.mark.slow)], ids=["reference", "inductor"]
)
def test_decoders_equal_ggml_bit_for_bit(backend, name, reference_data):
    samples = np.load(reference_data / "blocks.npz")
    values = backend.dequantize(torch.from_numpy(samples[f"{name}.blocks"]), FORMATS[name], torch.float32)
    np.testing.assert_array_equal(values.numpy().view(np.int32), samples[f"{name}.values"].view(np.int32))
