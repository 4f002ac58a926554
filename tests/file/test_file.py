import copy
import gc
import os
import pickle
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from helpers.raw_files import NUMBER_TYPES, entry, key, raw, string, write_shards, write_with_gguf_package
from helpers.support import random_blocks

import torch_gguf as tg
from torch_gguf.file import PendingTensor, write_file
from torch_gguf.formats import FORMATS, PLAIN_TYPES

ARCHITECTURE = {"general.architecture": "test"}


@pytest.mark.parametrize("alignment", [None, 1, 8, 4096])
def test_reads_what_the_gguf_package_wrote_and_saves_the_same_bytes(tmp_path, alignment):
    path = write_with_gguf_package(tmp_path / "a.gguf", alignment)
    file, tensors = tg.GGUFFile(path), tg.load_file(path)
    assert all(file.metadata[name] == 7 and file.metadata[f"{name}s"] == [1, 2] for name in NUMBER_TYPES)
    assert file.metadata["flag"] is True
    assert (file.metadata["texts"], file.metadata["nested"]) == (["", "naïve 🦙"], [[1, 2], [3]])
    listed = [(info.name, info.format.name, info.shape) for info in file.tensors.values()]
    assert listed == [("packed", "Q5_0", (3, 32)), ("plain", "F32", (2, 3))]
    assert torch.equal(tensors["packed"].blocks, random_blocks("Q5_0", 3, 32))
    assert torch.equal(tensors["plain"], torch.arange(6.0).view(2, 3))

    tg.save_file(tensors, tmp_path / "b.gguf", pickle.loads(pickle.dumps(copy.deepcopy(file.metadata))))
    assert (tmp_path / "b.gguf").read_bytes() == path.read_bytes()


def test_every_type_survives_a_save_and_a_load(tmp_path):
    tensors = {name: tg.GGUFTensor.from_blocks(random_blocks(name, 2, 3, 256), name) for name in FORMATS}
    tensors |= {name: torch.arange(6).view(2, 3).to(plain.dtype).T for name, plain in PLAIN_TYPES.items()}
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.empty(0, 4), "trained": torch.ones(2, requires_grad=True)}
    tg.save_file(tensors, tmp_path / "a.gguf", ARCHITECTURE)
    loaded = tg.load_file(tmp_path / "a.gguf")
    assert list(loaded) == list(tensors)
    for name, tensor in tensors.items():
        assert (loaded[name].shape, loaded[name].dtype) == (tensor.shape, tensor.dtype)
        if name in FORMATS:
            assert loaded[name].format == tensor.format and torch.equal(loaded[name].blocks, tensor.blocks)
        else:
            assert torch.equal(loaded[name].double(), tensor.double())


def test_python_values_get_the_types_that_llama_cpp_expects(tmp_path):
    expected = {
        "count": (3, ["UINT32"]),
        "negative": (-3, ["INT32"]),
        "large": (2**40, ["UINT64"]),
        "epsilon": (0.5, ["FLOAT32"]),
        "huge": (1e300, ["FLOAT64"]),
        "chosen": (np.int16(3), ["INT16"]),
        "types": ([1, 3], ["ARRAY", "INT32"]),
        "scores": ([0, -1.5], ["ARRAY", "FLOAT32"]),
        "flags": ([True, False], ["ARRAY", "BOOL"]),
        "array": (np.array([1, 2], np.uint16), ["ARRAY", "UINT16"]),
    }
    tg.save_file({}, tmp_path / "a.gguf", ARCHITECTURE | {name: value for name, (value, _) in expected.items()})
    fields = gguf.GGUFReader(tmp_path / "a.gguf").fields
    for name, (value, types) in expected.items():
        assert [type.name for type in fields[name].types] == types
        assert np.array_equal(fields[name].contents(), value)


def test_version_2_invalid_utf8_and_odd_alignment(tmp_path):
    keys = [key(b"general.architecture", 8, string(b"a\xff")), key(b"general.alignment", 4, struct.pack("<I", 24))]
    header = raw(keys, [entry(b"t", [1], 0, 0)], version=2).rstrip(b"\0") + bytes(19)
    (tmp_path / "a.gguf").write_bytes(header + bytes(-len(header) % 24) + struct.pack("<f", 2.5))
    file, tensors = tg.GGUFFile(tmp_path / "a.gguf"), tg.load_file(tmp_path / "a.gguf")
    assert (file.version, tensors["t"].tolist()) == (2, [2.5])
    tg.save_file(tensors, tmp_path / "b.gguf", file.metadata)
    assert string(b"a\xff") in (tmp_path / "b.gguf").read_bytes()


