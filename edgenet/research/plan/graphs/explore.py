"""`edgenet graph explore`: traces and times a graph, searches for a mapping, and tests it against the given one."""

import logging
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from edgenet.errors import InputError
from edgenet.fabric.topology.schema import NAME_PATTERN
from edgenet.formats import tomlfile
from edgenet.formats.files import expanded
from edgenet.research.dataflow import schema
from edgenet.research.dataflow.analysis import Checked
from edgenet.research.dataflow.behaviours import OnnxBehaviour
from edgenet.research.dataflow.bridges import Bridges
from edgenet.research.dataflow.files import moved, read_file, read_graph
from edgenet.research.dataflow.vision import DetectorBehaviour
from edgenet.research.plan.costs import Costs
from edgenet.research.plan.graphs.estimate import Crossing, fitted_switch_ms
from edgenet.research.plan.graphs.outcome import MAX_SHOWN, CutWeighed, Outcome, Times
from edgenet.research.plan.graphs.runs import Mapped, Timed, quickest
from edgenet.research.plan.graphs.search import Candidate, Search
from edgenet.research.plan.graphs.weights import Weights, weigh
from edgenet.research.plan.profile import read_profile

log = logging.getLogger("edgenet")


def measured_ms(weights: Weights, mapping: Mapped) -> float:
    return quickest(partial(Timed, weights.trace.wiring.graph, mapping, weights.trace.iterations)).ms


