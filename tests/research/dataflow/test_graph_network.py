"""Cut graphs on real processes and a real broker."""

import contextlib
import itertools
import json
import socket
import threading
from functools import partial

import numpy as np
import pytest
from cameras import save_video
from manual import ROOT
from programs import Listener, results_in, until
from shapes import finder_bundle, frame, walking
from typer.testing import CliRunner

from edgenet.cli.commands import app
from edgenet.dataflow import Graph, run
from edgenet.errors import EdgenetError
from edgenet.fabric.wire import values
from edgenet.fabric.wire.tensors import Malformed
from edgenet.research.dataflow.analysis import Checked
from edgenet.research.dataflow.nodes import GraphNode

CLASSIFIER = ROOT / "examples" / "dataflow" / "classifier.toml"
DEVICES, SERVERS = [f"device{number}" for number in range(1, 7)], ["server1", "server2"]


class Cable:
    """A node's way to the broker. Unplugged, it drops its connections and takes no new ones."""

    def __init__(self, broker):
        self._listener, self._ends, self.is_plugged = socket.create_server(("127.0.0.1", 0)), [], True
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, args=((broker.host, broker.port),), daemon=True).start()

    def _accept(self, broker):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                if not self.is_plugged:
                    near.close()
                    continue
                far = socket.create_connection(broker)
                self._ends += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def unplug(self):
        self.is_plugged = False
        while self._ends:
            with self._ends.pop() as end, contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.unplug()
        self._listener.close()


def outputs_in(folder):
    path = folder / "outputs.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


@pytest.fixture
def network(programs, broker, request):
    class Network:
        cables, processes = {}, {}

        def start(self, node, *settings, graph=CLASSIFIER):
            cable = self.cables.setdefault(node, Cable(broker))
            settings = [f"name={request.node.name[5:40]}", f"network.brokers={cable.address}", *settings]
            words = [word for setting in settings for word in ("--set", setting)]
            self.processes[node] = programs.start("graph", "run", graph, "--node", node, "--out", node, *words)

        def flows(self, servers, devices):
            """Each of these servers goes on to answer for each of these devices."""
            for server in servers:
                before = len(outputs_in(programs.folder / server))

                def has_answered(server=server, before=before):
                    fresh = [one["device"] for one in outputs_in(programs.folder / server)[before:]]
                    return all(fresh.count(device) >= 5 for device in devices)

                until(has_answered)

    yield Network()
    for cable in Network.cables.values():
        cable.close()


@pytest.mark.slow
@pytest.mark.usefixtures("mosquitto")
def test_two_servers_and_six_devices_outlive_a_cut_link_and_a_killed_node(network, programs):
    for node in DEVICES + SERVERS:
        network.start(node)
    network.flows(SERVERS, DEVICES)
    for node in ("device3", "server1"):
        network.cables[node].unplug()
        until(lambda node=node: "Going on without it" in network.processes[node].said())
        network.flows(*([other for other in nodes if other != node] for nodes in (SERVERS, DEVICES)))
        network.cables[node].is_plugged = True
        network.flows(SERVERS, DEVICES)
    network.processes.pop("device1").kill()
    network.flows(SERVERS, DEVICES[1:])
    network.processes.pop("server2").kill()
    network.flows(["server1"], DEVICES[1:])
    assert {programs.interrupt(process) for process in network.processes.values()} == {0}
    for device in DEVICES:
        indices = [one["index"] for one in outputs_in(programs.folder / "server1") if one["device"] == device]
        assert indices == sorted(set(indices))


@pytest.mark.slow
def test_failover_uses_one_server_at_a_time_and_returns_to_the_first(network, programs):
    for node in ("server1", "server2", "device1"):
        network.start(node, "network.send=failover")
    network.flows(["server1"], ["device1"])
    assert outputs_in(programs.folder / "server2") == []
    network.cables["server1"].unplug()
    network.flows(["server2"], ["device1"])
    network.cables["server1"].is_plugged = True
    network.flows(["server1"], ["device1"])
    first, second = ({one["index"] for one in outputs_in(programs.folder / server)} for server in SERVERS)
    assert first.isdisjoint(second)
    network.start("device2", "network.cut=select1.token")
    until(lambda: "device2 is not used: its graph, its cut or its protocol" in network.processes["server1"].said())


