"""What holds for any input, on examples that Hypothesis draws from a fixed seed."""

import functools
import struct

import gguf
import numpy as np
import pytest
import torch
from fuzz_parser import contents, is_read
from helpers.raw_files import NUMBER_TYPES, entry, raw, write_with_gguf_package
from helpers.support import random_blocks
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import torch_gguf as tg
from torch_gguf import ops
from torch_gguf.backends import reference
from torch_gguf.formats import FORMATS, PLAIN_TYPES


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


formats = st.sampled_from(sorted(FORMATS))
edges = st.sampled_from([0, 1, 2, 9, 31, 32, 256, 2**24, 2**31, 2**32 - 1, 2**60, 2**63, 2**64 - 1])


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return write_with_gguf_package(tmp_path_factory.mktemp("sound") / "a.gguf").read_bytes()


@seeded(400)
@given(st.data())
def test_a_damaged_file_is_refused_or_copied_faithfully(tmp_path, sound, data):
    damaged, places = bytearray(sound), st.integers(0, len(sound) - 1)
    patches = st.binary(max_size=4) | edges.map(struct.Struct("<Q").pack)
    for place, patch in data.draw(st.lists(st.tuples(places, patches), max_size=3)):
        damaged[place : place + len(patch)] = patch
    (tmp_path / "a.gguf").write_bytes(damaged)
    assert is_read(tmp_path / "a.gguf") or damaged != sound


def test_every_truncation_that_loses_a_value_is_refused(tmp_path, sound):
    padding = len(sound) - len(sound.rstrip(b"\0"))
    for length in range(len(sound) - padding):
        (tmp_path / "a.gguf").write_bytes(sound[:length])
        assert not is_read(tmp_path / "a.gguf")


@seeded(300)
@given(st.lists(st.tuples(st.lists(edges, max_size=4), st.integers(0, 44), edges), max_size=2))
def test_an_accepted_tensor_lies_inside_the_file(tmp_path, entries):
    (tmp_path / "a.gguf").write_bytes(raw([], [entry(b"%d" % i, *each) for i, each in enumerate(entries)], bytes(1024)))
    if is_read(tmp_path / "a.gguf"):
        assert all(info.offset + info.nbytes <= 1024 for info in tg.GGUFFile(tmp_path / "a.gguf").tensors.values())


@st.composite
def any_tensor(draw):
    name, leading = draw(formats | st.sampled_from(sorted(PLAIN_TYPES))), draw(st.lists(st.integers(0, 3), max_size=3))
    width = FORMATS[name].block_bytes if name in FORMATS else PLAIN_TYPES[name].dtype.itemsize
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    data = torch.randint(256, (*leading, width * draw(st.integers(1, 2))), dtype=torch.uint8, generator=generator)
    return tg.GGUFTensor.from_blocks(data, name) if name in FORMATS else data.view(PLAIN_TYPES[name].dtype)