def test_any_shard_opens_the_whole_model_which_saves_as_one_file(tmp_path):
    for shard in write_shards(tmp_path):
        assert {name: int(tensor[0]) for name, tensor in tg.load_file(shard).items()} == {"t0": 0, "t1": 1, "t2": 2}
    tg.save_file(tg.load_file(shard), tmp_path / "one.gguf", tg.GGUFFile(shard).metadata)
    assert tg.GGUFFile(tmp_path / "one.gguf").metadata == ARCHITECTURE


def test_writes_reach_neither_the_file_nor_another_load(tmp_path):
    path = write_with_gguf_package(tmp_path / "a.gguf")
    before, first, second = path.read_bytes(), tg.load_file(path), tg.load_file(path)
    first["plain"].zero_()
    assert second["plain"].any() and path.read_bytes() == before


def test_saving_over_the_mapped_file(tmp_path):
    path = write_with_gguf_package(tmp_path / "a.gguf")
    path.chmod(0o640)
    mode, tensors = path.stat().st_mode, tg.load_file(path)
    tg.save_file({"new": torch.ones(999)} | tensors, path, ARCHITECTURE)
    assert torch.equal(tensors["plain"], torch.arange(6.0).view(2, 3))
    assert torch.equal(tg.load_file(path)["packed"].blocks, tensors["packed"].blocks)
    assert path.stat().st_mode == mode


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def fail():
        raise OSError("no space left")

    path = write_with_gguf_package(tmp_path / "a.gguf")
    before = path.read_bytes()
    with pytest.raises(OSError, match="no space left"):
        write_file(path, ARCHITECTURE, {"t": PendingTensor(PLAIN_TYPES["F32"], (1,), fail)})
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("tensor", "metadata", "message"),
    [
        (torch.ones(1), {}, "general.architecture"),
        (torch.ones(1), ARCHITECTURE | {"bad": None}, "key 'bad'"),
        (torch.ones(1), ARCHITECTURE | {"bad": [1, "a"]}, "key 'bad'"),
        (torch.ones(1), ARCHITECTURE | {"bad": 2**64}, "key 'bad'"),
        (torch.ones(1), ARCHITECTURE | {"bad": [[[[[[[[[1]]]]]]]]]}, "could not be read back: arrays are nested"),
        (torch.ones(1), ARCHITECTURE | {"é": 1, "\udcc3\udca9": 2}, "could not be read back: duplicate"),
        (torch.ones([1] * 9), ARCHITECTURE, "9 dimensions in tensor 't'"),
        (torch.ones(1, dtype=torch.bool), ARCHITECTURE, "no type for 't'"),
        (np.ones(1), ARCHITECTURE, "not a tensor"),
        (tg.GGUFTensor.from_blocks(torch.zeros(32, 34, dtype=torch.uint8), "Q8_0").T, ARCHITECTURE, "transposed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_gguf_cannot_hold_is_refused(tmp_path, tensor, metadata, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tg.save_file({"t": tensor}, tmp_path / "a.gguf", metadata)
    assert not list(tmp_path.iterdir())


def test_a_pickled_tensor_brings_only_its_own_bytes(tmp_path):
    tg.save_file({"small": torch.ones(4), "large": torch.ones(2**18)}, tmp_path / "a.gguf", ARCHITECTURE)
    assert len(pickle.dumps(tg.load_file(tmp_path / "a.gguf")["small"])) < 2000


@pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors in /proc")
def test_only_living_tensors_hold_the_file_open(tmp_path):
    path = write_with_gguf_package(tmp_path / "a.gguf")
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    file = tg.GGUFFile(path)
    for _ in range(10):
        tg.load_file(file.path)
    assert len(os.listdir("/proc/self/fd")) == before


def test_importing_the_package_imports_nothing_heavy():
    code = "import sys, torch_gguf.cli; print(sorted({'transformers', 'triton', 'gguf'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
