"""What `edgenet check` says of a graph."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from edgenet.errors import InputError, names
from edgenet.formats.tomlfile import refuse
from edgenet.ops.check.explanation import SHOWN, Explanation
from edgenet.research.dataflow.analysis import Checked
from edgenet.research.dataflow.drawing import draw
from edgenet.research.dataflow.files import read_graph

MAX_SHOWN = 40


def explain_graph(name: str, settings: Sequence[str], drawing: Path | None) -> Explanation:
    """Draws even a graph that is refused, as long as the names in the graph are valid."""
    if drawing and drawing.suffix.lower() != ".svg":
        raise InputError(f"--draw {drawing}: the drawing is SVG, so its name must end in .svg.")
    checked = Checked(read_graph(name, settings))
    analysis, network = checked.analysis, checked.network
    if drawing and checked.wiring:
        faulty = {actor for finding in analysis.findings for actor in finding.actors}
        drawing.write_text(draw(checked.wiring, faulty, set(analysis.cuts)), encoding="utf-8")
    refuse(name, list(map(str, analysis.findings)))
    wiring = checked.require_sound()
    size = "give each edge token_bytes to get bytes" if analysis.max_bytes is None else f"{analysis.max_bytes:,} bytes"
    kinds = Counter(kind.value.partition(",")[0].removesuffix(" actor") for kind in wiring.kinds.values())
    facts = {
        "Actors": ", ".join(f"{count} {kind}" for kind, count in kinds.items()),
        "Proved": "the five design rules hold, each switch subgraph is valid, and it cannot deadlock",
        "Memory": f"at most {analysis.max_tokens:,} tokens; {size}",
        "Safe cuts": names(analysis.cuts, SHOWN) or "none",
    }
    if network:
        joined = f"{len(network.edges)} interface edges; {network.settings.send}"
        facts["Network"] = f"cut at {names(network.cuts)}; {joined}"
        facts |= {f"{tier.capitalize()}s": names(nodes) for tier, nodes in network.tiers.items()}
    for control in wiring.graph.controls[:MAX_SHOWN]:
        facts[f"Control {control.source}"] = "{} to {} on {}".format(*control.rates, names(control.ports, SHOWN))
    for actor in list(wiring.graph.actors)[:MAX_SHOWN]:
        ends = [str(one.sink) for one in wiring.outputs[actor]]
        if actor in wiring.configurers:
            ends.append("its controls")
        facts[f"Actor {actor}"] = f"-> {names(ends) or 'the output'}"
    data: dict[str, object] = {
        "kind": "graph",
        "name": wiring.graph.name,
        "actors": {name: kind.name.lower() for name, kind in wiring.kinds.items()},
    }
    data |= {"max_tokens": analysis.max_tokens, "max_bytes": analysis.max_bytes, "cuts": analysis.cuts}
    return Explanation(facts, data | {"interface_edges": network.edges if network else [], "warnings": []})
