"""The dataflow runtime in one process, and the examples against plain references."""

import importlib.util
import itertools
import json
import os
import random
import threading
import weakref

import numpy as np
import pytest
from manual import ROOT
from programs import results_in, save_pictures, until

from edgenet.bundle.manifest import open_bundle
from edgenet.dataflow import ActorError, Graph, analyse, load_graph, run
from edgenet.model.engine import sessions
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.sessions import Session
from edgenet.model.engine.stages import Engine
from edgenet.research.dataflow.analysis import Checked
from edgenet.research.dataflow.runtime import GraphRuntime

EXAMPLES = ROOT / "examples" / "dataflow"
ITERATIONS = 25


class Token:
    def __init__(self, value):
        self.value = value


class RandomGraph:
    """Static actors and switches, wired at random. Some edges go where they should not."""

    def __init__(self, seed, mapping_seed=None, highest_rates=False, length=None):
        self.length = length
        self.chance = chance = random.Random(seed)
        self.graph, self.rates, self.limits, self.outer, self.inner = Graph(), {}, {}, [], []
        self.alive, self.peak, self.lock, self.highest_rates = weakref.WeakSet(), 0, threading.Lock(), highest_rates
        for number in range(chance.randint(2, 6)):
            self.add_switch(number) if chance.random() < 0.4 else self.add_outer(f"s{number}")
        for _ in range(chance.randint(0, 3)):
            pool = self.outer + self.inner * (chance.random() < 0.2)
            self.add_edge(chance.choice(pool), chance.choice(pool))
        for name in self.outer:
            self.rates[f"tap-{name}"] = {}
            self.add_edge(name, f"tap-{name}", plain=True)
        mapping = random.Random(mapping_seed)
        for name in self.rates:
            has_inputs = any(edge.sink.startswith(f"{name}.") for edge in self.graph._edges)
            self.graph.actor(name, self.code(name, has_inputs), stateless=has_inputs)
            if mapping_seed is not None:
                how = {"parallel": 3} if has_inputs and mapping.random() < 0.3 else {"group": mapping.choice("ab")}
                self.graph.map(name, **how)

    def add_outer(self, name):
        self.rates[name] = {}
        for earlier in self.chance.sample(self.outer, min(len(self.outer), self.chance.randint(1, 2))):
            self.add_edge(earlier, name)
        self.outer.append(name)

    def add_switch(self, number):
        chance, (q, x, y) = self.chance, (f"{role}{number}" for role in "qxy")
        self.add_outer(q)
        self.add_outer(x)
        self.rates[y] = {}
        for control in ("c", "d")[: chance.randint(1, 2)]:
            high = chance.randint(1, 4)
            self.limits[q, control] = (chance.randint(0, high), high)
            chain = [f"a{number}{control}{place}" for place in range(chance.randint(0, 2))]
            static = {name for name in chain if high == 1 and chance.random() < 0.5}
            self.rates |= {name: {} for name in chain}
            ports = []
            for source, sink in itertools.pairwise([x, *chain, y]):
                self.rates[source][f"o{control}"] = 1 if source in static else control
                self.graph.edge(f"{source}.o{control}", f"{sink}.i{control}", capacity=chance.choice([None, high]))
                ports += [
                    f"{name}.{side}{control}" for name, side in ((source, "o"), (sink, "i")) if name not in static
                ]
            self.graph.control(f"{q}.{control}", ports, rates=self.limits[q, control], delay=chance.choice([0, 0, 2]))
            self.inner += chain
        self.outer.append(y)

    def add_edge(self, source, sink, plain=False):
        chance, port = self.chance, len(self.graph._edges)
        rate, delay = (1, 0) if plain else (chance.choice([1, 1, 3]), chance.choice([0, 0, 1, 3, 4]))
        capacity = None if plain or chance.random() < 0.7 else chance.randint(3, 7)
        self.rates[source][f"o{port}"] = rate
        self.graph.edge(
            f"{source}.o{port}", f"{sink}.i{port}", rate=rate, delay=delay, capacity=capacity, initial=Token(7)
        )

    def code(self, name, has_inputs):
        counter = itertools.count()

        def fire(**values):
            tokens = [
                one
                for key in sorted(values)
                for one in (values[key] if isinstance(values[key], list) else [values[key]])
            ]
            mixed = hash(tuple(getattr(one, "value", one) for one in tokens)) if has_inputs else next(counter)
            if not has_inputs and mixed == self.length:
                raise StopIteration
            made = {}
            for port, rate in self.rates[name].items():
                batch = [Token(hash((mixed, place))) for place in range(values.get(rate, rate))]
                made[port] = batch[0] if rate == 1 else batch
                with self.lock:
                    self.alive.update(batch)
                    self.peak = max(self.peak, len(self.alive))
            for (actor, control), (low, high) in self.limits.items():
                if actor == name:
                    made[control] = high if self.highest_rates else low + mixed % (high + 1 - low)
            return next(iter(made.values())) if len(made) == 1 else made or mixed

        return fire


