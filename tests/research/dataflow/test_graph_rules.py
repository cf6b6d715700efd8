"""The analyzer: each rule refuses a small graph that breaks it, and the papers' graphs pass."""

from xml.etree import ElementTree

import pytest
from manual import ROOT

from edgenet import InputError
from edgenet.dataflow import Graph, analyse, load_graph
from edgenet.research.dataflow.analysis import Checked

EXAMPLES = ROOT / "examples" / "dataflow"


def graph_of(edges, *controls):
    """An edge is `a.port>b.port` with optional `,key=number`s. A control is its port, its ports, and keywords."""
    graph = Graph()
    ports = [port for edge in edges.split() for port in edge.split(",")[0].split(">")] + [one[0] for one in controls]
    for name in dict.fromkeys(port.split(".")[0] for port in ports):
        graph.actor(name, print)
    for edge in edges.split():
        ends, *keys = edge.split(",")
        graph.edge(*ends.split(">"), **{key: int(value) for key, value in (pair.split("=") for pair in keys)})
    for source, listed, *keys in controls:
        graph.control(source, listed.split(), **(keys[0] if keys else {}))
    return graph


SWITCH = "x.o>a.i a.o>y.i"
ALL = ("q.c", "x.o a.i a.o y.i")
WIDE = {"rates": [0, 3]}

