"""Real processes and brokers that are killed, frozen and doubled. benchmarks/failures.py times the recovery."""

import json
import signal
import socket

import pytest
from programs import Listener, demo_pictures, results_in, summary_in, until

import edgenet
from edgenet.fabric.topology.brokers import BrokerAddress
from edgenet.fabric.transport.brokers.local import LocalBroker
from edgenet.fabric.transport.client import connection

PICTURE = next(iter(demo_pictures(1).values()))


def write_fleet(folder, name, *brokers, model_ms=8):
    nodes = '[nodes.cam1]\nrole = "source"\nstages = [0]\n[nodes.a]\nrole = "server"\n[nodes.b]\nrole = "server"'
    policy = '[policy]\nthreshold = 1\nadapt = "none"\ncodec = "raw"\ndeadline_ms = 0'
    head = f'name = "{name}"\nshape = "server"\nbrokers = {json.dumps(list(map(str, brokers)))}'
    (folder / "fleet.toml").write_text(f"{head}\n{policy}\n[emulate]\nmodel_ms = {model_ms}\n{nodes}")
    return folder / "fleet.toml"


def served_by(agent, count=20):
    return {node for future in [agent.submit(PICTURE) for _ in range(count)] for node in future.result().path[1:]}


@pytest.mark.slow
@pytest.mark.usefixtures("mosquitto")
def test_a_source_outlives_each_server_and_each_broker(programs, tmp_path):
    with LocalBroker("mosquitto") as one, LocalBroker("mosquitto") as two:
        path = write_fleet(tmp_path, "faults", one.address, two.address)
        a, b = (programs.start("agent", path, "--node", node) for node in "ab")
        with edgenet.Agent(path) as agent:

            def all_ok_through(fault):
                futures = [agent.submit(PICTURE) for _ in range(20)]
                fault()
                futures += [agent.submit(PICTURE) for _ in range(20)]
                return [future.result().status for future in futures] == ["ok"] * 40

            until(lambda: served_by(agent) == {"a", "b"})
            assert all_ok_through(lambda: a.send_signal(signal.SIGSTOP))
            a.send_signal(signal.SIGCONT)
            until(lambda: served_by(agent) == {"a", "b"})
            assert all_ok_through(b.kill)
            assert all_ok_through(one.__exit__)
            two.__exit__()
            until(lambda: agent.infer(PICTURE).reason == "no_route")
            assert agent.infer(PICTURE).exit == 0
            two.__enter__()
            until(lambda: served_by(agent) == {"a"})


@pytest.mark.slow
def test_a_source_drains_on_sigterm(programs, tmp_path, broker):
    path = write_fleet(tmp_path, "drain", broker, model_ms=100)
    servers = [programs.start("agent", path, "--node", node) for node in "ab"]
    source = programs.start("agent", path, "--node", "cam1", "--rate", 15, "--out", "out")
    until(lambda: (tmp_path / "out" / "results.jsonl").exists() and len(results_in(tmp_path / "out")) > 5)
    with Listener(broker, "edgenet/v1/drain/a/state") as listener:
        servers[0].terminate()
        listener.next(lambda _, state: json.loads(state)["draining"])
    assert servers[0].wait() == 0
    source.terminate()
    source.wait()
    summary = summary_in(tmp_path / "out")
    assert summary["ok"] == summary["inputs"] > 5


@pytest.mark.slow
def test_a_second_agent_with_one_name_is_reported_and_takes_over(programs, tmp_path, broker):
    path = write_fleet(tmp_path, "twins", broker)
    twins = [programs.start("agent", path, "--node", "a") for _ in range(2)]
    until(lambda: all("has the same name" in twin.said() for twin in twins))
    until(lambda: any("Standing by" in twin.said() for twin in twins))
    spare, working = sorted(twins, key=lambda twin: "Standing by" not in twin.said())
    with edgenet.Agent(path) as agent:
        until(lambda: served_by(agent) == {"a"})
        working.kill()
        until(lambda: "Taking over" in spare.said())
        until(lambda: served_by(agent) == {"a"})
        third = programs.start("agent", path, "--node", "a")
        until(lambda: "Standing by" in third.said())
        with Listener(broker, "edgenet/v1/twins/a/status") as status:
            third.terminate()
            third.wait()
            status.publish("edgenet/v1/twins/a/status", b"end")
            heard = []
            status.next(lambda _, payload: heard.append(payload) or payload == b"end")
        assert b"offline" not in heard


def test_a_fleet_too_large_to_hear_all_its_gossip(programs, tmp_path, broker):
    path = write_fleet(tmp_path, "large", broker)
    path.write_text(path.read_text() + "".join(f'\n[nodes.s{number}]\nrole = "server"' for number in range(15)))
    programs.start("agent", path, "--node", "b")
    with edgenet.Agent(path) as agent:
        until(lambda: served_by(agent) == {"b"})


def test_a_broker_that_never_confirms_a_subscription_is_tried_again(monkeypatch):
    monkeypatch.setattr(connection, "HANDSHAKE_S", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        stuck = connection.Connection(BrokerAddress(*server.getsockname()), ["a"], print, lambda: None)
        stuck.start()
        with server.accept()[0] as first:
            first.sendall(b"\x20\x02\x00\x00")  # CONNACK
            with server.accept()[0]:
                assert (stuck.up, stuck.problem) == (False, "it does not answer")
                stuck.close()
