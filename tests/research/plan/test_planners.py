"""The cost model and the searches on it, against brute force and the papers' figures."""

import copy
import ctypes
import itertools
import json
import math
import random
from collections import Counter

import msgspec
import networkx as nx
import pytest
from manual import ROOT

from edgenet.errors import InputError
from edgenet.fabric.topology.load import load_topology
from edgenet.research.plan.costs import Costs
from edgenet.research.plan.plans import Planning, Wishes
from edgenet.research.plan.profile import Profile
from edgenet.research.plan.search import ants, programme

BY_HAND = ROOT / "examples" / "planning" / "by-hand.json"
SMALLEST = {
    "format": 1,
    "source": "pi",
    "input_bytes": 150528,
    "blocks": [{"name": "b0", "output_bytes": 802816, "ms": {"pi": 21.0, "server": 1.1}}],
    "links": [{"a": "pi", "b": "server", "mbit": 100, "delay_ms": 0}],
}


@pytest.fixture
def plan(tmp_path):
    def make(profile, **wishes):
        (path := tmp_path / "profile.json").write_text(profile if isinstance(profile, str) else json.dumps(profile))
        return Planning(path, Wishes(**wishes)).plan

    return make


def tiers(**changes):
    return json.loads(BY_HAND.read_text()) | changes


def made_up(seed):
    """Up to four nodes that compute and two that only relay, with exits, codecs, gaps and perhaps a sink."""
    chance = random.Random(seed)
    hosts = [f"n{number}" for number in range(chance.randint(2, 4))]
    nodes = hosts + [f"hub{number}" for number in range(chance.randint(0, 2))]
    order = chance.sample(nodes, len(nodes))
    pairs = {frozenset((node, chance.choice(order[:at]))) for at, node in enumerate(order) if at}
    pairs |= {frozenset(chance.sample(nodes, 2)) for _ in range(chance.randint(0, 4))}
    blocks, reach = [], 1.0
    for number in range(chance.randint(1, 5)):
        times = {host: chance.uniform(0, 60) if host == "n0" or chance.random() < 0.9 else None for host in hosts}
        block = {"name": f"b{number}", "output_bytes": round(10 ** chance.uniform(2, 5.5)), "ms": times, "reach": reach}
        codecs = {key: {host: chance.uniform(0, 3) for host in hosts} for key in ("pack_ms", "unpack_ms")}
        blocks.append(block | codecs | {"memory_mb": chance.randint(1, 9)})
        reach *= chance.choice((1, 1, 0.4))
    links = [
        {"a": a, "b": b, "mbit": 10 ** chance.uniform(0.5, 2.5), "delay_ms": chance.uniform(0, 6)}
        for a, b in sorted(map(sorted, pairs))
    ]
    sink = chance.choice(["n0", *nodes])
    return {"format": 1, "source": "n0", "sink": sink, "input_bytes": 1e5, "blocks": blocks, "links": links}


def by_hand(profile, placement):
    """The latency, and the busiest node's or link's time, worked out apart from the product."""
    graph, busy, blocks = nx.Graph(), Counter(), profile["blocks"]
    graph.add_edges_from((link["a"], link["b"], link) for link in profile["links"])

    def send(start, end, size, share):
        ms, way = nx.single_source_dijkstra(
            graph, start, end, weight=lambda *e: e[2]["delay_ms"] + size * 8e-3 / e[2]["mbit"]
        )
        busy.update({pair: share * size * 8e-3 / graph.edges[pair]["mbit"] for pair in itertools.pairwise(way)})
        return share * ms

    total, before, size = 0, profile["source"], profile["input_bytes"]
    for block, node, onward in zip(blocks, placement, [*(one["reach"] for one in blocks[1:]), 0], strict=True):
        if block["ms"][node] is None:
            return math.inf, math.inf
        work = [(node, block["ms"][node])]
        work += [(before, block["pack_ms"][before]), (node, block["unpack_ms"][node])] * (node != before)
        for where, ms in work:
            busy[where] += block["reach"] * ms
            total += block["reach"] * ms
        total += send(before, node, size, block["reach"])
        total += send(node, profile["sink"], blocks[-1]["output_bytes"], block["reach"] - onward)
        before, size = node, block["output_bytes"]
    return total, max(busy.values())


