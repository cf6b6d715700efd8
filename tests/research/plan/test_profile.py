"""From a fleet to a profile, a plan and a run, on a real broker."""

import json
import shutil
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from manual import ROOT
from msgspec.structs import replace
from programs import results_in
from tiny_models import save_colour_model

from edgenet.build.backbones.survey import survey
from edgenet.build.split import PictureOptions, PlainModel
from edgenet.errors import EdgenetError, InputError
from edgenet.fabric.topology.load import load_topology
from edgenet.fabric.wire.measuring import Conditions
from edgenet.model.engine.operators import operator_ms
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.stages import Engine
from edgenet.research.plan import queues
from edgenet.research.plan.costs import Costs
from edgenet.research.plan.plans import Planning, Wishes
from edgenet.research.plan.profile import Calibration, read_profile, write_profile
from edgenet.research.plan.profiling import profiler as profiling
from edgenet.research.plan.profiling.calibration_layers import made_up_layers, specimen_of
from edgenet.research.plan.profiling.forest import Forest
from edgenet.research.plan.profiling.layers import Layer, LayerKind, layers_of
from edgenet.research.plan.search import explorer

TIERS = ROOT / "examples" / "planning" / "tiers.toml"


@pytest.mark.slow
def test_three_emulated_tiers_are_measured_and_their_plan_runs(programs):
    folder = programs.folder
    shutil.copy(TIERS, folder)
    programs.run("profile", "tiers.toml", "--out", "measured/profile.json")
    profile = read_profile(folder / "measured" / "profile.json")
    totals = {node: sum(block.ms[node] for block in profile.blocks) for node in profile.hosts}
    # Each first block has the decoding of the picture on top, which is not slowed.
    later = {node: total - profile.blocks[0].ms[node] for node, total in totals.items()}
    assert later == pytest.approx(
        {"pi": 40 * later["server"], "gateway": 16 * later["server"], "server": later["server"]}, rel=1e-3
    )
    assert all(0 < totals[node] - ms < 5 for node, ms in {"pi": 400, "gateway": 160, "server": 10}.items())
    assert min(profile.links, key=lambda link: link.mbit).a == "server"
    assert (profile.made_from.mode, profile.share_inputs) == ("emulated", False)
    plan = json.loads(programs.run("plan", "measured/profile.json", "--out", "plan", "--json").stdout)
    assert plan["placement"][0] == "pi" != plan["placement"][-1]
    assert not plan["prediction_only"]
    assert "The plan" in "".join(ElementTree.parse(folder / "plan" / "plan.svg").getroot().itertext())
    (folder / "plan").rename(folder / "moved")
    programs.run("run", "moved/topology.toml", "--count", 4, "--set", "policy.deadline_ms=0", "--out", "out")
    assert [(one["status"], one["path"]) for one in results_in(folder / "out")] == [("ok", plan["placement"])] * 4

    programs.run("plan", "measured/profile.json", "--out", "plan", "--memory", "server=0.001", "--share-inputs")
    topology, _ = load_topology(folder / "plan" / "topology.toml")
    assert (topology.nodes, topology.policy.placement) == (["pi", "gateway"], ["gateway"] * 4)
    assert topology.policy.share_inputs
    (folder / "mine").mkdir()
    (folder / "mine" / "topology.toml").write_text("mine")
    assert "no plan wrote" in programs.run("plan", "measured/profile.json", "--out", "mine", status=2).stderr


@pytest.mark.slow
def test_running_agents_are_measured_and_the_explorer_runs_every_bridge(programs, fleet):
    save_colour_model(programs.folder / "net.onnx")
    cuts = json.loads(programs.run("model", "split", "net.onnx", "--bridges", "--out", "net", "--json").stdout)["cuts"]
    assert [cut["after"] for cut in cuts] == ["Identity", *["Relu"] * 6, "Flatten"]
    fleet.write('model = "net"\npolicy.share_inputs = true\n[nodes.pi]\nrole = "source"\n[nodes.server]\n')
    fleet.start("pi")
    assert "No agent is running for server" in programs.run("profile", fleet.file, status=1).stderr
    fleet.start("server")
    assert fleet.ask("profile")["made_from"]["mode"] == "real"
    words = ("plan", "profile.json", "--method", "explorer", "--count", 2, "--out", "plan", "--json")
    plan = json.loads(programs.run(*words).stdout)
    assert sorted(point["cut"] for point in plan["points"]) == list(range(len(cuts) + 2))
    assert all(
        point["measured_ms"] >= plan["points"][0]["measured_ms"] > 0 < point["predicted_ms"] for point in plan["points"]
    )
    assert plan["placement"].count("pi") == plan["points"][0]["cut"]
    assert "measured" in (programs.folder / "plan" / "cuts.svg").read_text()


