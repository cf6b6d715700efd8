"""The simulator in this process, with the demo model."""

from programs import sets

from edgenet.lab.feeds.schedule import schedule_at
from edgenet.lab.reports.recorder import Recorder
from edgenet.lab.simulator.simulation import Simulation
from edgenet.topology.load import load_topology
from edgenet.wire.experiments import Feed


def simulate(name, out=None, feed=None, **settings):
    """Gives the summary and the results."""
    topology, bundle = load_topology(name, sets(**settings)[1::2])
    recorder = Recorder(topology, bundle, schedule_at(None, topology, bundle, Feed(**feed or {})), out)
    results, add = [], recorder.add_result
    recorder.add_result = lambda result: (results.append(result), add(result))
    Simulation(bundle, recorder).run()
    return recorder.finish(), sorted(results, key=lambda result: result.arrival_s)
