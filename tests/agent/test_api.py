import io
import json
import sys
import threading
from concurrent.futures import Future

import numpy as np
import pytest
from PIL import Image
from programs import Listener, demo_pictures, until

import edgenet

PICTURES = demo_pictures(40)
PICTURE = next(iter(PICTURES.values()))


def test_every_form_of_an_image_gets_the_same_answer_with_no_broker(tmp_path):
    (tmp_path / "a.png").write_bytes(PICTURE)
    image = Image.open(io.BytesIO(PICTURE))
    forms = [tmp_path / "a.png", str(tmp_path / "a.png"), PICTURE, image, np.asarray(image.convert("RGB"))]
    with edgenet.Agent("single") as agent:
        results = [agent.infer(form) for form in forms]
    assert len({(result.status, result.label, result.confidence, result.exit) for result in results}) == 1
    assert (results[0].status, results[0].input) == ("ok", str(tmp_path / "a.png"))


def test_a_bad_image_is_a_result_and_a_bad_node_is_an_exception():
    with edgenet.Agent("single", node="cam1") as agent:
        assert {agent.infer(bad).status for bad in (b"text", "missing.png", 7, np.zeros(3))} == {"error"}
        assert agent.infer(bytes(33 << 20)).reason == "too_large"
        assert agent.infer(PICTURE).status == "ok"
    with pytest.raises(edgenet.InputError, match="Did you mean cam1"):
        edgenet.Agent("single", node="cam")


def test_submit_waits_for_room_and_copies_its_frame():
    frame = np.zeros((28, 28), np.uint8)
    with edgenet.Agent("single", settings={"policy.adapt": "none"}) as agent:
        expected = [agent.infer(data).confidence for data in PICTURES.values()]
        futures = []
        for data in list(PICTURES.values()) * 10:
            frame[:] = Image.open(io.BytesIO(data))
            futures.append(agent.submit(frame))
        assert isinstance(futures[0], Future)
        assert [future.result().confidence for future in futures] == expected * 10


def test_closing_ends_every_future():
    with edgenet.Agent("single", settings={"emulate.model_ms": 600_000, "policy.scheduler": "local"}) as agent:
        futures = [agent.submit(PICTURE, wait=False) for _ in range(61)]
    reasons = [future.result(0).reason for future in [*futures, agent.submit(PICTURE)]]
    assert reasons == ["stopped"] * 60 + ["queue_full", "stopped"]


def test_a_program_that_ends_with_its_agent_at_work_closes_the_agent(programs):
    program = """
import edgenet, numpy
agent = edgenet.Agent("single", settings={"policy.adapt": "none", "policy.threshold": 1, "policy.deadline_ms": 0})
for _ in range(50):
    agent.submit(numpy.zeros((28, 28), "uint8")).add_done_callback(lambda _: print("ended"))
"""
    process = programs.start(program=(sys.executable, "-c", program))
    assert process.wait() == 0
    assert process.said().count("ended") == 50


@pytest.mark.parametrize("codec", ["raw", "uint8"])
def test_a_node_with_only_the_first_stage_gets_the_rest_from_a_peer(broker, codec):
    settings = {
        "name": f"api-{codec}",
        "brokers": [str(broker)],
        "nodes.cam1.stages": [0],
        "nodes.server1.stages": [1, 2, 3],
    }
    settings |= {"policy.threshold": 1, "policy.adapt": "none", "policy.codec": codec, "policy.deadline_ms": 0}
    with (
        Listener(broker, f"edgenet/v1/api-{codec}/#") as listener,
        edgenet.Agent("server", "server1", settings=settings),
        edgenet.Agent("server", "cam1", settings=settings) as agent,
    ):
        assert agent.wait_for_peers(60)
        result = agent.infer(PICTURE)
        assert (result.status, result.path) == ("ok", ("cam1", "server1", "server1", "server1"))
        token = listener.next(lambda topic, payload: topic.endswith("cam1/work/server1") and len(payload) > 500)
        assert codec.encode() in token
        assert PICTURE not in token
        assert json.loads(listener.next(lambda topic, _: topic.endswith("cam1/results")))["id"] == result.id