@pytest.mark.slow
def test_the_classifier_example_answers_as_one_process_does(programs, tmp_path):
    programs.run("model", "eval", "demo", "--out", "alone")
    alone = {result["input"]: (result["label"], result["exit"]) for result in results_in(tmp_path / "alone")}
    programs.run("graph", "run", CLASSIFIER, "--count", 30, "--out", "out")
    outputs = outputs_in(tmp_path / "out")
    assert sorted((one["node"], one["device"], one["index"]) for one in outputs) == [
        (server, device, index) for server in SERVERS for device in DEVICES for index in range(30)
    ]
    assert all((one["value"]["label"], one["value"]["exit"]) == alone[one["value"]["input"]] for one in outputs)
    assert max(one["value"]["exit"] for one in outputs) == 3


@pytest.mark.slow
@pytest.mark.usefixtures("mosquitto")
def test_the_detection_example_outlives_each_killed_node_and_each_cut_link(network, programs, tmp_path):
    finder_bundle(tmp_path / "finder")
    save_video(tmp_path / "walk.mp4", [frame(walking(number)) for number in range(60)], 20)
    given = [f"actors.detect.detector={tmp_path / 'finder'}", f"actors.camera.camera={tmp_path / 'walk.mp4'}"]
    start = partial(network.start, graph=CLASSIFIER.with_name("detect_track.toml"))

    def tracks_come():
        before = len(outputs_in(tmp_path / "device1"))
        until(lambda: sum(bool(one["value"]) for one in outputs_in(tmp_path / "device1")[before:]) >= 5)

    def heard(text):
        return network.processes["device1"].said().count(text)

    given.append("actors.camera.args.loop=true")
    for node in (*SERVERS, "device1"):
        start(node, *given)
    tracks_come()
    assert {text for one in outputs_in(tmp_path / "device1") for text in one["value"]} == {"red 1"}
    for server in SERVERS:
        cable = network.cables[server]
        for fail, mend in (
            (cable.unplug, partial(setattr, cable, "is_plugged", True)),
            (network.processes[server].kill, partial(start, server, *given)),
        ):
            gone, online = heard(f"{server} is gone"), heard(f"{server} is online")
            fail()
            until(lambda server=server, gone=gone: heard(f"{server} is gone") > gone)
            tracks_come()
            mend()
            until(lambda server=server, online=online: heard(f"{server} is online") > online)
    network.cables["device1"].unplug()
    until(lambda: heard("Going on without it"))
    network.cables["device1"].is_plugged = True
    tracks_come()
    indices = [one["index"] for one in outputs_in(tmp_path / "device1")]
    assert indices == sorted(set(indices))
    network.processes["device1"].kill()
    (tmp_path / "device1" / "outputs.jsonl").unlink()
    start("device1", *given)
    tracks_come()
    assert {programs.interrupt(process) for process in network.processes.values()} == {0}


class Counting:
    finished = 0

    def __init__(self):
        self.count = 0

    def fire(self, x):
        self.count += 1
        return [*x, self.count]

    def finish(self):
        Counting.finished += 1


