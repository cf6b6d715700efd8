"""The simulator in this process, with the demo model."""

from programs import sets

from edgenet.fabric.topology.load import load_topology
from edgenet.fabric.wire.experiments import Feed
from edgenet.research.lab.feeds.schedule import schedule_at
from edgenet.research.lab.reports.recorder import Recorder
from edgenet.research.lab.simulator.simulation import Simulation


def simulate(name, out=None, feed=None, **settings):
    """Gives the summary and the results."""
    topology, bundle = load_topology(name, sets(**settings)[1::2])
    recorder = Recorder(topology, bundle, schedule_at(None, topology, bundle, Feed(**feed or {})), out)
    results, add = [], recorder.add_result
    recorder.add_result = lambda result: (results.append(result), add(result))
    Simulation(bundle, recorder).run()
    return recorder.finish(), sorted(results, key=lambda result: result.arrival_s)
