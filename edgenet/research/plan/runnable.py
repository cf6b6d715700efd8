"""Checks whether agents can run a placement as it was modelled, and builds the topology that runs it."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from edgenet.bundle.manifest import Bundle, open_bundle
from edgenet.errors import InputError, names
from edgenet.fabric.topology.findings import mistakes, model_mistakes
from edgenet.fabric.topology.fleet import LEAST_DEADLINE_MS, Topology
from edgenet.fabric.topology.load import read_topology
from edgenet.fabric.topology.schema import Node, Policy, TopologyFile
from edgenet.formats import tomlfile
from edgenet.research.plan.costs import Costs, Placement
from edgenet.research.plan.profile import MadeFrom, Profile
from edgenet.research.plan.profiling.blocks import default_inputs

MAX_DEADLINE_MS = 3_600_000


def obstacles(costs: Costs, placement: Placement) -> Iterator[str]:
    """Yields each reason why agents cannot run the placement, which makes the plan only a prediction."""
    profile, source = costs.profile, costs.source
    if profile.made_from is None:
        yield "The profile names no bundle; `edgenet profile` writes one that does."
    if costs.sink != source:
        yield f"Agents send each answer to its source, not to {profile.home}."
    if not hubs(costs, placement):
        yield "Agents reach each other through one broker, and no one node lies on all of the plan's ways."
    if placement[0] != source and costs.used_mb(placement)[source] + costs.memory_mb[0] > costs.limits_mb[source]:
        yield f"A source always holds the first block, and {profile.source} has no memory for it."


def hubs(costs: Costs, placement: Placement) -> set[int]:
    """The nodes on which the broker could be."""
    trips = {(move.start, move.end, costs.sizes[move.block]) for move in costs.moves(placement)}
    leaves = {node for node, share in zip(placement, costs.leaving, strict=True) if share and node != costs.sink}
    possible = set(range(len(costs.names)))
    for trip in trips | {(node, costs.sink, costs.answer_bytes) for node in leaves}:
        way = costs.routes.between(*trip).nodes
        possible &= set(way if len(way) == 2 else way[1:2] if len(way) == 3 else ())
    return possible


@dataclass(frozen=True)
class Subject:
    """The model and the topology that a profile was made from."""

    made_from: MadeFrom
    folder: Path
    bundle: Bundle
    file: TopologyFile

    @classmethod
    def of(cls, profile: Profile, made_from: MadeFrom, folder: Path) -> "Subject":
        bundle = open_bundle(made_from.model, folder)
        if made_from.model_id not in (None, bundle.model_id):
            raise InputError(f"{bundle.folder} is not the model that was measured. Run `edgenet profile` again.")
        if bundle.stage_count != len(profile.blocks):
            raise InputError(f"{made_from.model} has {bundle.stage_count} stages, not {len(profile.blocks)} blocks.")
        if made_from.topology is None:
            nodes = {profile.source: Node(role="source")} | {
                one: Node() for one in profile.hosts if one != profile.source
            }
            return cls(made_from, folder, bundle, TopologyFile(name="plan", nodes=nodes))
        beside = folder / made_from.topology
        file = read_topology(beside if beside.is_file() else made_from.topology, made_from.settings).file
        if file.nodes.get(profile.source, Node()).role != "source":
            raise InputError(f"{made_from.topology} has no source {profile.source}. Run `edgenet profile` again.")
        return cls(made_from, folder, bundle, file)

    @property
    def inputs(self) -> str | None:
        path = self.folder / self.made_from.inputs if self.made_from.inputs else default_inputs(self.bundle)
        return str(path) if path else None

    def cautions(self, longest_ms: float) -> Iterator[str]:
        """Yields a warning for each setting of the measured topology that may break the plan's topology."""
        policy, beside = self.file.policy, (self.folder / (self.made_from.topology or "")).parent
        if 0 < (policy.deadline_ms or 0) < longest_ms:
            yield (
                f"policy.deadline_ms is {policy.deadline_ms:g}, but an input that runs every block takes "
                f"{longest_ms:,.1f} ms. Agents will not keep to the plan for it. Raise the deadline."
            )
        paths = [stream.url for node in self.file.nodes.values() for stream in node.streams.values() if stream.url]
        if ":" in policy.scheduler:
            module = re.split("[.:]", policy.scheduler)[0]
            paths += [module, f"{module}.py"]
        if local := [one for one in dict.fromkeys(paths) if not os.path.isabs(one) and os.path.exists(beside / one)]:
            yield f"The topology needs {names(local)} beside it. Copy that into the plan's folder."

    def policy_for(self, costs: Costs, placement: Placement) -> Policy:
        policy = self.file.policy
        shares, is_carried = costs.profile.share_inputs, any(block.carries_input for block in costs.profile.blocks)
        if is_carried and not shares and len(self.file.nodes) > 1:
            raise InputError("The model's tokens carry its input, so agents cannot promise to keep inputs local.")
        return replace(
            policy,
            scheduler=policy.scheduler if ":" in policy.scheduler else "deadline",
            placement=[costs.names[node] for node in placement],
            share_inputs=shares and (policy.share_inputs or placement[0] != costs.source or is_carried),
            codec=self.made_from.codec,
        )

    def topology_for(self, costs: Costs, placement: Placement, deadline_ms: float) -> Topology:
        """Nodes keep their stages, so they can replace each other. A node with a memory limit gets only placed ones."""
        policy, nodes = self.policy_for(costs, placement), {}
        if policy.deadline_ms is None and deadline_ms > LEAST_DEADLINE_MS:
            policy = replace(policy, deadline_ms=min(math.ceil(deadline_ms), MAX_DEADLINE_MS))
        for name, node in self.file.nodes.items():
            own = {stage for stage, host in enumerate(policy.placement) if host == name}
            own |= {0} if node.role == "source" else set()
            if name not in costs.profile.memory_mb:
                nodes[name] = replace(node, stages=sorted(own.union(node.stages)) if node.stages else [])
            elif own:
                nodes[name] = replace(node, stages=sorted(own))
        file = replace(self.file, model="bundle", policy=policy, nodes=nodes)
        # Check the keys again, because a profile allows names and codecs that a topology does not.
        file = tomlfile.convert(tomlfile.given_keys(file), TopologyFile, title := "The plan's topology")
        topology = Topology.for_model(file, title, self.bundle.manifest)
        if mistakes(topology):  # The topology's shape forbids one of the plan's hops.
            topology = Topology.for_model(replace(file, shape="mesh", links=[]), title, self.bundle.manifest)
        tomlfile.refuse(title, [*mistakes(topology), *model_mistakes(topology, self.bundle.manifest)])
        return topology
