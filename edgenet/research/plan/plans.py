"""`edgenet plan`: runs a method on a profile, and writes what is needed to run its placement."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from edgenet.bundle.manifest import MANIFEST, Bundle, open_bundle
from edgenet.errors import InputError, suggest
from edgenet.fabric.topology.fleet import Topology
from edgenet.formats import tomlfile
from edgenet.formats.files import json_text
from edgenet.research.lab.feeds.traces import arrival_times
from edgenet.research.plan import wording
from edgenet.research.plan.costs import Costs, Objective, Placement
from edgenet.research.plan.merging import install
from edgenet.research.plan.profile import Profile, read_profile
from edgenet.research.plan.queues import MAX_CANDIDATES, TOLERANCE, Trial, ranked, rivals
from edgenet.research.plan.runnable import Subject, hubs, obstacles
from edgenet.research.plan.search.exact import exact
from edgenet.research.plan.search.genetic import oega
from edgenet.research.plan.search.neurosurgeon import Point, rank

TOPOLOGY = "topology.toml"
# The deadline, as a multiple of one input's latency. Near a pipeline's full rate, queues take most of that time.
_SLACK = {"latency": 2, "throughput": 5}
_HEADING = "`edgenet plan` wrote this, and may replace it."


@dataclass(frozen=True)
class Wishes:
    method: str = "exact"
    objective: Objective = "latency"
    server: str | None = None
    # Each as NODE=MB.
    memory: Sequence[str] = ()
    share_inputs: bool | None = None
    seed: int = 0
    count: int = 10
    broker: str = "auto"
    rate: float | None = None


class Plan(Struct, frozen=True, kw_only=True):
    """docs/planning.md defines each field."""

    format: int = 1
    method: str
    objective: str
    placement: list[str]
    latency_ms: float
    throughput_per_s: float | None
    bottleneck: str
    optimal: bool
    prediction_only: bool
    reason: list[str]
    warnings: list[str]
    path: list[str] | None = None
    points: list[Point] | None = None
    rate: float | None = None
    trials: list[Trial] | None = None


class Planning:
    def __init__(self, path: Path, wishes: Wishes) -> None:
        self._folder, self._wishes = path.parent, wishes
        self._costs = costs = Costs(_constrained(read_profile(path), wishes))
        self._path: list[str] | None = None
        self._points: list[Point] | None = None
        self._placement, doubt = self._search()
        proof, warnings = doubt or f"No placement has a better {wishes.objective}.", list(costs.warnings)
        if trials := self._try_at_rate():
            best, own = trials[0], [costs.names[node] for node in self._placement]
            proof = (
                f"At {wishes.rate:g} inputs a second in the simulator, {best}. It is the best of {len(trials)} tried."
            )
            if best.placement != own:
                self._placement, doubt = [costs.routes.number[name] for name in best.placement], proof
                proof += "".join(
                    f" With the plan that ignores queues, {one}." for one in trials if one.placement == own
                )
            if best.missed > TOLERANCE:
                warnings.append(f"No placement that was tried keeps up with {wishes.rate:g} inputs a second: {best}.")
        hindrances = list(obstacles(costs, self._placement))
        self._runnable: tuple[Bundle, Topology] | None = None
        if costs.profile.made_from and costs.sink == costs.source:
            try:
                subject, longest_ms = self._subject, wording.longest_ms(costs, self._placement)
                deadline_ms = trials[0].deadline_ms if trials else _SLACK[wishes.objective] * longest_ms
                topology = subject.topology_for(costs, self._placement, deadline_ms)
                self._runnable = subject.bundle, topology
                warnings += subject.cautions(longest_ms)
            except InputError as error:
                hindrances.append(str(error))
        busiest, period_ms = wording.bottleneck(costs, self._placement)
        marks = [f"This is a prediction only. {text}" for text in hindrances]
        self.plan = Plan(
            method=wishes.method,
            objective=wishes.objective,
            placement=[costs.names[node] for node in self._placement],
            latency_ms=round(costs.latency_ms(self._placement), 9),
            throughput_per_s=round(1000 / period_ms, 9) if period_ms else None,
            bottleneck=busiest,
            optimal=not doubt,
            prediction_only=bool(marks),
            reason=[*wording.reason(costs, self._placement, wishes.objective), proof, *(marks or self._broker())],
            warnings=warnings,
            path=self._path,
            points=self._points,
            rate=wishes.rate,
            trials=trials,
        )

    def _try_at_rate(self) -> list[Trial] | None:
        costs, wishes = self._costs, self._wishes
        if wishes.rate is None:
            return None
        arrival_times(wishes.rate, "poisson", 0)
        if not costs.profile.made_from or costs.sink != costs.source:
            raise InputError(
                f"--rate simulates the agents, which cannot run this. {next(obstacles(costs, self._placement))}"
            )
        if wishes.method == "exact":
            placements = rivals(costs, self._placement, wishes.rate)
        else:  # Try only the placements that the chosen method has found.
            cuts = (costs.split(point.cut, self._server()) for point in self._points or ())
            placements = [*itertools.islice(cuts, MAX_CANDIDATES)] or [self._placement]
            placements = [one for one in placements if not any(obstacles(costs, one))]
        return ranked(costs, self._subject, placements, wishes.rate, _SLACK[wishes.objective], wishes.seed)

    def _search(self) -> tuple[Placement, str]:
        """Returns the placement, and a caveat for the user. The caveat is "" if the placement is proven optimal."""
        costs, wishes = self._costs, self._wishes
        if wishes.method == "exact":
            if wishes.server:
                raise InputError("`exact` weighs every node, so it takes no --server.")
            return exact(costs, wishes.objective)
        server = self._server()
        if wishes.method == "oega":
            placement, path = oega(costs, server, wishes.objective, wishes.seed)
            self._path = [costs.names[node] for node in path]
            way = ", ".join(wording.name_of(costs, node) for node in path)
            return placement, f"This is the best that a search by chance found along {way}."
        points = rank(costs, server, wishes.objective)
        if wishes.method == "explorer":
            from edgenet.research.plan.search.explorer import explore

            if wishes.objective != "latency":
                raise InputError("The Explorer measures latency only.")
            points = explore(costs, self._subject, server, points, wishes.count, wishes.broker)
        self._points, best = points, points[0]
        doubt = f"Only single cuts between {costs.profile.source} and {costs.names[server]} were weighed."
        doubt += f" This one was measured at {best.measured_ms:,.1f} ms." if best.measured_ms else ""
        return costs.split(best.cut, server), doubt

    def _server(self) -> int:
        costs, name = self._costs, self._wishes.server
        quickest = costs.quickest_server()
        others = [costs.names[node] for node in costs.hosts if node != costs.source]
        if name is not None and name not in others:
            raise InputError(f"--server {name}: is not a node that computes for the source. {suggest(name, others)}")
        return quickest if name is None else costs.routes.number[name]

    @cached_property
    def _subject(self) -> Subject:
        profile = self._costs.profile
        if profile.made_from is None:
            raise InputError("The profile names no bundle, so nothing can be run. Make it with `edgenet profile`.")
        return Subject.of(profile, profile.made_from, self._folder)

    def _broker(self) -> list[str]:
        costs = self._costs
        places = sorted(costs.names[node] for node in hubs(costs, self._placement))
        is_open = costs.moves(self._placement) and set(places) <= set(costs.profile.hosts)
        return [f"The broker must run on {' or '.join(places)}."] if is_open else []

    def write(self, out: Path) -> bool:
        """Writes the plan's files, and returns whether they include a topology."""
        costs, plan = self._costs, self.plan
        if out.is_file():
            raise InputError(f"--out {out}: is a file, but must be a folder.")
        if foreign := self._foreign_in(out):
            raise InputError(f"--out {out}: has a {foreign} that no plan wrote. Choose another folder.")
        out.mkdir(parents=True, exist_ok=True)
        files = {
            "plan.json": json_text(plan),
            "reason.txt": "\n".join([*plan.reason, *plan.warnings]) + "\n",
            "plan.svg": wording.timeline(costs, self._placement, self._wishes.objective),
            "cuts.svg": plan.points and wording.by_cut(plan.points),
            TOPOLOGY: self._runnable and self._install(*self._runnable, out),
        }
        for name, text in files.items():
            (out / name).write_text(text, encoding="utf-8") if text else (out / name).unlink(missing_ok=True)
        return self._runnable is not None

    def _foreign_in(self, out: Path) -> str | None:
        """Returns the name of a user's file that `write` would replace or delete, if there is one."""
        is_planned = _begins(out / TOPOLOGY, f"# {_HEADING}")
        owned = dict.fromkeys(
            ("plan.json", "reason.txt", "plan.svg", "cuts.svg"), _begins(out / "plan.json", '{ "format": 1, "method"')
        ) | {TOPOLOGY: is_planned}
        if self._runnable and (out / "bundle" / MANIFEST).exists() and not is_planned:
            owned["bundle"] = open_bundle(out / "bundle").model_id == self._runnable[0].model_id
        return next((name for name, is_owned in owned.items() if not is_owned and (out / name).exists()), None)

    def _install(self, bundle: Bundle, topology: Topology, out: Path) -> str:
        file = install(bundle, topology, out / topology.file.model)
        return tomlfile.as_text(file, " ".join([_HEADING, *self.plan.reason]))


def _begins(path: Path, words: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b" ".join(file.read(200).split()).startswith(words.encode())


def _constrained(profile: Profile, wishes: Wishes) -> Profile:
    limits = {}
    for text in wishes.memory:
        name, _, amount = (part.strip() for part in text.rpartition("="))
        if name not in profile.hosts:
            raise InputError(f"--memory {text}: expected NODE=MB. {suggest(name, profile.hosts)}")
        if not amount.replace(".", "", 1).isdecimal():
            raise InputError(f"--memory {text}: expected megabytes as a number, as in {name}=512.")
        limits[name] = float(amount)
    shares = profile.share_inputs if wishes.share_inputs is None else wishes.share_inputs
    return replace(profile, memory_mb=profile.memory_mb | limits, share_inputs=shares)
