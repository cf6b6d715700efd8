import random
import statistics
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgenet.fabric.edge.emulated import EmulatedLink, Emulation
from edgenet.fabric.edge.reader import EdgeReaders
from edgenet.fabric.edge.writer import EdgeWriter
from edgenet.fabric.topology.schema import Emulate
from edgenet.fabric.wire.messages import Chunk, pack

MB = 1 << 20


class Edge:
    def __init__(self, readers, sender="a"):
        self.readers, self.sender, self.writer, self.now_ms = readers, sender, EdgeWriter(f"{sender}.1"), 0
        self.sync()

    def sync(self):
        self.now_ms += 2000
        self.readers.read(self.sender, self.writer.probe(self.now_ms))
        self.writer.on_credit(self.readers.credit(self.sender))

    def carry(self, chunks):
        return [message for chunk in chunks if (message := self.readers.read(self.sender, chunk))]


def test_nothing_is_written_before_the_first_credit():
    assert EdgeWriter("s").write(b"x") == []


def test_a_large_message_travels_in_small_chunks():
    edge, message = Edge(EdgeReaders(["a"], 8 * MB, Counter())), random.Random(0).randbytes(3_200_000)
    chunks = edge.writer.write(message)
    assert max(len(pack(chunk)) for chunk in chunks) < 128_000
    assert edge.carry(chunks) == [message]


def test_a_reader_that_never_releases_stops_the_writer():
    edge, count = Edge(EdgeReaders(["a"], MB, Counter())), 0
    for _ in range(100):
        count += len(edge.carry(edge.writer.write(bytes(100_000))))
        edge.sync()
    assert count == MB // 100_000
    edge.readers.release("a", 100_000)
    edge.writer.has_room(100_000)
    edge.sync()
    assert edge.writer.write(bytes(100_000))


def test_a_chunk_beyond_its_credit_is_refused_and_counted():
    counts = Counter()
    edge = Edge(EdgeReaders(["a"], MB, counts))
    assert edge.carry([Chunk(stream="a.1", offset=0, start=0, size=50 * MB, data=b"x")]) == []
    assert counts == {"no_credit": 1}


@given(seed=st.integers(0, 999), loss=st.floats(0, 0.5))
def test_faults_lose_whole_messages_but_never_order_credit_or_the_buffers_bound(seed, loss):
    chance, readers = random.Random(seed), EdgeReaders("abc", 2 * MB, Counter())
    edges = [Edge(readers, sender) for sender in "abc"]
    got = {edge: [] for edge in edges}
    for number in range(60):
        edge = chance.choice(edges)
        size = chance.choice([10, 130_000, 900_000])
        chunks = edge.writer.write(bytes([number]) * size)
        faulty = [chunk for chunk in chunks if chance.random() >= loss for _ in range(chance.choice([1, 1, 2]))]
        if chance.random() < loss:
            chance.shuffle(faulty)
        for message in edge.carry(faulty):
            assert message == bytes([number]) * size
            got[edge].append(number)
            readers.release(edge.sender, size)
        edge.sync()
        assert readers.claimed_bytes <= 2 * MB
    for edge, numbers in got.items():
        assert numbers == sorted(set(numbers))
        edge.sync()
        assert edge.carry(edge.writer.write(b"healed")) == [b"healed"]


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
