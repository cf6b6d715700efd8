"""Every decoder, given broken and oversized messages: each is refused and counted, in little memory."""

import contextlib
import io
import json
import struct
import tracemalloc
import zlib

import msgspec
import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from paper_fleet import HARD, PaperFleet, core_of, topology_of
from PIL import Image
from programs import Listener, demo_pictures, sets, until
from tiny_models import save_model

import edgenet
from edgenet.agent.control.store import Store
from edgenet.bundle.manifest import open_bundle
from edgenet.errors import InputError
from edgenet.fabric.core import events as ev
from edgenet.fabric.topology.brokers import BrokerAddress
from edgenet.fabric.transport.brokers.local import find_mosquitto, free_port
from edgenet.fabric.wire import messages, tensors, values
from edgenet.fabric.wire.envelopes import MessageArrived
from edgenet.fabric.wire.experiments import Experiment
from edgenet.fabric.wire.messages import Answer, Chunk, Credit, Ping, State, Token, Verdict
from edgenet.fabric.wire.order_envelope import Order
from edgenet.fabric.wire.orders import DesiredState, Fetch, Models, Piece, Proposal, Pushed, unpack_transfer
from edgenet.fabric.wire.tensors import Malformed, WireTensor
from edgenet.fabric.wire.topics import Address
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.stages import Engine

PICTURE = next(iter(demo_pictures(1).values()))
ARRAY = np.arange(64, dtype=np.float32).reshape(1, 2, 32)
TOKEN = Token(origin="nano2", boot="b", request=1, attempt=0, model="m1", stage=1, remaining_ms=500.0)
ANSWER = Answer(boot="b1", request=1, attempt=0, best=Verdict(1, 1, 0.5), path=("cam1",))
STATE = messages.pack_state(State(boot="b", sequence=1, model="m1", stages=(0, 1), stage_ms=(1.0, 2.0)))
PUSHED = Pushed(digest="0" * 64, model="m1", size=9)
MODELS = Models(fleet=PUSHED, nodes={"cam1": PUSHED})
STANDING = DesiredState(revision=1, settings=("policy.threshold=0.8",), models=MODELS, previous=Models())
FETCH = Fetch(bundle=PUSHED.digest, file="stage0.onnx", offset=60_000)


