"""Results through an outage, a kill and a sick disk; and a status that cannot go stale."""

import contextlib
import json
import os
import random
import shutil
import signal
import sys
import threading
import time
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
from cameras import jpeg, save_video
from programs import Fleet, LastingBroker, Listener, lasting_subscriber, until

import edgenet
from edgenet.agent.control.store import Store
from edgenet.agent.sinks.durable import spool
from edgenet.agent.sinks.durable.backlog import Backlog, Entry
from edgenet.agent.sinks.durable.lanes import ANSWERS, LIVE
from edgenet.agent.sinks.durable.publisher import DurablePublisher
from edgenet.agent.sinks.durable.store import LaneStore
from edgenet.agent.sinks.results_log import ResultsLog
from edgenet.fabric.transport.brokers.local import LocalBroker
from edgenet.fabric.wire.results import Result
from edgenet.io_loop import log_error

SOURCE = '[nodes.cam1]\nrole = "source"\n'


def lines_of(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def firsts(results):
    return list(dict.fromkeys(one["id"] for one in results))


def publisher_of(folder, broker, counts):
    return DurablePublisher("cam1", folder, [broker], None, counts, log_error)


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
        self.store, self.books, self.on_the_way = spool.Spool(self.path), Backlog(ANSWERS, Counter()), []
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
            self.books.acknowledged(0, entry, self.now_ms)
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
        self.on_the_way += [entry for _, entry in self.books.take_sendable(self.now_ms)]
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
    clip = "streams.clip = {url = 'clip.mp4', loop = true, model = 'demo'}"
    fleet.write(f"outputs.in_order = true\n{SOURCE}results_log = 'log'\n{clip}")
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


@pytest.mark.slow
def test_results_of_a_closed_agent_go_out_at_its_next_start_on_any_broker(programs, broker_kind):
    local = LocalBroker(broker_kind)
    fleet = Fleet(programs, local.address)
    fleet.write(SOURCE)
    with edgenet.Agent(fleet.file) as agent:
        given = [agent.infer(jpeg("red")).id for _ in range(100)]
    with local, Listener(local.address, f"{fleet.root}/cam1/results") as listener, edgenet.Agent(fleet.file):
        assert [json.loads(listener.next())["id"] for _ in given] == given


def test_nothing_is_written_for_a_live_stream_while_the_broker_answers():
    """The broker takes 300 ms for each acknowledgement, and an outage has left old results on the disk."""
    books = Backlog(LIVE, Counter())
    books.keeps_order = False
    books.spool_opened(5000)
    books.set_connected(0, True)
    on_the_way = []
    for now_ms in range(0, 10_000, 100):
        books.add(Entry("results", b"{}", now_ms))
        on_the_way += [entry for _, entry in books.take_sendable(now_ms)]
        if len(on_the_way) > 3:
            books.acknowledged(0, on_the_way.pop(0), now_ms)
        assert books.to_write(now_ms) == []
    assert len(books.to_write(now_ms + 1000)) == 3


def test_a_full_spool_loses_the_oldest_and_says_so(programs, monkeypatch, caplog):
    monkeypatch.setattr(spool, "MAX_BYTES", 40_000)
    local = LocalBroker()
    fleet = Fleet(programs, local.address)
    fleet.write(SOURCE)
    with edgenet.Agent(fleet.file) as agent:
        given = [agent.infer(jpeg("red")).id for _ in range(200)]
    lost = agent._node.counts["results_lost"]
    store = spool.Spool(Store(fleet.name, "cam1").folder / "spool.sqlite")
    assert [json.loads(payload)["id"] for _, _, payload in store.after(0, 999, 1 << 20)] == given[lost:]
    assert 100 < lost < 180
    assert "oldest messages are lost" in caplog.text


@pytest.mark.parametrize("harm", ["hangs", "unwritable", "damaged"])
def test_a_sick_spool_holds_up_no_result(fleet, monkeypatch, caplog, harm):
    folder, released = Store(fleet.name, "cam1").folder, threading.Event()
    folder.mkdir(parents=True)
    if harm == "hangs":
        monkeypatch.setattr(spool, "Spool", lambda *given, real=spool.Spool: released.wait() and real(*given))
    elif harm == "unwritable":
        (folder / "spool.sqlite").mkdir()
    else:
        (folder / "spool.sqlite").write_bytes(b"rot" * 1000)
    fleet.write(SOURCE)
    with Listener(fleet.broker, f"{fleet.root}/cam1/results") as listener, edgenet.Agent(fleet.file) as agent:
        given = [agent.infer(jpeg("red")).id for _ in range(5)]
        assert [json.loads(listener.next())["id"] for _ in given] == given
        until(lambda: ("was damaged" if harm == "damaged" else "The store for durable results") in caplog.text)
        released.set()
        if harm == "unwritable":
            fleet.state("cam1", lambda state: "results_store" in state["troubles"])
            (folder / "spool.sqlite").rmdir()
        fleet.state("cam1", lambda state: not state["troubles"])


@pytest.mark.slow
def test_a_result_that_the_broker_hangs_up_on_does_not_stop_the_rest(programs, mosquitto, tmp_path, monkeypatch):
    monkeypatch.setattr("edgenet.fabric.transport.client.connection.RECONNECT_S", 0.05)
    broker, counts = LastingBroker(programs, "max_packet_size 130000"), Counter()
    publisher = publisher_of(tmp_path, broker.address, counts)
    with Listener(broker.address, "results") as listener:
        publisher.start()
        for payload in (bytes(500_000), b"small"):
            publisher.publish(ANSWERS, "results", payload)
        assert listener.next() == b"small"
    publisher.close()
    assert counts["results_lost"] == 1


def test_new_results_are_stored_and_keep_their_place_while_a_slow_disk_is_caught_up_on(broker, tmp_path, monkeypatch):
    store = spool.Spool(tmp_path / "spool.sqlite")
    store.change([("slow", b"%d" % number) for number in range(1200)], [])
    store.close()
    monkeypatch.setattr(spool.Spool, "after", lambda *given, real=spool.Spool.after: time.sleep(0.003) or real(*given))
    publisher = publisher_of(tmp_path, broker, Counter())
    with Listener(broker, "slow") as listener:
        publisher.start()
        heard = [listener.next()]
        publisher.publish(ANSWERS, "slow", b"1200")
        heard += [listener.next() for _ in range(1200)]
    publisher.close()
    assert list(map(int, heard)) == list(range(1201))


def stored(path, count):
    store = spool.Spool(path)
    store.change([(f"edgenet/v1/{path.parent.name}/results", b'{"id": %300d}' % at) for at in range(count)], [])
    store.close()
    return path


@pytest.mark.parametrize("share", [0, 0.001, 0.25, 0.5, 0.999])
def test_one_bad_page_costs_only_its_own_results_and_those_are_counted(tmp_path, share):
    path = stored(tmp_path / "spool.sqlite", 2000)
    with path.open("r+b") as file:
        file.seek(int(share * path.stat().st_size) // 1024 * 1024)
        file.write(bytes(1024))
    lost = spool.repair(path)
    saved = [json.loads(payload)["id"] for _, _, payload in spool.Spool(path).after(0, 9999, 1 << 20)]
    assert saved == sorted(set(saved))
    assert abs(len(saved) + lost - 2000) <= 10
    assert lost <= 10 or share < 0.01  # The first pages hold the header and the tree's root.


def test_the_loss_is_counted_in_full_when_all_before_the_bad_page_has_been_sent(tmp_path):
    store = spool.Spool(path := stored(tmp_path / "spool.sqlite", 300))
    store.change([], range(1, 70))
    store.close()
    data = bytearray(path.read_bytes())
    page = data.rindex(b" 70}") // 1024 * 1024
    data[page : page + 1024] = bytes(1024)
    path.write_bytes(data)
    assert spool.repair(path, 69) + spool.Spool(path).count() == 300 - 69


def test_a_bad_page_among_the_wills_costs_no_message(tmp_path):
    store = spool.Spool(path := stored(tmp_path / ANSWERS.file, 100))
    store.change([], [], {"open event": ("events", b"its end")})
    store.close()
    data = bytearray(path.read_bytes())
    page = data.index(b"its end") // 1024 * 1024
    data[page : page + 1024] = bytes(1024)
    path.write_bytes(data)
    lane = LaneStore("cam1", tmp_path, Backlog(ANSWERS, counts := Counter()), counts, contextlib.nullcontext)
    lane.step(is_last=False)
    lane.close()
    assert (spool.Spool(path).count(), counts["results_lost"]) == (100, 0)


def test_a_spool_with_a_bad_page_is_sent_but_for_that_page(fleet):
    (folder := Store(fleet.name, "cam1").folder).mkdir(parents=True)
    path = stored(folder / "spool.sqlite", 300)
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 4096 * 1024)
        file.write(bytes(1024))
    fleet.write(SOURCE)
    with Listener(fleet.broker, "edgenet/v1/cam1/results") as listener, edgenet.Agent(fleet.file):
        lost = fleet.state("cam1", lambda state: "results_lost" in state["counts"])["counts"]["results_lost"]
        assert lost < 5
        assert len({listener.next() for _ in range(300 - lost)}) == 300 - lost


def test_a_spool_on_a_full_disk_is_sent_once_and_then_removed(fleet):
    """A limit on the size of files stands in for the full disk: no write past a file's first byte succeeds."""
    (folder := Store(fleet.name, "cam1").folder).mkdir(parents=True)
    path = stored(folder / "spool.sqlite", 50)
    fleet.write(SOURCE)
    program = "import resource, edgenet.cli; resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1)); edgenet.cli.main()"
    with Listener(fleet.broker, "edgenet/v1/cam1/results") as listener:
        fleet.programs.start("agent", fleet.file, "--node", "cam1", program=(sys.executable, "-Bc", program))
        assert [json.loads(listener.next())["id"] for _ in range(50)] == list(range(50))
    until(lambda: not path.exists() or b"edgenet/v1" not in path.read_bytes())


def test_snapshots_give_way_before_events(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MAX_BYTES", 200_000)
    store = spool.Spool(tmp_path / "events")
    for number in range(100):
        store.change([(f"cam1/snapshots/gate/{number}", bytes(10_000)), ("cam1/events", b"%d" % number)], [])
    kept = store.after(0, 999, 1 << 20)
    assert [int(payload) for _, topic, payload in kept if topic == "cam1/events"] == list(range(100))
    assert kept[-2][1] == "cam1/snapshots/gate/99"


def test_live_results_leave_room_on_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(total=1 << 30, free=LIVE.reserve_bytes + 50_000)
    )
    _, dropped = spool.Spool(tmp_path / "live", LIVE.reserve_bytes).change([("results", bytes(500))] * 1000, [])
    assert 850 < dropped < 1000


FORKS = """
import os, sys, pathlib
from edgenet.agent.sinks.durable.spool import Spool
store = Spool(pathlib.Path(sys.argv[1]))
store.change([("results", b"before")], [])
if os.fork() == 0:
    sys.exit()
os.wait()
store.change([("results", b"after")], [])
os._exit(0)
"""


def test_a_forked_child_leaves_the_spool_to_its_parent(programs, tmp_path):
    assert programs.start("-c", FORKS, tmp_path / "spool", program=[sys.executable]).wait() == 0
    assert [payload for _, _, payload in spool.Spool(tmp_path / "spool").after(0, 9, 999)] == [b"before", b"after"]


def test_results_that_a_broker_acknowledges_need_no_thread(broker, tmp_path, monkeypatch):
    monkeypatch.setattr("edgenet.agent.threads.LINGER_S", 0.05)
    publisher, safe = publisher_of(folder := tmp_path / "acknowledged", broker, Counter()), threading.Semaphore(0)

    def has_thread_after_a_result():
        publisher.publish(LIVE, "quick", b"{}", safe.release)
        assert safe.acquire(timeout=30)
        return any(thread.name == f"disk {folder.name}" for thread in threading.enumerate())

    publisher.start()
    until(lambda: not any(has_thread_after_a_result() for _ in range(200)))
    publisher.close()


# The log


def test_a_result_is_called_back_once_its_line_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr("edgenet.agent.sinks.results_log.LINE_WAIT_MS", 600_000)
    log, seen = ResultsLog("cam1", tmp_path / "log", Counter()), []

    def look(id):
        seen.append((id, id in firsts(lines_of(tmp_path / "log"))))

    for id in (ids := [str(number) for number in range(100)]):
        log.write(Result(id=id, input="", node="cam1", status="ok"), partial(look, id))
    until(lambda: len(seen) == len(ids))
    log.close()
    assert seen == [(id, True) for id in ids]


def test_a_hung_log_calls_back_in_order_and_holds_up_no_other_log(tmp_path):
    os.mkfifo(tmp_path / "hung")
    hung, well, seen = *(ResultsLog("cam1", tmp_path / name, Counter()) for name in ("hung", "well")), []
    for number in range(20):
        hung.write(result := Result(id=str(number), input="", node="cam1", status="ok"), partial(seen.append, number))
        well.write(result)
    until(lambda: len(seen) == len(lines_of(tmp_path / "well")) == 20)
    assert seen == list(range(20))
    assert "does not answer" in until(hung.problem)
    with open(os.open(tmp_path / "hung", os.O_RDWR), "rb"):
        until(lambda: not hung.problem())
        hung.close()
    well.close()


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
        lost = agent._node.counts["log_lines_lost"]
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

QUICK_STATUS = "from edgenet.fabric.transport.client import status\nstatus.REPEAT_S, status.EXPIRY_S = 0.3, 2"


def retained_status(fleet):
    with Listener(fleet.broker, f"{fleet.root}/cam1/status", "end") as listener:
        listener.publish("end", b"none")
        return listener.next()


@pytest.mark.slow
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
    monkeypatch.setattr("edgenet.fabric.transport.client.status.REPEAT_S", 0.1)
    with LocalBroker(broker_kind) as local:
        fleet = Fleet(programs, local.address)
        fleet.write(SOURCE)
        with Listener(local.address, f"{fleet.root}/cam1/status") as listener, edgenet.Agent(fleet.file):
            assert [listener.next() for _ in range(5)] == [b"online"] * 5
        until(lambda: retained_status(fleet) == b"offline")
