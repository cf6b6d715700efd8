"""What a model's answer is. The rest of edgenet sees an exit and a confidence, and leaves their meaning to a task."""

from edgenet.bundle.manifest import Manifest
from edgenet.fabric.topology.schema import OutputKeys
from edgenet.model.tasks.classification import Classification
from edgenet.model.tasks.detection import Detection
from edgenet.model.tasks.raw_tensors import RawTensors
from edgenet.model.tasks.task import Task

_DEFAULTS = OutputKeys()


def task_for(manifest: Manifest, outputs: OutputKeys = _DEFAULTS, min_confidence: float | None = None) -> Task:
    if manifest.is_detector:
        return Detection(manifest)
    if manifest.labels:
        return Classification(manifest.labels, manifest.stages, outputs.top_k, min_confidence or 0.0)
    return RawTensors(len(manifest.stages))