@pytest.mark.slow
def test_accepted_random_graphs_run_on_within_their_bound_and_alike_under_any_mapping():
    accepted = [seed for seed in range(150) if not analyse(RandomGraph(seed).graph).findings]
    assert 40 < len(accepted) < 130
    for seed in accepted:
        outputs = []
        for mapping_seed in (None, 1, 2):
            sample = RandomGraph(seed, mapping_seed)
            outputs.append(run(sample.graph, count=ITERATIONS))
            assert [len(values) for values in outputs[-1].values()] == [ITERATIONS] * len(sample.outer), seed
            assert sample.peak <= analyse(sample.graph).max_tokens, seed
        assert outputs[0] == outputs[1] == outputs[2], seed


def test_random_graphs_give_the_same_outputs_whether_their_source_ends_or_the_count_does():
    seeds = range(int(os.environ.get("GRAPH_SEEDS", "100")))
    checked = {seed: Checked(RandomGraph(seed).graph) for seed in seeds}
    # Feedback can leave a graph with no source, and then only a count ends it.
    ending = [
        seed for seed, one in checked.items() if not one.analysis.findings and not all(one.wiring.inputs.values())
    ]
    assert len(ending) > len(seeds) / 5
    for seed in ending:
        counted = run(RandomGraph(seed).graph, count=12)
        assert run(RandomGraph(seed, seed % 2 or None, length=12).graph) == counted, seed


def test_a_closer_does_not_fire_on_leftover_control_tokens():
    graph, fired = Graph(), []
    graph.actor("source", iter(range(12)).__next__)
    graph.actor("gate", lambda x: {"y": x, "on": 0})
    graph.actor("opener", lambda x, on: [x] * on)
    graph.actor("closer", lambda xs: fired.append(xs) or len(fired))
    for source, sink in (("source.x", "gate.x"), ("gate.y", "opener.x"), ("opener.xs", "closer.xs")):
        graph.edge(source, sink)
    graph.control("gate.on", ["opener.xs", "closer.xs"], delay=2)
    assert run(graph) == {"closer": list(range(1, 13))}
    assert len(fired) == 12


def test_random_graphs_that_are_refused_for_deadlock_do_stop():
    samples = [(seed, Checked(RandomGraph(seed, highest_rates=True).graph)) for seed in range(150)]
    stuck = [
        (seed, one) for seed, one in samples if {finding.rule for finding in one.analysis.findings} == {"Deadlock"}
    ]
    assert len(stuck) > 20
    for seed, checked in stuck:
        runtime = GraphRuntime(checked.wiring, lambda *_: None, ITERATIONS)
        runtime.run()
        assert min(actor.ended for actor in runtime.actors.values()) < ITERATIONS, seed


def line(*codes, rate=1, stateless=False):
    graph = Graph()
    for number, code in enumerate(codes):
        graph.actor(f"a{number}", code, stateless=stateless)
        if number:
            graph.edge(f"a{number - 1}.out", f"a{number}.x", rate=rate)
    return graph


def numbers():
    yield from range(12)


def test_a_batch_reaches_its_reader_as_the_same_object():
    batch = np.zeros((24, 3))
    assert run(line(lambda: batch, lambda x: x, lambda x: x is batch, rate=24), count=2) == {"a2": [True, True]}


def test_a_delay_that_is_no_whole_firing_shifts_the_stream():
    graph = Graph()
    graph.actor("a", lambda: np.arange(4))
    graph.actor("b", lambda x: list(map(int, x)))
    graph.edge("a.out", "b.x", rate=4, delay=1, initial=9)
    assert run(graph, count=2) == {"b": [[9, 0, 1, 2], [3, 0, 1, 2]]}


def test_stateless_firings_overlap_and_keep_their_order():
    ended = [threading.Event() for _ in range(12)]

    def odd_ones_first(x):
        assert x % 2 or ended[x + 1].wait(30)
        ended[x].set()
        return x

    graph = line(numbers, odd_ones_first, lambda x: x, stateless=True)
    graph.map("a1", parallel=2)
    assert run(graph) == {"a2": list(range(12))}