@contextlib.contextmanager
def under_mb(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit * 2**20
    finally:
        tracemalloc.stop()


def token_tensors(payload):
    return tensors.decode(messages.unpack(payload, Token).tensors, 1 << 20)


def saved(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


Image.init()  # Or the first broken picture loads every plug-in, under the memory cap.
DEMO = open_bundle("demo").manifest
DECODERS = {
    "chunk": (lambda data: messages.unpack(data, Chunk), messages.pack(Chunk(stream="s", offset=0, start=0, size=9))),
    "answer": (lambda data: messages.unpack(data, Answer), messages.pack(ANSWER)),
    "credit": (messages.unpack_control, messages.pack(Credit(stream="s", seen=1, limit=2, queued=(1, 2)))),
    "ping": (messages.unpack_control, messages.pack(Ping(sent_ms=1.0, padding=b"xx"))),
    "state": (messages.unpack_state, STATE),
    "order": (
        lambda data: messages.unpack_json(data, Order),
        msgspec.json.encode(Order(id="a", body=Experiment(settings=["policy.a=1"]))),
    ),
    "standing": (lambda data: messages.unpack_json(data, DesiredState), msgspec.json.encode(STANDING)),
    "proposal": (
        lambda data: messages.unpack_json(data, Order),
        msgspec.json.encode(Order(id="a", body=Proposal(standing=STANDING))),
    ),
    "fetch": (unpack_transfer, messages.pack(FETCH)),
    "piece": (unpack_transfer, messages.pack(Piece(of=FETCH, data=b"onnx"))),
    "raw": (token_tensors, messages.pack(replace(TOKEN, tensors=tensors.encode({"x": ARRAY}, "raw")))),
    "uint8": (token_tensors, messages.pack(replace(TOKEN, tensors=tensors.encode({"x": ARRAY}, "uint8")))),
    "value": (values.unpack, values.pack(values.Numbered(1, {"a": [ARRAY, "text"]}))),
    "picture": (DEMO.preprocess.tensor, PICTURE),
    "arrays": (lambda data: edgenet.bundle.arrays.given_arrays(data, (), False), saved(x=ARRAY)),
}
# What a length can be made to say: in MessagePack, a huge array, map, text or blob; and deep nesting.
TRAPS = [bytes([kind]) + b"\xff" * 4 for kind in (0xDD, 0xDF, 0xDB, 0xC6, 0xCE)] + [b"\x91" * 5000, b"[" * 5000]


@st.composite
def damaged(draw, sound):
    start = draw(st.integers(0, len(sound) - 1))
    end = draw(st.sampled_from([start, start + 1, start + 4, len(sound)]))
    return sound[:start] + draw(st.binary(max_size=5) | st.sampled_from(TRAPS)) + sound[end:]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", DECODERS)
@settings(max_examples=150)
@given(data=st.data())
def test_a_decoder_takes_or_refuses_anything(name, data):
    decode, sound = DECODERS[name]
    decode(sound)
    payload = data.draw(damaged(sound))
    with under_mb(4), contextlib.suppress(Malformed, InputError):
        decode(payload)


PATHS = st.lists(st.sampled_from(["..", ".", "/", "\\", "\0", "\n", "a", PUSHED.digest]), max_size=5).map("".join)


@settings(max_examples=150)
@given(bundle=st.just(PUSHED.digest) | PATHS, file=st.just(FETCH.file) | PATHS)
def test_no_request_for_a_file_leads_out_of_a_bundles_folder(bundle, file):
    store = Store("yard", "cam1")
    with contextlib.suppress(Malformed):
        path = store.locate(unpack_transfer(messages.pack(replace(FETCH, bundle=bundle, file=file))))
        assert path.resolve().parent == store.place_of(PUSHED.digest).resolve()


@pytest.mark.slow
@settings(max_examples=40)
@given(data=st.data())
def test_a_fleet_goes_on_serving_through_damaged_copies_of_its_own_messages(data):
    fleet = PaperFleet("mesh3", policy__scheduler=data.draw(st.sampled_from(["queue", "deadline"])))
    fleet.feed([HARD] * 10)
    fleet.run_for(1000)
    for kind in ("work", "answer", "control", "state"):
        sender, sent = data.draw(st.sampled_from([one for one in fleet.sent if one[1].kind == kind]))
        message = MessageArrived(Address(sender, kind, sent.to), data.draw(damaged(sent.payload)))
        fleet.tell(sent.to or "cam1", message)
    fleet.run_for(3000)
    fleet.feed([HARD] * 10)
    fleet.run_for(10_000)
    assert [(result.status, result.exit) for _, result in fleet.results] == [("ok", 3)] * 20


def test_a_small_token_cannot_unpack_to_a_large_one():
    engine = Engine(open_bundle("demo"), Processor(["cpu"], threads=1))
    (name,), levels = engine.examples[1], zstandard.compress(bytes(60_000_000))
    bombs = [
        WireTensor(name=name, dtype="float32", shape=shape, codec="uint8", data=bytes(8) + levels)
        for shape in ((60_000_000,), (10,), (2**28,) * 8)
    ]
    for bomb in bombs:
        with under_mb(1), pytest.raises(Malformed):
            engine.unpack(1, (bomb,))


def test_a_small_file_cannot_unpack_to_a_large_picture():
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">II", 9000, 9000) + file.getvalue()[24:29]
    bomb = file.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + file.getvalue()[33:]
    with under_mb(1), pytest.raises(InputError, match="pixels"):
        DEMO.preprocess.tensor(bomb)


def test_half_received_answers_are_bounded():
    core = core_of(topology_of("mesh3"), "cam1")
    for broker, size in enumerate([32 << 20] * 100 + [35 << 20]):
        chunk = Chunk(stream="s", offset=0, start=0, size=size, data=b"x")
        core.handle(MessageArrived(Address("nano2", "answer", "cam1"), messages.pack(chunk), broker), 0)
    assert (core.counts["unfinished_answer"], core.counts["malformed"]) == (96, 1)


@pytest.mark.parametrize("scheduled_ms", [0, None])
def test_the_files_that_a_source_holds_are_bounded(scheduled_ms):
    core, file = core_of(topology_of("single"), "cam1"), bytes(32 << 20)
    orders = [
        order for _ in range(20) for order in core.handle(ev.InputArrived(0, "", file, scheduled_ms, size=len(file)), 0)
    ]
    refused = [order.result.reason for order in orders if isinstance(order, ev.Deliver)]
    assert refused == ["queue_full"] * (4 if scheduled_ms is None else 12)


def test_an_oversized_message_is_dropped_as_it_arrives(programs, broker):
    if not find_mosquitto():
        pytest.skip("amqtt is too slow with such messages")
    settings, root, huge = {"name": "huge", "brokers": str(broker)}, "edgenet/v1/huge", bytes(38 << 20)
    (programs.folder / "huge").write_bytes(huge)
    with (
        edgenet.Agent("mesh3", settings=settings),
        Listener(broker, f"{root}/cam1/results", f"{root}/cam1/state") as heard,
    ):
        heard.next()
        with under_mb(8):
            for topic in ("nano2/state", "nano2/work/cam1", "cam1/input/big"):
                words = ["-h", broker.host, "-p", broker.port, "-t", f"{root}/{topic}", "-f", "huge"]
                programs.start(*words, program=["mosquitto_pub"]).wait()
            result = json.loads(heard.next(lambda topic, _: topic.endswith("results")))
            assert (result["input"], result["reason"]) == ("big", "too_large")
            heard.next(lambda _, state: json.loads(state)["counts"].get("oversized") == 3)
        heard.publish(f"{root}/cam1/input/small", PICTURE)
        assert json.loads(heard.next(lambda topic, _: topic.endswith("results")))["label"]


@pytest.mark.usefixtures("mosquitto")
def test_a_large_activation_crosses_a_broker_with_small_packets(programs, tmp_path):
    address = BrokerAddress("127.0.0.1", free_port())
    (tmp_path / "m.conf").write_text(
        f"listener {address.port} 127.0.0.1\nallow_anonymous true\nmax_packet_size 1000000"
    )
    broker = programs.start("-c", tmp_path / "m.conf", program=[find_mosquitto()])
    until(lambda: "running" in broker.said())
    save_model(tmp_path / "m.onnx", "(float[1,256,56,56] x) => (float[1,256,56,56] y) { t = Neg(x) y = Abs(t) }")
    programs.run("model", "split", "m.onnx", "--stages", 2, "--out", "bundle")
    own = {"model": str(tmp_path / "bundle"), "brokers": str(address), "policy__deadline_ms": 0}
    programs.start("agent", "server", "--node", "server1", *sets(**own))
    given = np.random.default_rng(0).random((1, 256, 56, 56), np.float32)
    settings = {key.replace("__", "."): value for key, value in own.items()} | {"nodes.cam1.stages": [0]}
    with edgenet.Agent("server", settings=settings) as agent:
        assert agent.wait_for_peers(60)
        result = agent.infer(given)
    assert given.nbytes > 3_200_000
    assert result.path == ("cam1", "server1")
    assert np.array_equal(result.outputs["y"], given)
    assert "oversize" not in broker.said()
