from pathlib import Path
from typing import Annotated

from typer import Option

from edgenet.cli import options as o
from edgenet.cli.output import print_facts, print_json
from edgenet.errors import InputError


def profile(
    topology: o.TopologyName,
    out: Annotated[Path, Option(metavar="FILE", help="The JSON file to write.")] = Path("profile.json"),
    node: Annotated[str | None, Option(metavar="NAME", help="The source to plan for, if there are several.")] = None,
    inputs: o.Inputs = None,
    calibrate: Annotated[bool, Option("--calibrate", help="Also time single layers, for --predict.")] = False,
    predict: Annotated[
        Path | None, Option(metavar="PROFILE", help="Run nothing on the nodes: predict from this one's calibration.")
    ] = None,
    settings: o.Settings = None,
    credentials: o.Credentials = None,
    broker: o.Broker = o.BrokerKind.AUTO,
    as_json: o.Json = False,
) -> None:
    """Time each stage on each node, and the links. `edgenet plan` reads the result."""
    from edgenet.research.plan.profile import write_profile
    from edgenet.research.plan.profiling.profiler import Profiling

    if predict and (calibrate or predict.resolve() == out.resolve()):
        raise InputError("--predict reads a calibration: it takes no --calibrate, and needs another file as --out.")
    if out.is_dir() or out.suffix.lower() != ".json":
        raise InputError(f"--out {out}: must be a file whose name ends in .json.")
    out.parent.mkdir(parents=True, exist_ok=True)
    profiling = Profiling(topology, settings or [], node, inputs, out.parent)
    made = profiling.predict(predict) if predict else profiling.measure(calibrate, broker.value)
    write_profile(made, out)
    if as_json:
        print_json(made)
        return
    links = {link.a: f"; {link.mbit:,.1f} Mbit/s and {link.delay_ms:.1f} ms to the broker" for link in made.links}
    facts = {
        host: f"{sum(one.ms[host] or 0 for one in made.blocks):,.1f} ms{links.get(host, '')}" for host in made.hosts
    }
    print_facts(f"Wrote {out}: {len(made.blocks)} blocks, {made.made_from and made.made_from.mode}.", facts)