def by_hand(folder, model, ms, size, **more):
    """Two boards behind a broker."""
    blocks = [{"name": f"b{at}", "output_bytes": size, "ms": {"pi": pi, "box": box}} for at, (pi, box) in enumerate(ms)]
    links = [{"a": node, "b": "_broker", "mbit": 100} for node in ("pi", "box")]
    profile = {
        "format": 1,
        "source": "pi",
        "input_bytes": size,
        "blocks": blocks,
        "links": links,
        "share_inputs": False,
    }
    (folder / "fleet.toml").write_text(
        f'model = "{model}"\npolicy.threshold = 1\n[nodes]\npi.role = "source"\nbox = {{}}'
    )
    made_from = {"model": model, "topology": "fleet.toml"}
    (path := folder / "profile.json").write_text(json.dumps(profile | {"made_from": made_from} | more))
    return path


def test_a_plan_for_a_rate_spreads_what_would_queue(tmp_path, monkeypatch):
    monkeypatch.setattr(queues, "INPUTS", 150)
    path = by_hand(tmp_path, "demo", [(30, 40)] * 4, 10_000)
    assert Planning(path, Wishes()).plan.placement == ["pi"] * 4
    planning = Planning(path, Wishes(rate=8))
    best, *others = planning.plan.trials
    assert planning.plan.placement == best.placement != ["pi"] * 4
    assert best.missed <= 0.01
    assert next(one for one in others if one.placement == ["pi"] * 4).loss > 0.03
    assert not planning.plan.optimal
    planning.write(tmp_path / "plan")
    assert load_topology(tmp_path / "plan" / "topology.toml")[0].deadline_ms == best.deadline_ms
    with pytest.raises(InputError, match="names no bundle"):
        Planning(TIERS.with_name("by-hand.json"), Wishes(rate=8))


def test_blocks_that_share_a_node_become_one_stage(tmp_path):
    splitter = PlainModel(save_colour_model(tmp_path / "net.onnx"), PictureOptions(), [], None)
    whole = splitter.write(splitter.bridges(), tmp_path / "net")
    path = by_hand(tmp_path, "net", [(1, 50)] * 4 + [(50, 1)] * 5, 100)
    planning = Planning(path, Wishes())
    planning.write(tmp_path / "plan")
    topology, merged = load_topology(tmp_path / "plan" / "topology.toml")
    assert (len(planning.plan.placement), topology.policy.placement) == (9, ["pi", "box"])
    answers = []
    for engine in (Engine(one, Processor(["cpu"])) for one in (whole, merged)):
        tensors = engine.examples[0]
        for stage in range(len(engine.manifest.stages)):
            tensors, _ = engine.run(stage, tensors)
        answers.append(tensors)
    assert answers[0].keys() == answers[1].keys()
    assert all(np.allclose(answers[0][name], answers[1][name], atol=1e-5) for name in answers[0])


def test_the_explorer_spaces_inputs_anew_if_they_waited_for_each_other(monkeypatch):
    gaps = []

    def run(costs, subject, placement, count, gap_ms, broker):
        gaps.append(gap_ms)
        ms = 200 if gap_ms > 200 else 400
        return SimpleNamespace(
            ok=2, unknown=0, exits=[0, 0, 2], stages_run={"pi": 6}, latency_ms=SimpleNamespace(mean=ms, max=ms)
        )

    monkeypatch.setattr(explorer, "_run", run)
    profile = read_profile(TIERS.with_name("by-hand.json"))
    costs = Costs(replace(profile, blocks=[replace(block, ms={"pi": 10}) for block in profile.blocks]))
    assert explorer.try_out(costs, None, [0, 0, 0], 2) == (30, 200)
    assert gaps == [65, 600]