def test_the_topics_of_a_node(broker):
    base = "edgenet/v1/topics/cam1"
    with Listener(broker, f"{base}/results", f"{base}/status", f"{base}/state") as listener:
        listener.publish(f"{base}/input/old", PICTURE, retain=True)
        with edgenet.Agent("single", settings={"name": "topics", "brokers": [str(broker)]}):
            assert listener.next(lambda topic, _: topic.endswith("status")) == b"online"
            state = json.loads(listener.next(lambda topic, _: topic.endswith("state")))
            assert min(state["stage_ms"]) > 0
            until(lambda: json.loads(listener.next(lambda t, _: t.endswith("state")))["vitals"]["process_mb"])
            listener.publish(f"{base}/input/gate/é 1.png", PICTURE)
            assert json.loads(listener.next(lambda topic, _: topic.endswith("results")))["input"] == "gate/é 1.png"
        assert listener.next(lambda topic, _: topic.endswith("status")) == b"offline"


FORKS = """
import os, sys, edgenet, numpy as np
picture = np.zeros((9, 9, 3), np.uint8)
with edgenet.Agent(sys.argv[1]) as agent:
    agent.wait_for_peers(60)
    if os.fork() == 0:
        try:
            agent.infer(picture)
        except edgenet.EdgenetError as error:
            print(error)
        with edgenet.Agent("single") as own:
            print("child", own.infer(picture).status)
        sys.exit()
    os.wait()
    print("parent", agent.infer(picture).path)
"""


def test_a_forked_child_is_refused_at_once_and_leaves_its_parent_alone(fleet):
    source = '[nodes.cam1]\nrole = "source"\nstages = [0]\nworker_type = "process"'
    fleet.write(f'[policy]\nthreshold = 1\ndeadline_ms = 0\nadapt = "none"\n{source}\n[nodes.b]')
    (peer,) = fleet.start("b")
    script = fleet.programs.start("-c", FORKS, fleet.file, program=[sys.executable, "-W", "ignore"])
    assert script.wait() == 0
    assert script.said().splitlines() == [
        "An Agent does not work in a forked process. Make the Agent after the fork.",
        "child ok",
        "parent ('cam1', 'b', 'b', 'b')",
    ]
    assert peer.said().count("cam1 is online") == 1


OPENS = """
import gc, threading, edgenet, onnxruntime, psutil
def report():
    sessions = sum(type(one) is onnxruntime.InferenceSession for one in gc.get_objects())
    print(sessions, psutil.Process().num_threads(), psutil.Process().memory_info().rss >> 20)
gc.disable()
for _ in range(12):
    edgenet.Agent("single", settings={"nodes.cam1.threads": 2, "policy.codec": "raw"}).close()
    report()
for _ in range(100):
    (thread := threading.Thread()).start()
    thread.join()
report()
"""


def test_a_closed_agent_frees_its_model_without_waiting_for_the_garbage_collector(programs):
    script = programs.start("-c", OPENS, program=[sys.executable])
    assert script.wait() == 0
    _, (_, threads, mb), *_, (sessions, last_threads, last_mb), (*_, bare_mb) = np.loadtxt(script.said().splitlines())
    assert sessions == 0
    assert last_threads <= threads + 1
    # QEMU keeps about 0.25 MB for each thread that has ended, so resident memory says nothing there.
    ended_threads_leak = bare_mb > last_mb + 8
    assert last_mb < mb + 8 or ended_threads_leak


@pytest.mark.parametrize("harm", ["exits", "blocks"])
def test_a_callback_that_exits_or_blocks_holds_up_no_result(harm):
    picture, released, called = next(iter(demo_pictures(1).values())), threading.Event(), threading.Event()

    def callback(_):
        called.set()
        sys.exit() if harm == "exits" else released.wait()

    with edgenet.Agent("single", settings={"emulate.model_ms": 200, "policy.deadline_ms": 0}) as agent:
        agent.submit(picture).add_done_callback(callback)
        assert called.wait(60)
        try:
            assert agent.submit(picture).result(20).status == "ok"
        finally:
            released.set()


def test_an_error_in_the_core_stops_the_node_on_a_network_thread_too(fleet, monkeypatch):
    fleet.write('[nodes.cam1]\nrole = "source"')
    with edgenet.Agent(fleet.file) as agent:
        monkeypatch.setattr("edgenet.fabric.core.state_machine.Core._on_message", lambda *_: 1 / 0)
        assert "ZeroDivisionError" in str(until(lambda: agent._node.failure, 20))
        assert agent.infer(b"").reason == "stopped"
