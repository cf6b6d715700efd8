import contextlib

import msgspec
import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from edgenet.fabric.wire import messages
from edgenet.fabric.wire.tensors import DTYPES, Malformed, WireTensor, decode, encode
from edgenet.fabric.wire.topics import Topics


def token_with(tensors):
    return messages.Token(
        origin="a", boot="b", request=1, attempt=0, model="m", stage=1, remaining_ms=5.0, tensors=tensors
    )


@given(arrays(st.sampled_from(list(DTYPES)), array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)))
def test_raw_keeps_name_type_shape_and_bits(array):
    token = messages.unpack(messages.pack(token_with(encode({"é/1": array.T}, "raw"))), messages.Token)
    back = decode(token.tensors)["é/1"]
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.T.shape, array.T.tobytes())


def test_uint8_is_within_half_a_step_of_each_channel_and_a_quarter_the_size():
    scales = np.logspace(-3, 3, 16).reshape(1, 16, 1, 1)
    array = (np.random.default_rng(0).normal(size=(1, 16, 14, 14)) * scales).astype(np.float32)
    (packed,) = encode({"x": array}, "uint8")
    step = np.ptp(array, axis=(2, 3), keepdims=True) / 255
    assert (abs(decode([packed])["x"] - array) <= 0.501 * step).all()
    assert len(packed.data) < array.nbytes / 3.7


@pytest.mark.parametrize("array", [np.arange(900, dtype=np.int64), np.array([0, -np.inf], np.float32), np.ones(5)])
def test_uint8_leaves_exact_what_it_cannot_or_need_not_round(array):
    assert np.array_equal(decode(encode({"x": array}, "uint8"))["x"], array)


@given(arrays(st.sampled_from([name for name in DTYPES if "float" not in name]), array_shapes(max_dims=4, max_side=9)))
def test_uint8_keeps_every_integer_exact_and_never_makes_it_larger(array):
    (packed,) = encode({"x": array}, "uint8")
    back = decode([packed])["x"]
    assert (back.dtype, back.tolist()) == (array.dtype, array.tolist())
    assert len(packed.data) <= array.nbytes


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int64", "bool"])
def test_uint8_compresses_integers_that_fit_eight_bits(dtype):
    array = np.random.default_rng(0).normal(-1, 4, (1, 16, 16, 64)).clip(0).astype(dtype)
    assert len(encode({"x": array}, "uint8")[0].data) < array.size / 2


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": "object", "shape": (1,), "data": bytes(8)},
        {"dtype": "float32", "shape": (3,), "data": bytes(8)},
        {"dtype": "float32", "shape": (2**20, 2**20), "data": b""},
        {"dtype": "float32", "shape": (4,), "codec": "uint8", "data": bytes(8) + zstandard.compress(bytes(10**7))},
        {"dtype": "float32", "shape": (1,), "codec": "magic", "data": bytes(4)},
    ],
)
def test_a_tensor_that_lies_is_refused(fields):
    with pytest.raises(Malformed):
        decode([WireTensor(name="x", **fields)])


@given(st.integers(0, 400), st.integers(0, 255))
def test_a_changed_byte_is_refused_or_stays_within_the_declared_shape(place, byte):
    data = bytearray(messages.pack(token_with(encode({"x": np.arange(128.0).reshape(1, 2, 64)}, "uint8"))))
    data[place % len(data)] = byte
    with contextlib.suppress(Malformed):
        token = messages.unpack(bytes(data), messages.Token)
        assert [array.shape for array in decode(token.tensors).values()] == [one.shape for one in token.tensors]


def test_fields_and_control_messages_of_a_later_release_are_ignored():
    later = msgspec.to_builtins(token_with(())) | {"novelty": [1]}
    assert messages.unpack(messages.pack(later), messages.Token) == token_with(())
    assert messages.unpack_control(messages.pack({"type": "novelty"})) is None


def test_topics():
    topics = Topics("yard")
    assert topics.of("cam1", "work", "nano2") == "edgenet/v1/yard/cam1/work/nano2"
    assert topics.parse("edgenet/v1/yard/cam1/input/cat/1.jpg") == ("cam1", "input", "cat/1.jpg")
    assert topics.parse("edgenet/v1/barn/cam1/state") is None


NAMES, COUNTS = st.text(max_size=40), st.integers(0, 2**62)


@given(NAMES, COUNTS, st.lists(NAMES, max_size=20), st.integers(0, 30), st.lists(NAMES, max_size=20))
def test_a_token_is_never_longer_than_its_bound(name, count, path, others, tensors):
    best = messages.Verdict(count, count, 0.5, ((count, 0.5),) * others)
    shape = (1 << 28,) * 8
    packed = tuple(
        WireTensor(name=one, dtype="float64", shape=shape, codec="bottleneck_small", data=b"1") for one in tensors
    )
    names, counts = (
        dict.fromkeys(("origin", "boot", "model"), name),
        dict.fromkeys(("request", "attempt", "stage"), count),
    )
    token = messages.Token(**names, **counts, best=best, path=tuple(path), remaining_ms=0.5, tensors=packed)
    assert len(messages.pack(token)) <= messages.size_bound(token)


@given(
    boxes=st.integers(0, 300),
    others=st.integers(0, 100),
    sizes=st.lists(st.sampled_from([0, 255, 256, 70_000]), max_size=4),
    name=st.text(max_size=64),
)
def test_a_token_is_never_larger_than_the_credit_that_it_waited_for(boxes, others, sizes, name):
    found = (messages.Box(2**40, 0.9, 0.1, 0.2, 0.3, 0.4),) * boxes
    best = messages.Verdict(0, 1, 0.5, ((2**40, 0.1),) * others, True, found, (1920, 1080), True, bytes(9216))
    packed = tuple(WireTensor(name=name, dtype="uint8", shape=(size,), data=bytes(size)) for size in sizes)
    fields = {"origin": name, "boot": name, "model": name, "request": 2**40, "attempt": 0, "stage": 1}
    token = messages.Token(**fields, best=best, path=(name,), remaining_ms=123.4, tensors=packed)
    assert 0 <= messages.size_bound(token) - len(messages.pack(token)) <= 3 * len(sizes)
