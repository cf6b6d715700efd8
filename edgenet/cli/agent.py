import contextlib
import logging
from functools import partial
from typing import Annotated

from typer import Option

from edgenet.cli import options as o


def agent(
    topology: o.TopologyName,
    node: Annotated[str, Option(metavar="NAME", help="This device's node in the topology.")],
    inputs: o.Inputs = None,
    rate: o.Rate = None,
    arrivals: o.Arrivals = o.ArrivalKind.POISSON,
    trace: o.Trace = None,
    count: o.Count = None,
    seed: o.Seed = 0,
    out: o.Out = None,
    exit_when_done: Annotated[bool, Option("--exit-when-done", help="Stop when the feed has its results.")] = False,
    settings: o.Settings = None,
    credentials: o.Credentials = None,
    as_json: o.Json = False,
) -> None:
    """Run one device's agent until it is stopped. Any feed option makes it play a feed first."""
    from edgenet.agent.runtime import Runtime
    from edgenet.lab.feed import schedule_at
    from edgenet.lab.recorder import Recorder
    from edgenet.lab.serve import open_feed, play_on, serve
    from edgenet.topology.load import load_topology

    fleet, bundle = load_topology(topology, settings or [])
    fleet.require_node(node)
    recorder = None
    if exit_when_done or any(option is not None for option in (inputs, rate, trace, count, out)):
        schedule = schedule_at(node, fleet, bundle, o.feed_of(inputs, rate, arrivals, trace, count, seed))
        recorder = Recorder(fleet, bundle, schedule, out)
    else:
        fleet.require_broker()
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(Runtime(fleet, bundle, node)) as runtime:
        state, log = runtime.state(), logging.getLogger("edgenet")
        log.info("%s: model %s is loaded on %s, stages %s.", node, state.model, state.provider, list(state.stages))
        runtime.experiments.open_feed = partial(open_feed, runtime, bundle)
        runtime.start()
        if recorder:
            from edgenet.cli.watch import watch

            watch(recorder, lambda: play_on(runtime, recorder), out, as_json)
            if exit_when_done or not fleet.brokers:
                return
            log.info("%s: the feed has ended. Serving peers until Ctrl-C.", node)
        serve(runtime)
