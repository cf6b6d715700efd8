"""Results through an outage, a kill and a sick disk; and a status that cannot go stale."""

import json
import os
import random
import signal
import threading
import time
from collections import Counter

import pytest
from cameras import jpeg, save_video
from programs import Fleet, LastingBroker, Listener, lasting_subscriber, until

import edgenet
from edgenet.agent.control.store import Store
from edgenet.agent.sinks import spool
from edgenet.agent.sinks.backlog import Backlog, Entry
from edgenet.agent.sinks.durable import DurablePublisher
from edgenet.agent.threads import Threads
from edgenet.transport.brokers.local import LocalBroker

SOURCE = '[outputs]\ndurable = true\n[nodes.cam1]\nrole = "source"\n'


def lines_of(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def firsts(results):
    return list(dict.fromkeys(one["id"] for one in results))


@pytest.fixture
def lasting(programs, mosquitto):
    broker = LastingBroker(programs)
    fleet = Fleet(programs, broker.address)
    with lasting_subscriber(broker.address, f"{fleet.root}/+/results"):
        return broker, fleet


class Outage:
    """The real books and a real spool, between a broker and a process that both come and go."""

    def __init__(self, path, seed):
        self.path, self.chance, self.store = path, random.Random(seed), None
        self.made, self.given, self.heard, self.now_ms = 0, [], [], 0
        self.kill()

    def kill(self):
        if self.store:
            self.store.close()
        self.store, self.books, self.on_the_way = spool.Spool(self.path), Backlog(Counter()), []
        self.books.spool_opened(self.store.last)

    def add(self):
        number = self.made = self.made + 1
        self.books.add(Entry("results", b"%d" % number, self.now_ms, lambda: self.given.append(number)))

    def toggle(self):
        self.on_the_way.clear()
        self.books.set_connected(0, not self.books.is_connected)

    def deliver(self):
        for entry in self.on_the_way[: (count := self.chance.randint(1, 80))]:
            self.heard.append(int(entry.payload))
            self.books.acknowledged(0, entry)
        del self.on_the_way[:count]

    def use_disk(self):
        """Other threads go on while the disk works."""
        books = self.books
        entries, removed = books.to_write(self.now_ms), set(books.done_rows)
        rows, _ = self.store.change([(one.topic, one.payload) for one in entries], removed)
        self.step([self.add, self.deliver, int])
        books.written(entries, rows, removed)
        if books.has_more and books.is_connected:
            loaded = self.store.after(books.cursor, self.chance.randint(1, 9), 1 << 20)
            self.step([self.add, self.deliver, int])
            books.loaded(loaded)

    def step(self, choices):
        self.now_ms += 10
        self.chance.choice(choices)()
        self.on_the_way += [entry for _, entry in self.books.take_sendable()]
        for on_safe in self.books.take_safe():
            on_safe()


@pytest.mark.parametrize("seed", range(30))
def test_every_result_that_was_given_reaches_the_broker_in_order(tmp_path, seed):
    world = Outage(tmp_path / "spool.sqlite", seed)
    for _ in range(600):
        world.step([world.add, world.add, world.deliver, world.use_disk] * 12 + [world.toggle] * 3 + [world.kill])
    if not world.books.is_connected:
        world.step([world.toggle])
    world.add = int
    for _ in range(600):
        world.step([world.deliver, world.use_disk])
    heard = list(dict.fromkeys(world.heard))
    assert len(world.given) > 100
    assert set(world.given) <= set(heard)
    assert heard == sorted(heard)
    assert not world.store.after(0, 1, 1)


def test_a_lasting_subscriber_gets_every_result_through_an_outage_and_a_kill(lasting, tmp_path):
    broker, fleet = lasting
    save_video(tmp_path / "clip.mp4", ["red"] * 25, rate=100)
    fleet.write(f"{SOURCE}results_log = 'log'\nstreams.clip = {{url = 'clip.mp4', loop = true}}")
    (agent,) = fleet.start("cam1")

    def await_more():
        count = len(lines_of(tmp_path / "log"))
        until(lambda: len(lines_of(tmp_path / "log")) > count + 50)

    await_more()
    broker.stop()
    await_more()
    agent.kill()
    agent.wait()
    agent = fleet.programs.start("agent", fleet.file, "--node", "cam1")
    await_more()
    broker.start()
    await_more()
    given = firsts(lines_of(tmp_path / "log"))
    with lasting_subscriber(broker.address, f"{fleet.root}/+/results") as got:
        until(lambda: given[-1] in firsts(got))
    assert [id for id in firsts(got) if id in given] == given
    assert len({id.split("-")[1] for id in given}) == 2
    assert fleet.programs.interrupt(agent) == 0


def test_results_of_a_closed_agent_go_out_at_its_next_start_on_any_broker(programs, broker_kind):
    local = LocalBroker(broker_kind)
    fleet = Fleet(programs, local.address)
    fleet.write(SOURCE)
    with edgenet.Agent(fleet.file) as agent:
        given = [agent.infer(jpeg("red")).id for _ in range(100)]
    with local, Listener(local.address, f"{fleet.root}/cam1/results") as listener, edgenet.Agent(fleet.file):
        assert [json.loads(listener.next())["id"] for _ in given] == given


def test_nothing_is_written_while_the_broker_answers(fleet, monkeypatch):
    monkeypatch.setattr("edgenet.agent.sinks.backlog.ACK_MS", 60_000)
    fleet.write(SOURCE)
    with edgenet.Agent(fleet.file) as agent:
        books, counts = agent._node.loop.delivery.durable._backlog, agent._node.loop.counts
        until(lambda: books.is_connected and not books.has_more)
        assert all(agent.infer(jpeg("red")).label for _ in range(20))
        assert not counts["results_spooled"]


def test_a_full_spool_loses_the_oldest_and_says_so(programs, monkeypatch, caplog):
    monkeypatch.setattr(spool, "MAX_BYTES", 40_000)
    local = LocalBroker()
    fleet = Fleet(programs, local.address)
    fleet.write(SOURCE)
    with edgenet.Agent(fleet.file) as agent:
        given = [agent.infer(jpeg("red")).id for _ in range(200)]
    lost = agent._node.loop.counts["results_lost"]
    store = spool.Spool(Store(fleet.name, "cam1").folder / "spool.sqlite")
    assert [json.loads(payload)["id"] for _, _, payload in store.after(0, 999, 1 << 20)] == given[lost:]
    assert 100 < lost < 180
    assert "the oldest results are lost" in caplog.text


@pytest.mark.parametrize("harm", ["hangs", "unwritable", "damaged"])
def test_a_sick_spool_holds_up_no_result(fleet, monkeypatch, caplog, harm):
    folder, released = Store(fleet.name, "cam1").folder, threading.Event()
    folder.mkdir(parents=True)
    if harm == "hangs":
        monkeypatch.setattr(spool, "Spool", lambda path, real=spool.Spool: released.wait() and real(path))
    elif harm == "unwritable":
        (folder / "spool.sqlite").mkdir()
    else:
        (folder / "spool.sqlite").write_bytes(b"rot" * 1000)
    fleet.write(SOURCE)
    with Listener(fleet.broker, f"{fleet.root}/cam1/results") as listener, edgenet.Agent(fleet.file) as agent:
        given = [agent.infer(jpeg("red")).id for _ in range(5)]
        assert [json.loads(listener.next())["id"] for _ in given] == given
        assert "The store for durable results" in caplog.text
        released.set()
        if harm == "unwritable":
            fleet.state("cam1", lambda state: "results_store" in state["troubles"])
            (folder / "spool.sqlite").rmdir()
        fleet.state("cam1", lambda state: not state["troubles"])


def test_a_result_that_the_broker_hangs_up_on_does_not_stop_the_rest(programs, mosquitto, tmp_path, monkeypatch):
    monkeypatch.setattr("edgenet.transport.client.connection.RECONNECT_S", 0.05)
    broker, counts = LastingBroker(programs, "max_packet_size 130000"), Counter()
    publisher = DurablePublisher("cam1", tmp_path / "spool.sqlite", [broker.address], None, counts)
    with Listener(broker.address, "results") as listener:
        publisher.start(Threads("cam1", int))
        for payload in (bytes(500_000), b"small"):
            publisher.publish("results", payload, int)
        assert listener.next() == b"small"
    publisher.close()
    assert counts["results_lost"] == 1


def test_new_results_are_stored_and_keep_their_place_while_a_slow_disk_is_caught_up_on(broker, tmp_path, monkeypatch):
    store = spool.Spool(tmp_path / "spool.sqlite")
    store.change([("slow", b"%d" % number) for number in range(1200)], [])
    store.close()
    monkeypatch.setattr(spool.Spool, "after", lambda *given, real=spool.Spool.after: time.sleep(0.003) or real(*given))
    publisher = DurablePublisher("cam1", tmp_path / "spool.sqlite", [broker], None, Counter())
    with Listener(broker, "slow") as listener:
        publisher.start(Threads("cam1", int))
        heard = [listener.next()]
        publisher.publish("slow", b"1200", int)
        heard += [listener.next() for _ in range(1200)]
    publisher.close()
    assert list(map(int, heard)) == list(range(1201))


# The log


def test_a_log_that_hangs_holds_up_nothing_and_is_reported(fleet, tmp_path):
    os.mkfifo(tmp_path / "log")
    fleet.write('[nodes.cam1]\nrole = "source"\nresults_log = "log"')
    (agent,) = fleet.start("cam1")
    with Listener(fleet.broker, f"{fleet.root}/cam1/results") as client:
        for name in "abc":
            client.publish(f"{fleet.root}/cam1/input/{name}", jpeg("red"))
            assert json.loads(client.next())["input"] == name
    assert "results_log" in {one["kind"] for one in fleet.ask("doctor", status=1)["findings"]}
    agent.terminate()
    assert agent.wait(20) == 0


def test_lines_for_a_hung_log_are_bounded_and_counted(fleet, tmp_path, monkeypatch):
    monkeypatch.setattr("edgenet.agent.sinks.results_log.MAX_WAITING_BYTES", 2000)
    os.mkfifo(tmp_path / "log")
    fleet.write('[nodes.cam1]\nrole = "source"\nresults_log = "log"')
    with edgenet.Agent(fleet.file) as agent:
        given = [agent.infer(jpeg("red")).id for _ in range(30)]
        lost = agent._node.loop.counts["log_lines_lost"]
        with open(os.open(tmp_path / "log", os.O_RDWR), "rb") as reader:
            assert [json.loads(reader.readline())["id"] for _ in given[lost:]] == given[:-lost]
    assert lost > 20


def test_a_log_that_cannot_be_written_does_not_keep_the_agent_down(fleet):
    fleet.write('[nodes.cam1]\nrole = "source"\nresults_log = "/proc/version"')
    with edgenet.Agent(fleet.file) as agent:
        assert agent.infer(jpeg("red")).label
        fleet.state("cam1", lambda state: "results_log" in state["troubles"])
    with pytest.raises(edgenet.InputError, match="Is a directory"):
        edgenet.Agent(fleet.file, settings={"nodes.cam1.results_log": "."})


def test_no_result_is_glued_to_half_a_line(fleet, tmp_path):
    (log := tmp_path / "log").write_text('{"id": "cut')
    fleet.write('[nodes.cam1]\nrole = "source"\nresults_log = "log"')
    with edgenet.Agent(fleet.file) as agent:
        agent.infer(jpeg("red"), name="a")
        until(lambda: '"a"' in log.read_text())
        log.write_text(log.read_text() + '{"id": "cut again')
        agent.infer(jpeg("red"), name="b")
    assert [json.loads(line)["input"] for line in log.read_text().splitlines()[1::2]] == ["a", "b"]


# The status

QUICK_STATUS = "from edgenet.transport.client import status\nstatus.REPEAT_S, status.EXPIRY_S = 0.3, 2"


def retained_status(fleet):
    with Listener(fleet.broker, f"{fleet.root}/cam1/status", "end") as listener:
        listener.publish("end", b"none")
        return listener.next()


def test_a_node_that_dies_while_its_broker_is_down_does_not_stay_online(lasting, tmp_path):
    broker, fleet = lasting
    (tmp_path / "sitecustomize.py").write_text(QUICK_STATUS)
    fleet.write(SOURCE)
    (agent,) = fleet.start("cam1", env={"PYTHONPATH": str(tmp_path)})
    fleet.state("cam1", lambda state: state["uptime_ms"] > 3500)
    assert retained_status(fleet) == b"online"
    broker.process.send_signal(signal.SIGUSR1)  # It saves its messages. A clean stop would publish the will.
    until((tmp_path / "mosquitto.db").exists)
    for process in (broker.process, agent):
        process.kill()
        process.wait()
    assert b"online" in (tmp_path / "mosquitto.db").read_bytes()
    time.sleep(3)  # The outage. Mosquitto keeps a message for good if it restores it in the very second of its expiry.
    broker.start()
    until(lambda: retained_status(fleet) == b"none")


def test_online_is_repeated_on_any_broker(programs, broker_kind, monkeypatch):
    monkeypatch.setattr("edgenet.transport.client.status.REPEAT_S", 0.1)
    with LocalBroker(broker_kind) as local:
        fleet = Fleet(programs, local.address)
        fleet.write(SOURCE)
        with Listener(local.address, f"{fleet.root}/cam1/status") as listener, edgenet.Agent(fleet.file):
            assert [listener.next() for _ in range(5)] == [b"online"] * 5
        until(lambda: retained_status(fleet) == b"offline")