def every_placement(profile):
    blocks = profile["blocks"]
    for placement in itertools.product(blocks[0]["ms"], repeat=len(blocks)):
        held = Counter()
        for block, node in zip(blocks, placement, strict=True):
            held[node] += block["memory_mb"]
        fits = all(held[node] <= most for node, most in profile.get("memory_mb", {}).items())
        if fits and (profile.get("share_inputs", True) or placement[0] == profile["source"]):
            yield by_hand(profile, placement)


@pytest.mark.parametrize("seeds", [range(first, first + 20) for first in range(0, 100, 20)])
def test_exact_equals_brute_force(plan, seeds):
    for seed in seeds:
        profile = made_up(seed) | {"share_inputs": seed % 3 > 0}
        found = plan(profile)
        assert found.optimal
        assert found.latency_ms == pytest.approx(min(every_placement(profile))[0]), seed
        assert (found.latency_ms, 1000 / found.throughput_per_s) == pytest.approx(by_hand(profile, found.placement))


@pytest.mark.parametrize("objective", ["latency", "throughput"])
def test_exact_equals_brute_force_under_memory_limits(plan, objective):
    refused = 0
    for seed in range(30):
        profile = made_up(seed)
        profile["memory_mb"] = dict.fromkeys(profile["blocks"][0]["ms"], 8 + seed % 9)
        best = min((one[objective == "throughput"] for one in every_placement(profile)), default=math.inf)
        if best == math.inf:
            refused += 1
            with pytest.raises(InputError, match="memory"):
                plan(profile, objective=objective)
        else:
            found = plan(profile, objective=objective)
            assert found.optimal
            assert (found.latency_ms if objective == "latency" else 1000 / found.throughput_per_s) == pytest.approx(
                best, 1e-4
            )
    assert 0 < refused < 15


def test_throughput_is_best_beside_huge_and_tiny_times(plan):
    for seed in range(40):
        profile, chance = made_up(seed), random.Random(seed)
        for block in profile["blocks"]:
            block["ms"] = {node: chance.choice((0, 1e-6, 1, 1e3, 1e9)) for node in block["ms"]}
            block["output_bytes"] *= chance.choice((1, 1e6))
        for link in profile["links"]:
            link["mbit"] *= chance.choice((1e-3, 1, 1e6))
        found = plan(profile, objective="throughput")
        best_ms = min(period_ms for _, period_ms in every_placement(profile))
        assert by_hand(profile, found.placement)[1] == pytest.approx(best_ms, rel=1e-3, abs=1e-9), seed


def test_the_solvers_own_notes_stay_out_of_the_output(plan, monkeypatch, capfd):
    solve, library = programme.milp, ctypes.CDLL(None)
    monkeypatch.setattr(programme, "milp", lambda *words, **keys: library.puts(b"a note") and solve(*words, **keys))
    assert plan(tiers(), objective="throughput").optimal
    library.fflush(None)
    assert not capfd.readouterr().out


def test_the_smallest_profile(programs):
    (programs.folder / "p.json").write_text(json.dumps(SMALLEST))
    for method in ("exact", "neurosurgeon", "oega"):
        found = json.loads(programs.run("plan", "p.json", "--method", method, "--json", "--out", "out").stdout)
        expected = (["server"], 12.04224 + 1.1 + 64.22528) if method == "neurosurgeon" else (["pi"], 21)
        assert (found["placement"], found["latency_ms"]) == (expected[0], pytest.approx(expected[1]))
        assert found["prediction_only"]
        assert found["optimal"] == (method == "exact")
    assert {path.name for path in (programs.folder / "out").iterdir()} == {"plan.json", "plan.svg", "reason.txt"}