def test_answers_return_once_through_three_tiers_and_each_device_has_its_own_state(broker):
    def graph_on(node):
        graph = Graph("tiers")
        graph.actor("name", lambda: [node])
        graph.actor("own", Counting, per_device=True)
        graph.actor("shared", Counting)
        graph.actor("show", lambda x: x)
        for source, sink in itertools.pairwise(["name", "own", "shared", "show"]):
            graph.edge(f"{source}.out", f"{sink}.x")
        graph.distribute(cut=["name", "own", "shared"], devices=2, servers=2, tiers={"cloud": 1}, brokers=str(broker))
        return graph

    outputs, names = [], ["cloud1", *SERVERS, *DEVICES[:2]]
    nodes = [GraphNode(Checked(graph_on(one)), one, 30 if one in DEVICES else None, outputs.append) for one in names]
    threads = []
    for node in nodes:
        threads.append(threading.Thread(target=node.run, args=((ready := threading.Event()).set,), daemon=True))
        threads[-1].start()
        ready.wait()
    for node, thread in zip(reversed(nodes), reversed(threads), strict=True):
        node.stop() if node in nodes[:3] else None
        thread.join()
    for device in DEVICES[:2]:
        own = [(one.index, *one.value[:2]) for one in outputs if one.node == device]
        assert own == [(index, device, index + 1) for index in range(30)]
    assert sorted(one.value[2] for one in outputs) == list(range(1, 61))
    assert (nodes[0].report().counts["repeated"], Counting.finished) == (60, 2 * 2 + 1)


def test_a_device_that_never_reaches_a_server_fails(broker, monkeypatch):
    monkeypatch.setattr("edgenet.research.dataflow.nodes.PEERS_S", 0)
    words = ["graph", "run", "demo", "--node", "device1", "--count", "2", "--set", f"network.brokers={broker}"]
    with pytest.raises(EdgenetError, match="device1 never reached a server"):
        CliRunner().invoke(app, [*words, "--set", "network.cut=camera", "--set", "name=alone"], catch_exceptions=False)


def test_on_a_lossy_link_tokens_are_lost_whole_and_junk_changes_nothing(broker):
    graph, outputs = Graph("lossy"), []
    graph.actor("count", (np.full(40_000, number) for number in range(10**6)).__next__)
    graph.actor("check", lambda array: sorted(set(array.tolist())))
    graph.edge("count.array", "check.array")
    graph.distribute(brokers=str(broker), emulate={"loss": 0.05})
    server = threading.Thread(
        target=lambda: run(graph, node="server1", count=10, on_output=outputs.append), daemon=True
    )
    server.start()
    with Listener(broker, "edgenet/v1/lossy/device1/edge/#") as listener:
        device = threading.Thread(target=lambda: run(graph, node="device1", count=60), daemon=True)
        device.start()
        listener.publish(listener.messages.get(timeout=60)[0], b"junk")
        device.join()
    server.join()
    assert [one.value for one in outputs] == [[one.index] for one in outputs]
    assert len({one.index for one in outputs}) == 10


def test_a_token_keeps_its_types_and_is_never_pickled():
    token = {"a": np.arange(6, dtype=np.int16).reshape(2, 3), "b": [None, "é", b"\0", np.float32(0.5)]}
    back = values.unpack(values.pack(values.Numbered(3, token))).value
    assert (back["a"].dtype, back["a"].tolist(), back["b"]) == (
        np.int16,
        [[0, 1, 2], [3, 4, 5]],
        [None, "é", b"\0", 0.5],
    )
    with pytest.raises(ValueError, match="cannot cross an interface edge"):
        values.pack(values.Numbered(0, threading.Lock()))
    with pytest.raises(Malformed):
        values.unpack(b"\x82\xa5index\x00\xa5value\xd4\x02\x00")


def test_ctrl_c_on_a_local_network_loses_no_token(programs, tmp_path):
    small = ["--set", "network.devices=1", "--set", "network.servers=1", "--set", "bundle.rate=200"]
    process = programs.start("graph", "run", CLASSIFIER, *small, "--out", "out")
    until(lambda: outputs_in(tmp_path / "out"))
    assert programs.interrupt(process) == 0
    nodes = json.loads((tmp_path / "out" / "summary.json").read_text())["nodes"]
    assert (
        len(outputs_in(tmp_path / "out"))
        == nodes["device1"]["firings"]["camera"]
        == nodes["server1"]["firings"]["answers"]
    )
