from edgenet.cli import options as o


def run(
    topology: o.TopologyName,
    inputs: o.Inputs = None,
    rate: o.Rate = None,
    arrivals: o.Arrivals = o.ArrivalKind.POISSON,
    trace: o.Trace = None,
    count: o.Count = None,
    seed: o.Seed = 0,
    out: o.Out = None,
    settings: o.Settings = None,
    broker: o.Broker = o.BrokerKind.AUTO,
    as_json: o.Json = False,
) -> None:
    """Run every node as a process on this machine, and play a feed."""
    from edgenet.cli.watch import watch
    from edgenet.lab.feed import schedule_at
    from edgenet.lab.local import run_locally
    from edgenet.lab.recorder import Recorder
    from edgenet.topology.load import load_topology

    fleet, bundle = load_topology(topology, settings or [])
    schedule = schedule_at(None, fleet, bundle, o.feed_of(inputs, rate, arrivals, trace, count, seed))
    recorder = Recorder(fleet, bundle, schedule, out)
    watch(recorder, lambda: run_locally(bundle, recorder, broker.value), out, as_json)
