import itertools
import random
import statistics
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgenet.fabric.edge.driver import IDLE_EDGE_MS, EdgeReaders, EdgeWriter
from edgenet.fabric.edge.emulated import EmulatedLink, Emulation
from edgenet.fabric.topology.schema import Emulate
from edgenet.fabric.wire.envelopes import MessageArrived, Publish
from edgenet.fabric.wire.messages import MAX_CHUNKS, Chunk, Joiner, pack, split, unpack_control
from edgenet.fabric.wire.tensors import Malformed
from edgenet.fabric.wire.topics import Address

MB = 1 << 20


class Receiver:
    def __init__(self, senders, buffer_bytes):
        self.counts, self.credits = Counter(), []
        self.readers = EdgeReaders(senders, buffer_bytes, self.counts, self.credits.append, str.isdigit)


class Edge:
    """An open edge, whose chunks arrive only when a test carries them."""

    def __init__(self, receiver, sender="a", lane="1"):
        self.receiver, self.sender, self.lane, self.now_ms, self._published = receiver, sender, lane, 0, []
        self.writer = EdgeWriter(f"{sender}.{lane}", "work", "receiver", self._published.append)
        self.sync()

    def _take(self):
        published = self._published.copy()
        self._published.clear()
        return published

    def sync(self, broker=0):
        self.now_ms += 2000
        self.writer.probe(self.now_ms, broker)
        self.carry(self._take())
        assert self.writer.on_credit(unpack_control(self.receiver.credits[-1].payload))

    def write(self, message):
        self.writer.write(message, 0)
        return self._take()

    def carry(self, chunks):
        arrivals = (MessageArrived(Address(self.sender, one.kind, one.to), one.payload, one.broker) for one in chunks)
        return [message for message, _ in filter(None, map(self.receiver.readers.read, arrivals))]

    def release(self, size):
        self.receiver.readers.release(self.sender, size, self.lane)


def forged(offset, size):
    return Publish("work", "receiver", pack(Chunk(stream="a.1", offset=offset, start=0, size=size, data=b"x")), 0)


def test_nothing_is_written_before_the_first_credit():
    published = []
    assert (EdgeWriter("s", "work", "receiver", published.append).write(b"x", 0), published) == (False, [])


def test_a_large_message_travels_in_small_chunks():
    edge, message = Edge(Receiver("a", 8 * MB)), random.Random(0).randbytes(3_200_000)
    chunks = edge.write(message)
    assert max(len(chunk.payload) for chunk in chunks) < 128_000
    assert edge.carry(chunks) == [message]


def test_a_joiner_ignores_repeats_and_never_mixes_two_messages():
    joiner, lost, kept = Joiner(), bytes(300_000), random.Random(0).randbytes(300_000)
    (lost_head, _, lost_tail), (head, middle, tail) = split(lost, "s", 0), split(kept, "s", len(lost))
    chunks = [lost_head, lost_tail, head, middle, head, middle, lost_tail, *split(b"short", "s", 600_000), tail]
    assert list(filter(None, map(joiner.add, chunks))) == [b"short", kept]


def test_a_reader_that_never_releases_stops_the_writer():
    edge, count = Edge(Receiver("a", MB)), 0
    for _ in range(100):
        count += len(edge.carry(edge.write(bytes(100_000))))
        edge.sync()
    assert count == MB // 100_000
    edge.release(100_000)
    edge.writer.has_room(100_000)
    edge.sync()
    assert edge.write(bytes(100_000))


def test_credit_returns_through_the_broker_that_the_sender_uses():
    edge = Edge(Receiver("a", MB))
    edge.sync(broker=1)
    assert [(credit.to, credit.broker) for credit in edge.receiver.credits] == [("a", 0), ("a", 1)]


def test_a_chunk_beyond_its_credit_is_refused_and_counted():
    edge = Edge(Receiver("a", MB))
    assert edge.carry([forged(0, 50 * MB)]) == []
    assert edge.receiver.counts == {"no_credit": 1}


def test_a_message_with_too_many_chunks_is_refused():
    edge = Edge(Receiver("a", 64 * MB))
    edge.carry(forged(offset, MB) for offset in range(MAX_CHUNKS))
    with pytest.raises(Malformed, match="too many chunks"):
        edge.carry([forged(MAX_CHUNKS, MB)])
    edge.carry(forged(offset, MB) for offset in range(MAX_CHUNKS + 1, 30_000))
    assert edge.receiver.readers.claimed_bytes == 32 * MB - 30_000


