"""GGUF files put together byte by byte, without our writer, and one for each way in which a file can be damaged."""

import struct

import gguf
import numpy as np

from helpers.support import random_blocks

NUMBER_TYPES = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float32", "float64"]


def string(text):
    return struct.pack("<Q", len(text)) + text


def key(name, type_id, payload):
    return string(name) + struct.pack("<I", type_id) + payload


def entry(name, dims, type_id, offset):
    return string(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, type_id, offset)


def raw(keys=(), entries=(), data=b"", version=3, counts=None):
    header = (
        b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(entries), len(keys)))) + b"".join([*keys, *entries])
    )
    return header + bytes(-len(header) % 32) + data


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_with_gguf_package(path, alignment=None):
    writer = gguf.GGUFWriter(path, "test")
    if alignment:
        writer.add_custom_alignment(alignment)
    for name in NUMBER_TYPES:
        getattr(writer, f"add_{name}")(name, 7)
        writer.add_key_value(f"{name}s", [1, 2], gguf.GGUFValueType.ARRAY, gguf.GGUFValueType[name.upper()])
    writer.add_bool("flag", True)
    writer.add_array("texts", ["", "naïve 🦙"])
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_tensor("packed", random_blocks("Q5_0", 3, 32).numpy(), raw_dtype=gguf.GGMLQuantizationType.Q5_0)
    writer.add_tensor("plain", np.arange(6, dtype=np.float32).reshape(2, 3))
    finish(writer)
    return path


def write_shards(folder, tensors=3):
    folder.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(folder / "m.gguf", "test", split_max_tensors=2, small_first_shard=True)
    for index in range(tensors):
        writer.add_tensor(f"t{index}", np.full(4, index, np.float32))
    finish(writer)
    return sorted(folder.glob("m-*.gguf"))


NESTED = struct.pack("<IQ", 9, 1)
DAMAGED = {
    "empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "HTML page": b"\n<!DOCTYPE html><html></html>",
    "old GGML file": b"tjgg\x03\0\0\0",
    "not a GGUF file": b"PK\x03\x04",
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
    "version 1": raw(version=1),
    "header runs past": raw([key(b"a", 8, string(b"text"))])[:40],
    "tensors; the limit": raw(counts=(2**60, 0)),
    "keys; the limit": raw(counts=(0, 2**60)),
    "bytes in a string": raw([key(b"a", 8, struct.pack("<Q", 2**60))]),
    "array elements": raw([key(b"a", 9, struct.pack("<IQ", 0, 2**60))]),
    "bytes in a name": raw([struct.pack("<Q", 2**20)]),
    "9,223,372,036,854,775,808 bytes in a string": raw([key(b"a", 9, struct.pack("<IQQQ", 8, 2, 2**63, 0))]),
    "truncated: the header": raw([key(b"a", 9, struct.pack("<IQ", 8, 2**24) + bytes(2**20))]),
    "more than 65,536 arrays": raw([key(b"a", 9, struct.pack("<IQ", 9, 2**17) + bytes(12 * 2**17))]),
    "nested": raw([key(b"a", 9, NESTED * 10_000)]),
    "value type 13": raw([key(b"a", 13, b"")]),
    "duplicate metadata key": raw([key(b"a", 0, b"\1")] * 2),
    "general.alignment": raw([key(b"general.alignment", 4, bytes(4))]),
    "duplicate tensor": raw([], [entry(b"t", [8], 0, 0), entry(b"t", [8], 0, 32)], bytes(64)),
    "type id 99": raw([], [entry(b"t", [8], 99, 0)], bytes(32)),
    "partial Q4_0 block": raw([], [entry(b"t", [48], 2, 0)], bytes(32)),
    "dimensions": raw([], [entry(b"t", [1] * 9, 0, 0)], bytes(32)),
    "impossible shape": raw([], [entry(b"t", [2**63, 0], 0, 0)]),
    "misaligned": raw([], [entry(b"t", [1], 0, 4)], bytes(32)),
    "1 bytes past the end of the file: the file is truncated": raw([], [entry(b"t", [16], 0, 0)], bytes(63)),
    "offset is out of range": raw([], [entry(b"t", [8], 0, 2**64 - 32)], bytes(32)),
    "overlaps": raw([], [entry(b"t", [16], 0, 0), entry(b"u", [8], 0, 32)], bytes(64)),
    "fork": raw([], [entry(b"t", [32], 2, 0), entry(b"u", [8], 0, 64)], bytes(96)),
}
