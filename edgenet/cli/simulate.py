from edgenet.cli import options as o


def simulate(
    topology: o.TopologyName,
    inputs: o.Inputs = None,
    rate: o.Rate = None,
    arrivals: o.Arrivals = o.ArrivalKind.POISSON,
    trace: o.Trace = None,
    count: o.Count = None,
    seed: o.Seed = 0,
    out: o.Out = None,
    sweep: o.Sweep = None,
    repeat: o.Repeat = 1,
    settings: o.Settings = None,
    credentials: o.Credentials = None,
    as_json: o.Json = False,
    annotations: o.Annotations = None,
) -> None:
    """As `run`, on a fake clock. It drives the agents' own core, with answers recorded from the real model."""
    from edgenet.cli.runs import play_all
    from edgenet.lab.simulator.simulation import Simulation

    feed = o.feed_of(inputs, rate, arrivals, trace, count, seed, annotations)
    options = (topology, settings or [], feed, sweep or [], repeat, out, as_json)
    play_all(lambda bundle, recorder, _: Simulation(bundle, recorder).run(), *options)