def test_an_idle_edge_is_closed_and_a_probe_opens_it_again():
    edge = Edge(Receiver("a", MB))
    readers = edge.receiver.readers
    edge.carry(edge.write(bytes(200_000))[:1])
    for now_ms, open_edges in ((0, 1), (IDLE_EDGE_MS - 1, 1), (IDLE_EDGE_MS, 0)):
        readers.close_idle(now_ms)
        assert len(readers) == open_edges
    assert readers.claimed_bytes == 0
    edge.sync()
    assert edge.carry(edge.write(b"again")) == [b"again"]


def test_a_sender_s_lanes_share_its_credit():
    receiver, edges = Receiver("ab", 4000), {}
    for lane, sender in itertools.product("01234567", "ab"):
        edges[sender, lane] = Edge(receiver, sender, lane)
        assert receiver.readers.claimed_bytes <= 4000
    assert edges["a", "0"].writer.has_room(1000)
    assert edges["b", "1"].writer.has_room(100)


def test_a_second_lane_leaves_most_of_the_buffer_to_lend():
    receiver = Receiver("abcd", 64 * MB)
    *_, edge = [Edge(receiver, sender, lane) for lane, sender in itertools.product("12", "abcd")]
    assert not edge.writer.has_room(28 * MB)
    edge.sync()
    assert edge.writer.has_room(28 * MB)


@given(seed=st.integers(0, 999), loss=st.floats(0, 0.5))
def test_faults_lose_whole_messages_but_never_order_credit_or_the_buffers_bound(seed, loss):
    rng, receiver = random.Random(seed), Receiver("abc", 2 * MB)
    edges = [Edge(receiver, sender) for sender in "abc"]
    got = {edge: [] for edge in edges}
    for number in range(60):
        edge = rng.choice(edges)
        size = rng.choice([10, 130_000, 900_000])
        chunks = edge.write(bytes([number]) * size)
        faulty = [chunk for chunk in chunks if rng.random() >= loss for _ in range(rng.choice([1, 1, 2]))]
        if rng.random() < loss:
            rng.shuffle(faulty)
        for message in edge.carry(faulty):
            assert message == bytes([number]) * size
            got[edge].append(number)
            edge.release(size)
        edge.sync()
        assert receiver.readers.claimed_bytes <= 2 * MB
    for edge, numbers in got.items():
        assert numbers == sorted(set(numbers))
        edge.sync()
        assert edge.carry(edge.write(b"healed")) == [b"healed"]


def link_of(**keys):
    return EmulatedLink(Emulation(Emulate(**keys), random.Random(0)))


def test_jitter_spreads_the_delay_and_keeps_the_order():
    link = link_of(link_delay_ms=5, link_jitter_ms=20)
    delays = [link.arrival_ms(1, True, at) - at for at in range(0, 100_000, 100)]
    assert (min(delays), sum(delays) / 1000, max(delays)) == pytest.approx((5, 15, 25), abs=0.5)
    crowded = [link.arrival_ms(1, True, at) for at in range(200_000, 201_000)]
    assert crowded == sorted(crowded)


def test_stage_jitter_keeps_the_mean_time():
    board = Emulation(Emulate(slowdown=2, stage_jitter=0.3), random.Random(0))
    times = [board.stretch() for _ in range(20_000)]
    assert (statistics.mean(times), statistics.stdev(times)) == pytest.approx((2, 0.6), abs=0.02)


def test_an_emulated_link_shares_its_rate_and_adds_its_delay():
    link = link_of(link_mbit=8, link_delay_ms=2)
    assert [link.arrival_ms(10_000, True, 0) for _ in range(2)] == pytest.approx([12, 22])
    assert link.arrival_ms(1000, False, 0) == pytest.approx(3), "gossip does not wait behind tensors"
    assert link.arrival_ms(10_000, True, 0) == pytest.approx(33)


def test_an_emulated_link_loses_its_share():
    link = link_of(loss=0.25)
    assert sum(link.arrival_ms(1, True, 0) is None for _ in range(4000)) == pytest.approx(1000, abs=90)
