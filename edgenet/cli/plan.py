import logging
from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edgenet.cli import options as o
from edgenet.cli.output import complain, plain, print_json


class Method(str, Enum):
    EXACT = "exact"
    NEUROSURGEON = "neurosurgeon"
    OEGA = "oega"
    EXPLORER = "explorer"


class Objective(str, Enum):
    LATENCY = "latency"
    THROUGHPUT = "throughput"


def plan(
    profile: Annotated[Path, Argument(metavar="PROFILE", help="A JSON file, as `edgenet profile` writes it.")],
    method: Annotated[Method, Option(case_sensitive=False, help="explorer really runs each cut.")] = Method.EXACT,
    objective: Annotated[
        Objective, Option(case_sensitive=False, help="Of one input, or of a stream.")
    ] = Objective.LATENCY,
    memory: Annotated[list[str] | None, Option(metavar="NODE=MB", help="A limit for blocks. May be repeated.")] = None,
    share_inputs: o.ShareInputs = None,
    server: Annotated[
        str | None, Option(metavar="NAME", help="The far end, but for exact. Default: the quickest.")
    ] = None,
    count: Annotated[int, Option(min=1, max=10**6, metavar="N", help="Inputs for each cut that explorer runs.")] = 10,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, metavar="S", help="Fixes oega's choices, and arrivals.")] = 0,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Write a bundle, a topology, a plot and the reason.")
    ] = None,
    credentials: o.Credentials = None,
    broker: o.Broker = o.BrokerKind.AUTO,
    as_json: o.Json = False,
    rate: Annotated[
        float | None,
        Option(metavar="R", help="Poisson arrivals a second: choose by trying placements in the simulator."),
    ] = None,
) -> None:
    """Choose the node for each stage of a model. A profile calls them blocks."""
    from edgenet.research.plan.plans import TOPOLOGY, Planning, Wishes

    wishes = Wishes(method.value, objective.value, server, memory or [], share_inputs, seed, count, broker.value, rate)
    planning = Planning(profile, wishes)
    for text in planning.plan.warnings:
        logging.getLogger("edgenet").warning("%s", text)
    can_run = out and planning.write(out)
    print_json(planning.plan) if as_json else print(plain("\n".join(planning.plan.reason)))
    if out:
        complain(f"Wrote {out}. Try it with: edgenet run {out / TOPOLOGY}" if can_run else f"Wrote {out}.")
