"""VR-PRUNE-E dataflow for users' programs: write a graph, prove it free of deadlock and bounded, and run it."""

from edgenet.errors import needing

with needing("dataflow", "A graph"):
    from edgenet.research.dataflow.analysis import Analysis, analyse
    from edgenet.research.dataflow.files import load_graph
    from edgenet.research.dataflow.graph import Graph
    from edgenet.research.dataflow.nodes import Output, run
    from edgenet.research.dataflow.runtime import ActorError
    from edgenet.research.dataflow.vision import Tracker

__all__ = ["ActorError", "Analysis", "Graph", "Output", "Tracker", "analyse", "load_graph", "run"]