@pytest.mark.parametrize(
    ("fire", "message"),
    [
        (lambda x: [1 / (3 - x[0])] * 2, r"a1 failed in firing 3: ZeroDivisionError: .*test_graph_runtime\.py, line"),
        (lambda x: [1], "a1 failed in firing 0: it gave 1 tokens on out, whose rate is 2"),
        (lambda y: y, "a1 failed in firing 0: TypeError: .* unexpected keyword argument 'x'"),
    ],
)
def test_an_error_names_the_actor_and_every_actor_is_finished(fire, message):
    events, threads = [], threading.active_count()

    class Source:
        def initialise(self):
            events.append("initialise")

        def fire(self):
            yield from ([number] * 2 for number in itertools.count())

        def finish(self):
            events.append("finish")

    with pytest.raises(ActorError, match=message) as caught:
        run(line(Source, fire, lambda x: x, rate=2))
    assert (caught.value.actor, events) == ("a1", ["initialise", "finish"])
    assert threading.active_count() <= threads


def test_ctrl_c_ends_the_iterations_under_way(programs, tmp_path):
    endless = ["--set", "actors.signal.args.blocks=1000000000", "--out", "out"]
    process = programs.start("graph", "run", EXAMPLES / "predistortion.toml", *endless)
    until((tmp_path / "out" / "outputs.jsonl").exists)
    assert programs.interrupt(process) == 0
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert set(summary["nodes"]["local"]["firings"].values()) == {summary["outputs"]}


@pytest.fixture
def branchy(tmp_path):
    pytest.importorskip("onnx")
    from tiny_models import save_model

    text = """(float[n,4] x) => (float[n,4] y, float[n,4] b) {
        a = MatMul(x, w) b = Relu(a) c = MatMul(b, w) d = Add(c, a) y = Mul(d, x) }"""
    return save_model(tmp_path / "m.onnx", text, {"w": np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)})


def around(path, tokens, rate=1, **how):
    graph = Graph()
    graph.actor("source", iter(tokens).__next__)
    graph.onnx("net", path, **how)
    graph.actor("sink", lambda y, b: {"y": y, "b": b})
    for source, sink in (("source.x", "net.x"), ("net.y", "sink.y"), ("net.b", "sink.b")):
        graph.edge(source, sink, rate=rate)
    return graph


@pytest.mark.parametrize(
    ("how", "actors"),
    [({}, 1), ({"parts": 2}, 2), ({"parts": "operators"}, 5), ({"parts": "operators", "merge": [(0, 1), (3, 4)]}, 3)],
)
@pytest.mark.parametrize("resident", [False, True])
def test_a_model_gives_its_outputs_however_it_is_taken_apart(branchy, monkeypatch, how, actors, resident):
    """With `resident`, the CPU stands in for a GPU, so tensors pass between parts as ONNX Runtime's own values."""
    tokens = np.random.default_rng(1).normal(size=(3, 2, 4)).astype(np.float32)
    expected = [Session(branchy, Processor(["cpu"])).run({"x": token}) for token in tokens]
    monkeypatch.setattr(sessions, "DEVICES", {"cpu": "cpu"} if resident else {})
    kept, real = [], Session.run_resident
    monkeypatch.setattr(
        Session, "run_resident", lambda self, given, names: kept.extend(names) or real(self, given, names)
    )
    graph = around(branchy, tokens, **how)
    assert len(Checked(graph).contents.actors) == actors + 2
    np.testing.assert_allclose(
        [list(one.values()) for one in run(graph)["sink"]], [list(one.values()) for one in expected], rtol=1e-5
    )
    assert (bool(kept), "y" in kept, "b" in kept) == (resident and actors > 1, False, False)


@pytest.mark.parametrize("parts", [1, 2, "operators"])
@pytest.mark.parametrize("shape", [(3, 4), (3, 1, 4), (3, 2, 4)])
def test_a_batch_is_one_call_whether_or_not_its_tokens_have_a_batch_axis(branchy, shape, parts):
    batch = np.random.default_rng(1).normal(size=shape).astype(np.float32)
    (got,) = run(around(branchy, [list(batch)], rate=3, parts=parts))["sink"]
    expected = Session(branchy, Processor(["cpu"])).run({"x": batch.reshape(-1, 4)})["y"].reshape(shape)
    np.testing.assert_allclose(got["y"], expected, rtol=1e-5)


@pytest.mark.parametrize("parts", [1, 2, "operators"])
def test_a_model_in_parts_is_switched_and_mapped_under_its_own_name(branchy, parts):
    graph = Graph()
    graph.actor("count", iter([2, 0, 4]).__next__)
    graph.actor("open", lambda n: np.ones((n, 4), np.float32))
    graph.onnx("net", branchy, parts=parts)
    graph.actor("close", lambda y, b: len(y) + len(b))
    for source, sink in (("open.x", "net.x"), ("net.y", "close.y"), ("net.b", "close.b")):
        graph.edge(source, sink)
    graph.control("count.n", ["open.x", "net.x", "net.y", "net.b", "close.y", "close.b"], rates=[0, 4])
    graph.map("net", threads=1)
    if parts != 1:
        graph.map("net-0", group="first")
        keys = Checked(graph).contents.mapping_of("net-0")
        assert (keys.threads, keys.group) == (1, "first")
    assert run(graph) == {"close": [4, 0, 8]}


