"""VR-PRUNE-E dataflow: write a graph, prove it free of deadlock and bounded, run it, and spread it over devices."""

from edgenet.dataflow.analysis import Analysis, analyse
from edgenet.dataflow.files import load_graph
from edgenet.dataflow.graph import Graph
from edgenet.dataflow.nodes import Output, run
from edgenet.dataflow.runtime import ActorError
from edgenet.dataflow.vision import Tracker

__all__ = ["ActorError", "Analysis", "Graph", "Output", "Tracker", "analyse", "load_graph", "run"]
