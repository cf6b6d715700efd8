"""Signals at awkward moments, and a system that has no more threads. None may hang a command or show a traceback."""

import signal

import pytest
from programs import until
from test_doctor import board
from test_graph_network import CLASSIFIER


@pytest.mark.slow
@pytest.mark.parametrize("node", ["server1", "device1"])
def test_two_signals_at_once_end_a_graph_s_node_in_good_order(programs, broker, node):
    words = "graph", "run", CLASSIFIER, "--node", node, "--set", f"network.brokers={broker}"
    processes = [programs.start(*words, "--set", f"name=signals{number}{node}") for number in range(3)]
    for process in processes:
        until(lambda one=process: "connected to" in one.said())
        for number in (signal.SIGSTOP, signal.SIGINT, signal.SIGTERM, signal.SIGCONT):
            process.send_signal(number)
    for process in processes:
        assert process.wait(30) == 0
        assert "Traceback" not in process.said()


INTERRUPTS = {
    "plainly": "signal.raise_signal(2)",
    "as a compiled module does": "fail_to_load()",
    "in a finaliser": "weakref.finalize(Hook(), signal.raise_signal, 2)",
}
HOOK = """
import signal, sys, weakref
def fail_to_load():
    try:
        signal.raise_signal(2)
    except KeyboardInterrupt:
        pass
    raise ImportError("initialization failed")
class Hook:
    def find_spec(self, name, *_):
        if name == {module!r}:
            {interrupt}
sys.meta_path.insert(0, Hook())
"""


@pytest.mark.parametrize("module", ["typer", "numpy", "onnxruntime"])
@pytest.mark.parametrize("how", INTERRUPTS)
def test_ctrl_c_during_imports_ends_the_command_quietly(programs, tmp_path, module, how):
    env = board(tmp_path / "site", HOOK.format(module=module, interrupt=INTERRUPTS[how]))
    process = programs.start("run", "single", "--rate", 1, env=env)
    status = process.wait(30)
    # A shell shows both as 130. An interrupt that a finaliser lost is raised again, when the run may have begun.
    assert status in (130, -signal.SIGINT) or (status == 1 and "Stopped after 0 of" in process.said()), process.said()
    assert "Traceback" not in process.said()
    assert "cannot be loaded" not in process.said()


FEW_THREADS = """
import threading
start = threading.Thread.start
def limited(thread):
    if threading.active_count() > 2:
        raise RuntimeError("can't start new thread")
    start(thread)
threading.Thread.start = limited
"""


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("graph", "run", CLASSIFIER.with_name("predistortion.toml")), "Put actors in a `group`"),
        (("agent", "single", "--node", "cam1", "--count", 1), "ulimit"),
    ],
)
def test_running_out_of_threads_is_said_in_words(programs, tmp_path, words, message):
    process = programs.start(*words, env=board(tmp_path / "site", FEW_THREADS))
    assert process.wait(30) == 1
    assert message in process.said()
    assert "Traceback" not in process.said()