def test_a_source_that_opens_a_switch_ends_like_any_other():
    def source():
        yield from ([1], [2])

    graph = Graph()
    for name, code in {"always": lambda: 1, "source": source, "sink": lambda x: sum(x)}.items():
        graph.actor(name, code)
    graph.edge("source.out", "sink.x")
    graph.control("always.n", ["source.out", "sink.x"])
    assert run(graph) == {"sink": [1, 2]}


def test_the_first_error_is_the_one_that_is_reported():
    class Source:
        fire = finish = staticmethod(lambda: 1 / 0)

    class Sink:
        def initialise(self):
            raise OSError("no disk")

        fire = print

    with pytest.raises(ActorError, match="a1 failed to initialise: OSError: no disk"):
        run(line(Source, Sink))


def test_actors_import_their_neighbours_and_print_beside_the_json(programs, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "neighbour.py").write_text("VALUE = 7")
    (tmp_path / "app" / "a.py").write_text(
        "import neighbour\ndef only():\n    print('hello')\n    return neighbour.VALUE"
    )
    (tmp_path / "app" / "g.toml").write_text('actors.only.python = "a.py:only"')
    done = programs.run("graph", "run", "app/g.toml", "--count", 1, "--json")
    assert (json.loads(done.stdout)["value"], done.stderr.split()[0]) == (7, "hello")


def example(name):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def classify():
    bundle = open_bundle("demo")
    engine = Engine(bundle, Processor(["cpu"]))
    return lambda image, threshold: bundle.manifest.labels[
        engine.infer(engine.prepare(image), [threshold] * 3)[1].label
    ]


def test_detect_then_recognise(classify):
    expected = [f"saw: {classify(image, 0.9)}" for image in example("detect_recognise").camera(40) if image.max() > 50]
    assert 5 < len(expected) < 30
    assert run(load_graph(EXAMPLES / "detect_recognise.toml")) == {"notify": expected}


@pytest.mark.parametrize("moving", [0, 0.05, 1])
def test_the_adaptive_cnn_runs_only_on_frames_that_moved(classify, monkeypatch, moving):
    camera = example("adaptive_cnn").Camera(6, moving)
    camera.initialise()
    frames = np.concatenate(list(camera.fire()))
    expected = [None] + [classify(new, 1) if (new != old).any() else None for old, new in itertools.pairwise(frames)]
    rows, real = [], Session.run
    monkeypatch.setattr(
        Session, "run", lambda self, given: rows.append(len(given[self.inputs[0]])) or real(self, given)
    )
    settings = {"actors.camera.args.batches": 6, "actors.camera.args.moving": moving}
    batches = run(load_graph(EXAMPLES / "adaptive_cnn.toml", settings=settings))["select"]
    assert [label for batch in batches for label in batch] == expected
    assert sorted(rows) == sorted([sum(map(bool, batch)) for batch in batches if any(batch)] * 4)


def test_the_predistortion_filter_matches_a_plain_loop_and_lowers_distortion():
    actors, expected, used = example("predistortion"), [], set()
    update, sent, heard, error_db = actors.Update(), np.zeros(1024), np.zeros(1024), 0
    for wanted in actors.signal(20):
        used.add(samples := actors.configure(error_db))
        sent = actors.predistort(wanted, update.fire(actors.learn(actors.split(sent, heard, samples))))
        heard = actors.amplifier(sent)
        expected.append(error_db := actors.meter(wanted, heard))
    got = [report["error_db"] for report in run(load_graph(EXAMPLES / "predistortion.toml"))["report"]]
    assert got == pytest.approx(expected, abs=0.01)
    assert np.mean(got[10:]) < got[0] - 15
    assert len(used) > 3


def test_a_bundles_graph_gives_the_fleets_answers(programs, tmp_path):
    (save_pictures(tmp_path / "in", 60) / "broken.png").write_text("no picture")
    programs.run(
        "run",
        "mesh3",
        "--inputs",
        "in",
        "--set",
        "policy.adapt=none",
        "--set",
        "policy.deadline_ms=0",
        "--set",
        "policy.codec=raw",
        "--out",
        "fleet",
    )
    lines = programs.run("graph", "run", "demo", "--inputs", "in", "--json").stdout.splitlines()
    fields = ("input", "status", "label", "exit", "confidence")
    fleet, graph = (
        {tuple(map(one.get, fields)) for one in results}
        for results in (results_in(tmp_path / "fleet"), (json.loads(line)["value"] for line in lines))
    )
    assert graph == fleet
    assert {exit for *_, exit, _ in graph} == {None, 0, 1, 2, 3}