BROKEN = {
    "linked ports differ": ("Linked port control rule", "x y", "x.o>y.i", ("q.c", "x.o"), ("q.d", "y.i")),
    "inner ports differ": ("Linked port control rule", "x a", SWITCH, ("q.c", "x.o y.i"), ("q.d", "a.i a.o")),
    "one late control": ("Balanced delay rule", "x a y", SWITCH, (*ALL, {"delay": {"y": 1}})),
    "nested switch": (
        "Connecting subchain rule",
        "u",
        "x.o>u.s u.o>v.i v.s>y.i",
        ("q.c", "x.o y.i"),
        ("r.c", "u.o v.i"),
    ),
    "shared chain": ("Connecting subchain rule", "a", f"{SWITCH} z.o>a.j", ("q.c", "x.o y.i"), ("r.c", "z.o")),
    "two-sided": ("Single-sided dynamism rule", "a", f"{SWITCH} a.s>k.i", ALL),
    "a way out": ("Encapsulation rule", "a k", f"{SWITCH} a.s>k.i", ("q.c", "x.o y.i")),
    "a way in": ("Encapsulation rule", "a k", f"{SWITCH} k.o>a.j", ("q.c", "x.o y.i")),
    "a static way in": ("Encapsulation rule", "a x", f"{SWITCH} x.s>a.j", ("q.c", "x.o y.i")),
    "never closed": ("Switch subgraph", "x", "x.o>a.i a.o>k.i", ("q.c", "x.o a.i a.o")),
    "a dynamic delay": ("Switch subgraph", "x a", "x.o>a.i,delay=1 a.o>y.i", ALL),
    "two configurers": ("Switch subgraph", "q r", "x.o>y.i x.p>y.j", ("q.c", "x.o y.i"), ("r.d", "x.p y.j")),
    "two closers": ("Switch subgraph", "x", "x.o>y.i x.p>z.i", ("q.c", "x.o y.i x.p z.i")),
    "static in a wide chain": ("Symmetric rates", "x a", SWITCH, ("q.c", "x.o y.i", WIDE)),
    "two rates": ("Symmetric rates", "a", "a.o>b.i,rate=2 a.o>c.i"),
    "a cycle": ("Deadlock", "a b", "a.o>b.i b.o>a.i"),
    "a short delay": ("Deadlock", "a b", "a.o>b.i b.o>a.i,rate=4,delay=3"),
    "a small FIFO": ("Deadlock", "a b", "a.o>b.i,rate=4,capacity=3"),
    "a full FIFO": ("Deadlock", "a b", "a.o>b.i a.p>b.j,delay=2,capacity=2"),
    "a control that waits for its own switch": ("Deadlock", "q y", f"{SWITCH} y.s>q.i", ALL),
    "two edges into a port": ("Structure", "c", "a.o>c.i b.o>c.i"),
    "a misspelt port": ("Structure", "x", SWITCH, ("q.c", "x.out y.i")),
    "an island": ("Structure", "d e", "a.o>b.i b.o>c.i d.o>e.i"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_graph_is_refused_under_its_rule(case):
    rule, actors, *parts = BROKEN[case]
    findings = analyse(graph_of(*parts)).findings
    assert any(one.rule == rule and set(actors.split()) <= set(one.actors) and one.remedy for one in findings), findings


@pytest.mark.parametrize(
    "parts",
    [
        pytest.param((SWITCH, ALL), id="Edge-PRUNE figure 2"),
        pytest.param((SWITCH, ("q.c", "x.o y.i")), id="a static actor that is switched on and off"),
        pytest.param((f"{SWITCH} y.s>q.i", (*ALL, {"delay": 1})), id="a control that follows the last result"),
        pytest.param(
            (
                "poly.1>fir1.i fir1.o>add.1 poly.2>fir2.i fir2.o>add.2 poly.3>fir3.i,rate=3 fir3.o>add.3,rate=3",
                ("conf.c1", "poly.1 fir1.i fir1.o add.1", {"rates": [0, 2]}),
                ("conf.c2", "poly.2 fir2.i fir2.o add.2", WIDE),
            ),
            id="VR-PRUNE figure 2",
        ),
    ],
)
def test_a_valid_graph_passes(parts):
    assert analyse(graph_of(*parts)).findings == []


def test_every_violation_is_reported_at_once():
    graph = graph_of(f"{SWITCH} a.s>k.i y.s>m.i m.o>n.i n.o>m.j", ("q.c", "x.o y.i", {"delay": {"x": 2}}))
    assert {one.rule for one in analyse(graph).findings} == {"Balanced delay rule", "Encapsulation rule", "Deadlock"}


def test_the_bound_counts_each_fifo_and_each_firing():
    analysis = analyse(graph_of("a.o>b.i,rate=4,capacity=10,token_bytes=100 b.o>c.i,delay=1,token_bytes=8"))
    assert (analysis.max_tokens, analysis.max_bytes) == (10 + 4 + 3 + 1, 1400 + 32)


def test_the_introductory_graph_is_cut_only_after_the_camera_and_before_notify():
    path = EXAMPLES / "detect_recognise.toml"
    refusals = {}
    for channel in Checked(load_graph(path)).wiring.channels:
        cut = f"{channel.source} -> {channel.sink}"
        refusals[cut] = [one.problem for one in analyse(load_graph(path, settings={"network.cut": cut})).findings]
    accepted = [cut for cut, problems in refusals.items() if not problems]
    assert accepted == analyse(load_graph(path)).cuts == ["camera.image -> fork.image", "select.label -> notify.label"]
    assert sum("it is no bridge" in problem for problems in refusals.values() for problem in problems) == 7


@pytest.mark.parametrize(
    ("edges", "reason"),
    [
        ("a.o>b.i k.o>b.j", "joins it with the source k"),
        ("a.o>b.i b.o>c.i k.o>c.j k.p>k.i,delay=1", "joins it with the source k"),
        ("a.o>b.i,rate=2", "its rate is 2"),
        ("a.o>b.i,delay=1", "it has a delay"),
        ("a.o>b.i a.p>b.j", "also joined by another edge"),
    ],
)
def test_an_unsafe_cut_is_refused_with_the_reason(edges, reason):
    graph = graph_of(edges)
    graph.distribute(cut="a.o")
    (finding,) = analyse(graph).findings
    assert reason in finding.problem


def test_a_mapping_to_nodes_gives_the_complete_bipartite_network():
    graph = graph_of("a.o>b.i k.o>b.j b.o>c.i c.o>d.i")
    graph.map("c", side="server")
    graph.distribute(devices=3, servers=["east", "west"])
    network = Checked(graph).network
    assert [set(one.actors) for one in network.segments] == [{"a", "k", "b"}, {"c", "d"}]
    assert {(edge.device, edge.server) for edge in network.edges} == {
        (f"device{number}", server) for number in (1, 2, 3) for server in ("east", "west")
    }


@pytest.mark.parametrize(
    ("sides", "network", "expected"),
    [
        ({"b": "server", "d": "Device"}, {}, "device:a server:bc device:d"),
        ({}, {"cut": ["a", "c"]}, "device:a server:bc device:d"),
        ({}, {"cut": ["c", "a", "b"], "tiers": {"cloud": 1}}, "device:a server:b cloud:c device:d"),
        ({"b": "gate", "c": "server", "d": "gate"}, {"tiers": {"gate": 2}}, "device:a gate:b server:c gate:d"),
        ({"b": "clowd"}, {"tiers": {"cloud": 1}}, "Did you mean cloud"),
        ({"b": "server"}, {"tiers": {"cloud": 1}}, "nothing runs on the tier cloud"),
        ({"a": "server"}, {}, "nothing is on the device"),
        ({"a": "server", "c": "device"}, {}, "puts a on the other side"),
    ],
)
def test_several_cuts_make_segments_on_tiers(sides, network, expected):
    graph = graph_of("a.o>b.i b.o>c.i c.o>d.i")
    graph.distribute(**network)
    for name, side in sides.items():
        graph.map(name, side=side)
    checked = Checked(graph)
    found = checked.analysis.findings or [f"{one.tier}:{''.join(one.actors)}" for one in checked.network.segments]
    assert expected in " ".join(map(str, found))


def test_an_answer_cannot_be_joined_with_what_stayed_on_the_device():
    graph = graph_of("a.o>b.i b.o>c.i a.p>c.j")
    graph.map("b", side="server")
    graph.map("c", side="device")
    assert "a loss would put the two ways out of step" in analyse(graph).findings[0].problem


def test_a_bundles_bridges_are_its_stage_boundaries():
    analysis = analyse(load_graph("demo"))
    assert analysis.findings == []
    assert [cut.split(".")[0] for cut in analysis.cuts] == ["camera", "select0", "select1", "select2", "select3"]


def test_check_lists_findings_and_draws_a_refused_graph(programs, tmp_path):
    (tmp_path / "g.toml").write_text("""
        edges = [{from = "a.<b>", to = "b.i"}, {from = "b.o", to = "a.i"}]
        actors = {a.python = "gone.py:a", b.python = "math:sqrt"}
    """)
    lines = programs.run("check", "g.toml", "--draw", "g.svg", status=2).stderr.splitlines()
    assert [line.split(": ")[1] for line in lines] == ["Deadlock", "Actor"]
    assert {"a", "b", "<b>"} <= {element.text for element in ElementTree.parse(tmp_path / "g.svg").iter()}
    assert "bytes" in programs.run("check", EXAMPLES / "predistortion.toml").stdout


def test_a_fleet_that_is_not_there_is_a_finding():
    graph = graph_of("a.o>b.i")
    graph.fleet("f", "nowhere.toml")
    graph.edge("a.o", "f.picture")
    assert "neither a file nor a built-in topology" in analyse(graph).findings[0].problem


def test_a_wrong_key_is_named():
    with pytest.raises(InputError, match=r"dealy is not a known key\. Did you mean delay"):
        Graph().edge("a.o", "b.i", dealy=1)
    with pytest.raises(InputError, match=r"network\.send is .* but must be"):
        load_graph("demo", settings={"network.send": "both"})
