from typing import Annotated

from typer import Option

from edgenet.cli import options as o


def replay(
    topology: o.TopologyName,
    node: Annotated[str | None, Option(metavar="NAME", help="The source to feed. Default: every source.")] = None,
    inputs: o.Inputs = None,
    rate: o.Rate = None,
    arrivals: o.Arrivals = o.ArrivalKind.POISSON,
    trace: o.Trace = None,
    count: o.Count = None,
    seed: o.Seed = 0,
    out: o.Out = None,
    settings: o.Settings = None,
    as_json: o.Json = False,
) -> None:
    """Feed agents that are already running."""
    from edgenet.cli.watch import watch
    from edgenet.lab.feed import schedule_at
    from edgenet.lab.recorder import Recorder
    from edgenet.lab.replay import Replay, unheeded
    from edgenet.topology.load import load_topology

    fleet, bundle = load_topology(topology, settings or [])
    schedule = schedule_at(node, fleet, bundle, o.feed_of(inputs, rate, arrivals, trace, count, seed))
    recorder = Recorder(fleet, bundle, schedule, out)
    for text in unheeded(settings or []):
        recorder.warn(text)
    watch(recorder, Replay(bundle, recorder).run, out, as_json)