def test_a_broker_that_forwards_pieces_overlaps_its_two_links(plan):
    links = [{"a": "pi", "b": "hub", "mbit": 8}, {"a": "hub", "b": "server", "mbit": 80}]
    blocks = [{"name": "b", "output_bytes": 0, "ms": {"pi": None, "server": 0}}]
    profile = SMALLEST | {"links": links, "blocks": blocks, "input_bytes": 1e6}
    assert plan(profile).latency_ms == pytest.approx(1000 + 100)
    assert plan(profile | {"chunk_bytes": 1e5}).latency_ms == pytest.approx(1000 + 10)
    assert plan(profile | {"chunk_bytes": 2e6}).latency_ms == pytest.approx(1000 + 100)
    assert plan(profile | {"chunk_bytes": 1e5}).bottleneck == "the link from pi to hub"


# Tables V and VI of Edge-PRUNE: for each partition point, the client's and the server's sum, and the transfer.
VEHICLES = (
    "1.9 21.7 25.8 29.1 65.0 67.4 68.3 68.9 69.1 69.5 69.8 75.2 75.5 75.7 75.9 76.0",
    "3.7 2.6 2.0 1.6 0.6 0.5 0.4 0.4 0.4 0.4 0.3 0 0 0 0 0",
    "11.1 118 118 29.5 29.5 29.5 7.4 7.4 7.4 7.4 7.4 0 0 0 0 0",
)
LOCALISATION = (
    "1.6 2.9 3.7 4.3 11.8 12.6 13.2 18.2 19.0 19.6 29.1 30.3 31.3 50.3 51.5 52.5 55.5 56.1 56.5 89.5 89.8 90.0 "
    "90.2 90.4 90.6 90.7",
    "15.2 14.9 14.7 14.6 14.3 14.1 14.0 13.6 13.5 13.4 12.7 12.5 12.3 11.4 11.2 11.1 10.9 "
    "9.3 9.2 7.6 3.2 3.2 3.2 3.2 0 0",
    f"1.6 {'26.2 ' * 9}{'52.4 ' * 6}{'13.1 ' * 3}{'0.1 ' * 7}",
)


@pytest.mark.parametrize(
    ("table", "expected"), [(VEHICLES, [(1, 16.7), (4, 60.2)]), (LOCALISATION, [(1, 18.4), (2, 44.0)])]
)
def test_neurosurgeon_picks_the_papers_best_and_second_best(plan, table, expected):
    client, server, transfer = ([float(word) for word in row.split()] for row in table)
    blocks = [
        {
            "name": f"layer{at + 1}",
            "output_bytes": 12_500 * transfer[at],
            "ms": {"pi": client[at] - [0, *client][at], "server": server[at - 1] - server[at] if at else None},
        }
        for at in range(len(client))
    ]
    found = plan(SMALLEST | {"blocks": blocks}, method="neurosurgeon")
    assert [(point.cut, round(point.cost_ms, 1)) for point in found.points[:2]] == expected
    assert found.placement == ["pi", *["server"] * (len(blocks) - 1)]


def test_oega_finds_the_cuts_of_three_tiers_and_keeps_the_constraints(plan):
    assert plan(tiers()).placement == ["pi", "gateway", "server"]
    found = plan(tiers(), method="oega")
    assert (found.placement, found.path) == (["pi", "gateway", "server"],) * 2
    assert found == plan(tiers(), method="oega")
    profile = tiers(blocks=[block | {"memory_mb": 10} for block in tiers()["blocks"]])
    for wishes in ({"memory": ["server=5"]}, {"objective": "throughput"}, {"share_inputs": False}):
        assert plan(profile, method="oega", **wishes).placement == plan(profile, **wishes).placement


def test_ants_take_a_long_wide_way_before_a_short_thin_one():
    wide = [("pi", "a"), ("a", "b"), ("b", "server"), ("a", "dead-end")]
    links = [{"a": a, "b": b, "mbit": 100} for a, b in wide] + [{"a": "pi", "b": "server", "mbit": 30}]
    routes = Costs(msgspec.convert(SMALLEST | {"links": links}, Profile)).routes
    path = ants.colony_path(routes, 0, 1, random.Random(0))
    assert [routes.names[node] for node in path] == ["pi", "a", "b", "server"]


def edited(change):
    profile = copy.deepcopy(tiers())
    change(profile)
    return profile