numbers = st.sampled_from(NUMBER_TYPES).map(np.dtype)
values = st.one_of(
    st.text(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.lists(st.text(), min_size=1),
    numbers.flatmap(arrays.from_dtype),
    arrays.arrays(numbers, st.integers(1, 5)),
)


@seeded(100)
@given(st.dictionaries(st.text(), any_tensor(), max_size=4), st.dictionaries(st.text(), values), st.integers(0, 9))
def test_what_is_written_is_read_back_by_us_and_by_the_gguf_package(tmp_path, tensors, metadata, power):
    metadata = {f"a.{key}": value for key, value in metadata.items()}
    metadata |= {"general.architecture": "test", "general.alignment": 2**power}
    tg.save_file(tensors, tmp_path / "a.gguf", metadata)
    assert contents(tg.load_file(tmp_path / "a.gguf")) == contents(tensors)
    np.testing.assert_equal(tg.GGUFFile(tmp_path / "a.gguf").metadata, metadata)

    tg.save_file({}, tmp_path / "b.gguf", metadata)  # the package lacks some formats
    fields = gguf.GGUFReader(tmp_path / "b.gguf").fields
    np.testing.assert_equal({key: fields[key].contents() for key in metadata}, metadata)


def scattered(draw, tensor):
    """The same values, in memory that may be offset, strided or transposed."""
    order, step = draw(st.permutations(range(tensor.dim()))), draw(st.integers(1, 2))
    memory = tensor.new_zeros(step * tensor.numel() + 1)[draw(st.integers(0, 1)) :: step][: tensor.numel()]
    return memory.view(tensor.permute(order).shape).permute(np.argsort(order).tolist()).copy_(tensor)


@functools.cache
def largest_stack(name):
    return random_blocks(name, 3, 40, 3 * FORMATS[name].block_size)


@st.composite
def calls(draw):
    """An operator, sound arguments, its result by the definition in float64, and the largest error that it may have."""
    name, dtype, fast = draw(formats), draw(st.sampled_from(ops.FLOAT_DTYPES)), draw(st.booleans())
    count, rows, tokens = draw(st.integers(1, 3)), draw(st.integers(1, 40)), draw(st.integers(0, 40))
    columns, generator = FORMATS[name].block_size * draw(st.integers(1, 3)), torch.Generator().manual_seed(rows)
    stack = largest_stack(name)[:count, :rows, : FORMATS[name].row_bytes(columns)]
    dense = reference.dequantize(stack.flatten(0, 1), FORMATS[name], torch.float64).view(count, rows, columns)
    ids = torch.randint(
        count, (tokens, 2), generator=generator, dtype=draw(st.sampled_from([torch.int32, torch.int64]))
    )
    x, grad = (torch.randn(tokens, 2, size, generator=generator).to(dtype) for size in (columns, rows))
    op, args, expected = draw(
        st.sampled_from(
            [
                (ops.dequantize, (stack, name, dtype), dense),
                (ops.embedding, (ids, stack[:, 0], name, dtype), dense[:, 0][ids]),
                (ops.linear, (x, stack[0], torch.ones(rows, dtype=dtype), name, fast), x.double() @ dense[0].T + 1),
                (ops.linear_backward, (grad, stack[0], name), grad.double() @ dense[0]),
                (ops.experts, (x, stack, ids, name, fast), (dense[ids] @ x.double()[..., None])[..., 0]),
                (ops.experts_backward, (grad, stack, ids, name), (grad.double()[..., None, :] @ dense[ids])[..., 0, :]),
            ]
        )
    )
    # A sum's error goes with the size of its terms, which a few outputs that happen to cancel would understate.
    rounding = max(2 * torch.finfo(dtype).eps, 1e-5) + 0.015 * (args[-1] is True)
    terms = {ops.linear: columns, ops.experts: columns, ops.linear_backward: rows, ops.experts_backward: rows}.get(
        op, 1
    )
    bound = rounding * (float(dense.abs().max()) * terms**0.5 + expected.abs())
    return op, [scattered(draw, arg) if torch.is_tensor(arg) else arg for arg in args], expected, bound


@seeded(200)
@given(calls())
def test_an_operator_gives_its_definition_whatever_the_strides(call):
    op, args, expected, bound = call
    actual = op(*args)
    assert actual.shape == expected.shape and ((actual - expected).abs() <= bound).all()
    assert torch.equal(actual, op(*(arg.contiguous() if torch.is_tensor(arg) else arg for arg in args)))


SPOILERS = [
    lambda t: t[..., :-1],
    lambda t: t[:-1],
    lambda t: t[None],
    lambda t: t.flatten(),
    lambda t: t.new_zeros(()),
    lambda t: torch.cat([t, t], -1),
    lambda t: t.to(torch.int16),
    lambda t: t.to(torch.complex64),
    lambda t: t + 3,
    lambda t: t - 2**31 if t.dtype != torch.uint8 else ~t,
]


@seeded(200)
@given(calls(), st.data())
def test_the_kernels_refuse_what_the_torch_decoders_refuse(monkeypatch, call, data):
    op, args, *_ = call
    index = data.draw(st.sampled_from([index for index, arg in enumerate(args) if torch.is_tensor(arg)]))
    args[index] = data.draw(st.sampled_from(SPOILERS))(args[index])

    def outcome():
        try:
            return op(*args).shape
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            return str(error)

    actual = outcome()
    with monkeypatch.context() as patch:
        patch.setenv("TORCH_GGUF_BACKEND", "reference")
        assert actual == outcome()