def switch_ms(weights: Weights) -> float:
    """Fits the cost of a thread switch to three runs: a thread for each actor, two alternating, and two in sequence."""
    count = len(weights.units)
    ways = (range(count), [place % 2 for place in range(count)], [4 * place // (3 * count) for place in range(count)])
    mappings = [
        {
            name: schema.ActorMapping(group=str(thread), providers=["cpu"], threads=1)
            for name, thread in zip(weights.units, threads, strict=True)
        }
        for threads in ways
    ]
    return fitted_switch_ms(weights, [(mapping, measured_ms(weights, mapping)) for mapping in mappings])


class Exploration:
    def __init__(
        self, title: str, settings: Sequence[str], count: int, profile: Path | None, share_inputs: bool | None = None
    ) -> None:
        self._title, self._file = title, read_file(title, settings)
        # Remove a bundle's pacing, because the wait for the next picture would count as work.
        unpaced = ["bundle.rate=1e6"] if self._file.bundle and self._file.bundle.rate else []
        self._checked = checked = Checked(read_graph(title, [*settings, *unpaced]))
        self._wiring, graph = checked.require_sound(), checked.contents
        given_profile = read_profile(profile) if profile else None
        # `share_inputs` limits the cuts below. It must not affect which node counts as the server.
        costs = Costs(replace(given_profile, share_inputs=True)) if given_profile else None
        far_side = self._far_side(costs)
        self._ends = [costs.names[node] for node in (costs.source, costs.quickest_server())] if costs else []
        log.info("Tracing and timing %s.", graph.name)
        weights = weigh(graph, count)
        mapping = {name: replace(graph.mapping_of(name), side=None) for name in graph.actors}
        times = {name: weights.units[name][weights.unit(name, one)].ms for name, one in mapping.items()}
        critical = weights.trace.critical_path(times)
        own = tuple(map(self._wiring.channels.index, checked.network.cuts)) if checked.network else ()
        shares = given_profile and given_profile.share_inputs if share_inputs is None else share_inputs
        safe = list(self._cuts(*far_side)) if far_side else []
        cuts: list[Crossing | None] = [
            cut for cut in safe if shares or cut.channels == own or not self._sends_input(cut)
        ]
        search = Search(weights, switch_ms(weights), cuts if checked.network else [None, *cuts], list(critical))
        log.info("Searching.")
        given = search.estimate(mapping, next((cut for cut in cuts if cut and cut.channels == own), None))
        finalists = [given, *(one for one in search.best(given) if one.ms < given.ms)]
        self._chosen, measured = _tried(weights, finalists)
        self.outcome = Outcome(
            iterations=weights.trace.iterations,
            firings=weights.trace.iterations * len(graph.actors),
            critical_path_ms={name: round(ms, 3) for name, ms in critical.items()},
            mappings_weighed=search.estimates,
            given=Times(round(given.ms, 3), measured[0]),
            chosen=Times(round(self._chosen.ms, 3), measured[finalists.index(self._chosen)]),
            mapping={name: keys for name, one in self._chosen.mapping.items() if (keys := tomlfile.given_keys(one))},
            cut=self._named(self._chosen.cut) if self._chosen.cut else None,
            cuts=[
                CutWeighed(
                    self._named(cut),
                    round(search.estimate(self._chosen.mapping, cut).ms, 3) if cut in cuts else None,
                )
                for cut in safe
            ],
        )

    def _far_side(self, costs: Costs | None) -> tuple[float, float, float] | None:
        """Returns the link's delay and time per byte, and the server's slowdown. All devices share server and link."""
        network = self._checked.network
        sharing = len(network.devices) if network else 1
        if costs:
            server, size = costs.quickest_server(), 1e5
            near, far = (costs.routes.between(costs.source, server, one).ms for one in (0, size))
            pairs = [
                (here, there) for here, there in costs.ms[:, [costs.source, server]] if here + there < float("inf")
            ]
            if not pairs:
                raise InputError(f"--profile: no block has a time on both the source and {costs.names[server]}.")
            slowdown = sum(there for _, there in pairs) / (sum(here for here, _ in pairs) or 1) or 1
            return near, sharing * (far - near) / size, sharing * float(slowdown)
        if network is None:
            return None
        link = network.settings.emulate
        log.warning("With no --profile, a server counts as this machine, and the links as network.emulate has them.")
        return 2 * (link.link_delay_ms or 0), sharing * 8e-3 / (link.link_mbit or 1000), sharing

    def _cuts(self, delay_ms: float, ms_per_byte: float, slowdown: float) -> Iterator[Crossing]:
        """Yields each safe cut. A graph that already has several cuts yields only that set of cuts."""
        wiring, network, link = self._wiring, self._checked.network, (delay_ms, ms_per_byte, slowdown)
        if network and len(network.cuts) > 1:
            far = {name: one.tier for one in network.segments for name in one.actors if one.tier != schema.DEVICE}
            yield Crossing(tuple(map(wiring.channels.index, network.cuts)), far, *link)
            return
        bridges = Bridges(wiring)
        for place, channel in enumerate(wiring.edges):
            if bridges.is_safe(channel):
                far = {name: schema.SERVER for name in wiring.graph.actors if bridges.is_far(channel, name)}
                yield Crossing((place,), far, *link)

    def _named(self, cut: Crossing) -> str:
        return ", ".join(str(self._wiring.channels[place]) for place in cut.channels)

    def _sends_input(self, cut: Crossing) -> bool:
        """Whether the cut sends raw inputs: it comes before all models or, without models, right after the sources."""
        actors = self._wiring.graph.actors
        models = {
            name for name, actor in actors.items() if isinstance(actor.behaviour, OnnxBehaviour | DetectorBehaviour)
        }
        return (models or {name for name in actors if self._wiring.inputs[name]}) <= cut.far.keys()

    @property
    def title(self) -> str:
        return self.outcome.title(self._wiring.graph.name)

    def facts(self) -> dict[str, str]:
        outcome = self.outcome

        def weighed(ms: float | None) -> str:
            return "would send inputs; --share-inputs allows that" if ms is None else f"{ms:,.1f} ms estimated"

        cut = outcome.cut or ("none is quicker than one machine" if outcome.cuts else "the graph has no safe cut")
        return {
            **outcome.facts(),
            **({"Nodes": "this machine stands for {}, and the server is {}".format(*self._ends)} if self._ends else {}),
            **({"Cut": cut} if self._ends or outcome.cut else {}),
            **{f"  {one.cut}": weighed(one.estimated_ms) for one in outcome.cuts[:MAX_SHOWN]},
        }

    def write(self, out: Path) -> None:
        out.parent.mkdir(parents=True, exist_ok=True)
        file, cut = moved(self._file, expanded(self._title).parent, out.parent), self.outcome.cut
        mapping = {name: self._chosen.mapping[name] for name in self.outcome.mapping}
        network = file.network or schema.NetworkKeys()
        # A profile allows node names that a graph does not.
        if not file.network and self._ends and all(re.match(NAME_PATTERN, name) for name in self._ends):
            network = replace(network, devices=self._ends[:1], servers=self._ends[1:])
        if (own := self._checked.network) and len(own.cuts) > 1:
            sides = {name: one.tier for one in own.segments for name in one.actors}
            mapping = {name: replace(keys, side=sides[name]) for name, keys in self._chosen.mapping.items()}
            file = replace(file, mapping=mapping)
        else:
            file = replace(file, mapping=mapping, network=replace(network, cut=cut) if cut else None)
        comment = f"{Path(self._title).name}, with the mapping that `edgenet graph explore` chose."
        out.write_text(tomlfile.as_text(file, comment), encoding="utf-8")


def _tried(weights: Weights, finalists: list[Candidate]) -> tuple[Candidate, list[float | None]]:
    """Times the finalists in turns, so that background load affects all alike. If any is cut, estimates decide."""
    if any(one.cut for one in finalists):
        return min(finalists, key=lambda one: one.ms), [None] * len(finalists)
    rounds = [[measured_ms(weights, one.mapping) for one in finalists] for _ in range(2)]
    times = [round(min(own), 3) for own in zip(*rounds, strict=True)]
    return finalists[times.index(min(times))], [*times]