@pytest.mark.parametrize(
    ("profile", "wishes", "words"),
    [
        (tiers(links=[], sink="server"), {}, "disconnected: no links lead from pi to the sink"),
        (
            edited(lambda p: (p["links"].pop(), p["blocks"][1].update(ms={"server": 1}))),
            {},
            "body has times only on.*server",
        ),
        (edited(lambda p: p["blocks"][1]["ms"].clear()), {}, "body has no time on any node"),
        (
            edited(lambda p: p["blocks"][0]["ms"].pop("pi")),
            {"share_inputs": False},
            "stem must run on pi to keep inputs",
        ),
        (tiers(), {"memory": ["pi=5"]}, "no memory_mb for stem, body, head"),
        (tiers(), {"memory": ["pie=5"]}, "Did you mean pi"),
        (tiers(), {"memory": ["pi=5GB"]}, "megabytes as a number"),
        (tiers(), {"method": "oega", "server": "sever"}, "Did you mean server"),
        (tiers(links=[]), {"method": "neurosurgeon"}, "needs a node that computes besides pi"),
        (tiers(), {"method": "explorer"}, "names no bundle"),
        (tiers(sink="clod"), {}, 'sink names "clod"'),
        (tiers(source="Pi"), {}, 'both "Pi" and "pi"'),
        (tiers(source="pi\x1b[2J"), {}, "holds a control character"),
        (edited(lambda p: p["blocks"][0].update(name=" ")), {}, "is empty"),
        (SMALLEST, {"method": "oega", "share_inputs": False}, "constraints let none run a block"),
        (tiers(source="pi."), {}, 'source is "pi.".*Did you mean pi'),
        (tiers(format=2), {}, "format 2.*Upgrade"),
        (tiers(blocks=[]), {}, "has 0 blocks"),
        (tiers(input_byte=5), {}, "Did you mean input_bytes"),
        (edited(lambda p: p["links"][0].update(mbit=0)), {}, r"links\[0\].mbit is 0"),
        (edited(lambda p: p["links"].append(p["links"][0])), {}, "given twice"),
        (edited(lambda p: p["blocks"][2]["ms"].update(pi=-1)), {}, r"blocks\[2\].ms.pi is -1"),
        (edited(lambda p: (p["blocks"][1].update(reach=0.2), p["blocks"][2].update(reach=0.5))), {}, "only 0.2"),
        ('{"format": 1,\n"source": "pi",\n}', {}, "not a JSON object in line"),
    ],
)
def test_what_cannot_be_planned_is_explained(plan, profile, wishes, words):
    with pytest.raises(InputError, match=words):
        plan(profile, **wishes)


def test_what_is_planned_around_is_said(plan):
    found = plan(edited(lambda p: p["links"].pop()))
    assert "server" not in found.placement
    assert "no links lead from pi to server" in found.warnings[0]
    assert "server has no time for head" in plan(edited(lambda p: p["blocks"][2]["ms"].pop("server"))).warnings[0]
    assert not plan(edited(lambda p: p["blocks"][2]["ms"].update(server=None))).warnings
    assert (
        "server"
        not in plan(
            tiers(source="island", links=[]) | {"blocks": [{"name": "b", "output_bytes": 1, "ms": {"island": 1}}]}
        ).placement
    )


def test_a_search_that_is_too_large_or_unproven_says_so(plan, monkeypatch):
    solve = programme.milp

    def stopped_early(*arguments, **keys):
        (result := solve(*arguments, **keys)).update(status=1, mip_gap=0.031)
        return result

    monkeypatch.setattr(programme, "milp", stopped_early)
    found = plan(tiers(), objective="throughput")
    assert not found.optimal
    assert "up to 3.1% better" in " ".join(found.reason)
    monkeypatch.setattr(programme, "MAX_MOVES", 10)
    with pytest.raises(InputError, match="--method oega"):
        plan(tiers(), objective="throughput")


def test_a_profile_as_people_type_it_gives_the_same_plan(plan):
    text = "\ufeff" + BY_HAND.read_text().replace("\n", "\r\n").replace('"mbit"', '"Mbit"').replace("21.0", '"21"')
    assert plan(text.replace("delay_ms", "delay-ms").replace('"format"', '"Format"')) == plan(tiers())