@pytest.mark.slow
def test_a_calibration_predicts_a_model_that_never_ran_there(programs, monkeypatch):
    monkeypatch.setattr(profiling, "LAYERS", 25)
    calibrated = profiling.Profiling("single", [], None, None, programs.folder).measure(calibrates=True)
    assert calibrated.blocks[0].reach == 1 > calibrated.blocks[1].reach > calibrated.blocks[3].reach
    assert len(calibrated.calibration["cam1"].rows) == 25
    write_profile(calibrated, programs.folder / "fleet.json")
    assert read_profile(programs.folder / "fleet.json") == calibrated
    programs.run("model", "split", save_colour_model(programs.folder / "net.onnx"), "--stages", 2, "--out", "net")
    programs.run("profile", "single", "--set", "model=net", "--predict", "fleet.json")
    predicted = read_profile(programs.folder / "profile.json")
    assert (predicted.made_from.mode, predicted.links) == ("predicted", calibrated.links)
    assert [block.ms["cam1"] > 0 for block in predicted.blocks] == [True, True]
    assert (
        "has no calibration"
        in programs.run("profile", "single", "--predict", "profile.json", "--out", "x.json", status=2).stderr
    )
    with pytest.raises(InputError, match=r"another fleet.*has no cam1"):
        profiling.Profiling(str(TIERS), [], None, None, programs.folder).predict(programs.folder / "fleet.json")


def test_a_node_that_fails_in_any_way_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("edgenet.agent.control.measuring.Measuring._stages", lambda *_: (tmp_path / "gone").read_text())
    with pytest.raises(EdgenetError, match="cam1 could not be measured: FileNotFoundError"):
        profiling.Profiling("single", [], None, None, tmp_path).measure(calibrates=False)


def test_the_forest_learns_shapes_and_the_boards_state():
    def true_ms(layer, mhz):
        return (layer.steps * (4 if layer.kind == LayerKind.DEPTHWISE else 1) + 20 * layer.values + 1e5) / mhz / 1e4

    layers = made_up_layers(700)
    rows = [[*one, mhz, 900, 0, true_ms(one, mhz)] for one, mhz in zip(layers[:600], [600, 1500] * 300, strict=True)]
    for mhz in (600, 1500):
        predicted = Forest("pi", Calibration(rows=rows, now=Conditions(mhz=mhz, free_mb=900))).ms(layers[600:])
        assert np.median(np.abs(predicted / [true_ms(one, mhz) for one in layers[600:]] - 1)) < 0.1


@pytest.mark.parametrize("kind", LayerKind)
def test_a_specimen_is_the_layer_that_it_stands_for(kind):
    layer = min(
        (
            one
            for one in made_up_layers(300)
            if (one.kind == kind and one.side % 2 == 0) or one.kind == kind == LayerKind.PRODUCT
        ),
        key=lambda one: one.values,
    )
    specimen = specimen_of(layer)
    tensors = dict.fromkeys("xy"[: 1 + (kind == LayerKind.PAIR)], np.ones(specimen.shape, np.float32))
    assert [one.layer for one in layers_of(*survey(onnx.load_from_string(specimen.model), tensors))] == [layer]
    assert len(operator_ms(specimen.model, tensors, 1, 2)) == 1


def test_activations_count_as_part_of_their_convolution(tmp_path):
    model = onnx.load(save_colour_model(tmp_path / "net.onnx"))
    found = layers_of(*survey(model, {"x": np.ones((1, 3, 16, 16), np.float32)}))
    assert [one.layer for one in found] == [
        *(Layer(LayerKind.CONVOLUTION, taken, 16, 16, 3) for taken in (3, 16, 16, 16, 16, 16)),
        Layer(LayerKind.GLOBAL_POOL, 16, 16, 16),
        Layer(LayerKind.PRODUCT, 16, 3, 1),
    ]
