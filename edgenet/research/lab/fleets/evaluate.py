"""The one-process reference: each input runs stage after stage until an exit is confident. No queue, no network."""

from pathlib import Path
from typing import cast

from msgspec.structs import replace

from edgenet.bundle.inputs import TooLarge, printable
from edgenet.bundle.manifest import Bundle, open_bundle
from edgenet.clock import now_ms
from edgenet.errors import InputError
from edgenet.fabric.topology.findings import model_mistakes
from edgenet.fabric.topology.fleet import Topology
from edgenet.fabric.topology.schema import Codec, Node, Policy, TopologyFile
from edgenet.fabric.wire.results import Reason, Result
from edgenet.formats.tomlfile import refuse
from edgenet.model.engine.footage import FootagePlayer
from edgenet.model.engine.process import RunFailed
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.stages import Engine
from edgenet.research.lab.reports.drawing import save_with_boxes
from edgenet.research.lab.reports.recorder import Recorder


def one_process(model: str, threshold: str | None, codec: str = "raw") -> tuple[Topology, Bundle]:
    """The topology of the reference: a single node whose thresholds never move."""
    bundle = open_bundle(model)
    early = bundle.stage_count - 1
    try:
        given = [float(word) for word in threshold.strip("[]").split(",")] if threshold is not None else None
    except ValueError:
        given = []
    if given is not None and (len(given) not in (1, early, early + 1) or not all(0 <= value <= 1 for value in given)):
        raise InputError(f"--threshold is {threshold}, but must be one number between 0 and 1, or {early} with commas.")
    limits = given[0] if given and len(given) == 1 else given
    policy = Policy(scheduler="local", adapt="none", threshold=limits, codec=cast(Codec, codec))
    file = TopologyFile(name=bundle.manifest.name, model=model, policy=policy, nodes={"local": Node(role="source")})
    topology = Topology.for_model(file, model, bundle.manifest)
    refuse(model, list(model_mistakes(topology, bundle.manifest)))
    return topology, bundle


def evaluate(bundle: Bundle, recorder: Recorder, draw: Path | None = None) -> None:
    """Into the folder `draw` go the pictures with their boxes."""
    topology, inputs = recorder.topology, recorder.schedule.inputs
    node = topology.only_source()
    own = topology.file.nodes[node]
    engine = Engine(bundle, Processor(own.providers, own.precision, own.threads))
    recorder.providers[node] = f"{engine.provider} {engine.precision}"
    for text in engine.warnings:
        recorder.warn(text)
    start_ms, player = now_ms(), FootagePlayer(engine, topology.thresholds, inputs.fps, topology.codec)
    for number, (_, _, name) in enumerate(recorder.schedule):
        at_ms = now_ms()
        result = Result(id=f"{node}-{number}", input=printable(name), status="ok", model=bundle.model_id, node=node)
        try:
            tensors, verdict = player.infer(engine.prepare(data := inputs.read(name)))
            path = (node,) * (verdict.exit + 1 if verdict else bundle.stage_count)
            result = replace(result, path=path, **engine.task.fields(verdict, tensors))
            if draw:
                save_with_boxes(data, result, draw)
        except (InputError, RunFailed) as error:
            reason = {TooLarge: Reason.TOO_LARGE, RunFailed: Reason.STAGE_FAILED}.get(type(error), Reason.BAD_INPUT)
            result = replace(result, status=reason.status, reason=reason.value, detail=str(error))
        for text in player.take_warnings():
            recorder.warn(text)
        times = {"latency_ms": round(now_ms() - at_ms, 3), "arrival_s": round((at_ms - start_ms) / 1000, 6)}
        recorder.add_result(replace(result, truth=inputs.truth(name), **times))