def test_only_what_one_broker_can_carry_is_more_than_a_prediction(plan):
    found = plan(profile := of_the_demo())
    assert not found.prediction_only
    assert found.reason[-1] == "The broker must run on gateway."
    assert "not to server" in plan(profile | {"sink": "server"}).reason[-1]
    shortcut = {"a": "server", "b": "pi", "mbit": 0.1}
    assert "one broker" in plan(profile | {"links": [*profile["links"], shortcut]}).reason[-1]


def of_the_demo(**made_from):
    blocks = [*tiers()["blocks"], {"name": "exit", "output_bytes": 40, "ms": {"pi": 9, "gateway": 3, "server": 1}}]
    return tiers(blocks=blocks, made_from={"model": "demo"} | made_from)


NODES = '[nodes.gateway]\n[nodes.server]\n[nodes.pi]\nrole = "source"\n'


@pytest.mark.parametrize(
    ("profile", "words"),
    [
        (tiers(made_from={"model": "demo"}), "4 stages, not 3 blocks"),
        (of_the_demo(model="gone"), "gone"),
        (of_the_demo(model_id="0123"), "not the model that was measured"),
        (of_the_demo(codec="zip"), "policy.codec"),
        (of_the_demo(topology="mesh3"), "no source pi"),
        (json.dumps(of_the_demo()).replace("gateway", "the gateway"), "the gateway"),
    ],
)
def test_a_plan_that_no_topology_can_hold_is_a_prediction(plan, profile, words):
    found = plan(profile)
    assert found.prediction_only
    assert words in found.reason[-1]


def test_inputs_that_are_kept_local_stay_so_in_the_topology(plan, tmp_path):
    (tmp_path / "yard.toml").write_text("policy.share_inputs = true\n" + NODES)
    profile = of_the_demo(topology="yard.toml")
    assert not plan(profile).prediction_only
    for shares in (None, False):
        Planning(tmp_path / "profile.json", Wishes(share_inputs=shares)).write(tmp_path / "out")
        assert load_topology(tmp_path / "out" / "topology.toml")[0].policy.share_inputs == (shares is None)
    profile["blocks"][0]["carries_input"] = True
    assert "cannot promise" in plan(profile, share_inputs=False).reason[-1]


def test_a_short_deadline_and_files_left_behind_are_pointed_out(plan, tmp_path):
    (tmp_path / "yard.toml").write_text(f'policy.deadline_ms = 20\n{NODES}streams.door.url = "door.mp4"\n')
    (tmp_path / "door.mp4").touch()
    deadline, files = plan(of_the_demo(topology="yard.toml")).warnings
    assert "deadline_ms is 20" in deadline
    assert "needs door.mp4" in files


@pytest.mark.parametrize(("objective", "slack"), [("latency", 2), ("throughput", 5)])
def test_the_deadline_leaves_room_for_queues(plan, tmp_path, objective, slack):
    profile = of_the_demo()
    profile["blocks"][0]["ms"] = {"pi": 1000}
    found = plan(profile, objective=objective)
    Planning(tmp_path / "profile.json", Wishes(objective=objective)).write(tmp_path)
    assert load_topology(tmp_path / "topology.toml")[0].deadline_ms == math.ceil(slack * found.latency_ms)


@pytest.mark.parametrize("name", ["plan.json", "reason.txt", "cuts.svg", "topology.toml"])
def test_a_plan_replaces_only_what_a_plan_wrote(plan, tmp_path, name):
    plan(tiers())
    planning, out = Planning(tmp_path / "profile.json", Wishes()), tmp_path / "out"
    out.mkdir()
    for _ in range(2 * (name == "topology.toml")):
        planning.write(out)
    (out / name).write_text("mine")
    with pytest.raises(InputError, match=f"a {name} that no plan wrote"):
        planning.write(out)
    assert (out / name).read_text() == "mine"


def test_names_are_printed_whatever_the_locale(programs):
    (programs.folder / "p.json").write_text(json.dumps(SMALLEST).replace('"pi"', '"caf\\u00e9"'))
    process = programs.start("plan", "p.json", env={"PYTHONIOENCODING": "ascii"})
    assert process.wait() == 0
    assert "café" in process.said()
