"""Writes a plan's bundle. Blocks that follow each other on one node, with no exit between, become one stage."""

import logging
import shutil
from pathlib import Path

from msgspec.structs import replace

from edgenet.build.work import WorkFolder
from edgenet.bundle.manifest import Bundle, Manifest, Stage, seal
from edgenet.errors import EdgenetError, needing
from edgenet.fabric.topology.fleet import Topology
from edgenet.fabric.topology.schema import Emulate, TopologyFile
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.stages import Engine

# ONNX cannot save a larger model as one file.
MAX_STAGE_BYTES = 1 << 30

log = logging.getLogger("edgenet")


def install(bundle: Bundle, topology: Topology, out: Path) -> TopologyFile:
    """Writes the bundle to `out`, and returns the topology that fits the written bundle."""
    runs = _runs(bundle, topology)
    if len(runs) < bundle.stage_count:
        try:
            with WorkFolder(out).open() as work:
                merged = seal(work.staging, _merge(bundle, runs, work.staging))
                Engine(merged, Processor(["cpu"], threads=1)).close()  # Loading runs each stage.
                work.install(merged)
            return _renumbered(topology.file, runs)
        except EdgenetError as error:
            log.warning("Each block stays a stage of its own, which is slower: %s", error)
    with WorkFolder(out).open() as work:
        for name in bundle.manifest.files:
            shutil.copyfile(bundle.folder / name, work.staging / name)
        work.install(Bundle(work.staging, bundle.manifest))
    return topology.file


def _runs(bundle: Bundle, topology: Topology) -> list[range]:
    stages, runs, size = bundle.manifest.stages, [range(1)], 0

    def place(stage: int) -> object:
        return topology.policy.placement[stage], [stage in topology.stages(node) for node in topology.nodes]

    for index in range(1, len(stages)):
        before, stage = stages[index - 1], stages[index]
        size += (bundle.folder / before.file).stat().st_size
        is_plain = before == Stage(file=before.file, passes=before.passes, opset=stage.opset)
        is_small = size + (bundle.folder / stage.file).stat().st_size <= MAX_STAGE_BYTES
        is_special = stage.bottlenecks or stage.preprocess or stage.float_file
        if is_plain and is_small and not is_special and place(index - 1) == place(index):
            runs[-1] = range(runs[-1].start, index + 1)
        else:
            runs, size = [*runs, range(index, index + 1)], 0
    return runs


def _merge(bundle: Bundle, runs: list[range], folder: Path) -> Manifest:
    with needing("plan", "Joining blocks"):
        import onnx

        from edgenet.model.cut.joining import joined
    manifest = bundle.manifest
    stages, ends = manifest.stages, [run[-1] for run in runs]
    for name in manifest.files.keys() - {stages[index].file for run in runs for index in run}:
        shutil.copyfile(bundle.folder / name, folder / name)
    for run in runs:
        last = stages[run[-1]]
        if len(run) == 1:
            shutil.copyfile(bundle.folder / last.file, folder / last.file)
        else:
            models = [onnx.load(bundle.folder / stages[index].file) for index in run]
            onnx.save(joined(models, last.passes), folder / last.file)
    return replace(
        manifest,
        stages=tuple(stages[end] for end in ends),
        thresholds=tuple(manifest.thresholds[end] for end in ends[:-1]),
        frontier=tuple(
            replace(point, thresholds=tuple(point.thresholds[end] for end in ends[:-1])) for point in manifest.frontier
        ),
        about={"source": manifest.about.get("source"), "blocks": [list(run) for run in runs]},
    )


def _renumbered(file: TopologyFile, runs: list[range]) -> TopologyFile:
    def summed(keys: Emulate) -> Emulate:
        fits = len(keys.stage_ms) == runs[-1].stop
        return replace(keys, stage_ms=[sum(keys.stage_ms[at] for at in run) for run in runs]) if fits else keys

    policy = replace(file.policy, placement=[file.policy.placement[run[0]] for run in runs])
    if isinstance(levels := policy.threshold, list):
        policy = replace(policy, threshold=[levels[run[-1]] for run in runs[:-1]])
    nodes = {
        name: replace(
            node,
            stages=[index for index, run in enumerate(runs) if run[0] in node.stages],
            emulate=summed(node.emulate),
        )
        for name, node in file.nodes.items()
    }
    return replace(file, policy=policy, nodes=nodes, emulate=summed(file.emulate))
