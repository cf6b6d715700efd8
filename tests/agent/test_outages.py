"""With no key set for it, events outlast a broker's outage and a kill, and reach subscribers that return late."""

import json
import time

import pytest
from cameras import Camera, jpeg, save_video
from programs import Fleet, Listener, until
from shapes import finder_bundle, frame

import edgenet
from edgenet.agent.control.store import Store
from edgenet.fabric.transport.brokers.local import LocalBroker

SOURCE = 'model = "finder"\n[nodes.cam1]\nrole = "source"\n'
VISITOR = frame({"red": (150, 60, 200, 120)})


@pytest.fixture(autouse=True)
def finder(tmp_path):
    finder_bundle(tmp_path / "finder")


def kinds_until_end(listener):
    """Of each message up to the end of an event: `snapshot`, or the event's kind and whether it came late."""
    heard = []
    while not heard or heard[-1][0] != "end":
        event = json.loads(data) if (data := listener.next()).startswith(b"{") else {"kind": "snapshot"}
        heard.append((event["kind"], event.get("late", False)))
    return heard


@pytest.mark.slow
def test_a_visit_in_an_outage_reaches_a_subscriber_that_returns_later_than_the_agent(programs, tmp_path):
    """The agent is killed during the visit. Meanwhile another stream's results have long since filled their store."""
    local = LocalBroker()
    fleet = Fleet(programs, local.address)
    (tmp_path / "sitecustomize.py").write_text(
        "from edgenet.agent.sinks.durable import lanes, spool\n"
        "spool.MAX_BYTES = 30_000\nobject.__setattr__(lanes.EVENTS, 'hold_ms', 4000)"
    )
    save_video(tmp_path / "busy.mp4", [VISITOR] * 10, rate=100)
    with Camera(10, VISITOR) as camera:
        gate = f"streams.gate = {{url = 'http://127.0.0.1:{camera.port}/', events.snapshots = true}}"
        fleet.write(f"{SOURCE}results_log = 'log'\n{gate}\nstreams.busy = {{url = 'busy.mp4', loop = true}}")
        words = "agent", fleet.file, "--node", "cam1"
        agent = programs.start(*words, env={"PYTHONPATH": str(tmp_path)})
        until(lambda: (log := tmp_path / "log").exists() and log.read_text().count("busy/") > 200)
        until(lambda: (tmp_path / "log").read_text().count("track") > 9)
        agent.kill()
        agent.wait()
        camera.colour = frame({})
        with local:
            agent = programs.start(*words, env={"PYTHONPATH": str(tmp_path)})
            until(lambda: "connected to" in agent.said())
            time.sleep(1)
            with Listener(local.address, f"{fleet.root}/cam1/events", f"{fleet.root}/cam1/snapshots/#") as listener:
                assert kinds_until_end(listener) == [("snapshot", False), ("start", True), ("end", True)]


def test_home_assistant_gets_what_it_missed_when_it_says_that_it_is_back(fleet):
    door, status = f"{fleet.name}/door", f"{fleet.name}/status"
    outputs = f"outputs = {{home_assistant = true, discovery_prefix = '{fleet.name}'}}\n"
    fleet.write(f"{outputs}{SOURCE}streams.door = {{topic = '{door}', events = true}}")
    with edgenet.Agent(fleet.file), Listener(fleet.broker, f"{fleet.root}/cam1/events") as home:
        fleet.state("cam1", lambda state: not state["streams"]["door"]["problem"])
        home.publish(door, jpeg(VISITOR))
        first = json.loads(home.next())
        home.publish(status, b"online")
        assert json.loads(home.next()) == first | {"late": True}


def test_an_entity_that_was_renamed_between_two_starts_is_withdrawn(fleet):
    def start(zone):
        outputs = f"outputs = {{home_assistant = true, discovery_prefix = '{fleet.name}'}}\n"
        fleet.write(f"{outputs}{SOURCE}streams.door = {{topic = 'door', events.zones.{zone} = [[0,0], [1,0], [1,1]]}}")
        return edgenet.Agent(fleet.file)

    with Listener(fleet.broker, f"{fleet.name}/#") as home:
        with start("gaet"):
            home.next(lambda topic, _: "gaet" in topic)
            until((Store(fleet.name, "cam1").folder / "announced.txt").exists, 20)
        with start("gate"):
            assert home.next(lambda topic, data: "gaet" in topic and not data) == b""


def test_a_program_that_ends_soon_sends_what_an_earlier_run_left(programs):
    local = LocalBroker()
    fleet = Fleet(programs, local.address)
    fleet.write(SOURCE)

    def run():
        with edgenet.Agent(fleet.file) as agent:
            return agent.infer(jpeg(VISITOR)).id

    given = [run()]
    with local, Listener(local.address, f"{fleet.root}/cam1/results") as listener:
        given.append(run())
        assert [json.loads(listener.messages.get(timeout=20)[1])["id"] for _ in given] == given
