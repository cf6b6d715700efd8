"""A bundle's application graph: each stage is one switch subgraph, and the edges between stages are its bridges.

A gate reads the best answer so far, and fires the stage's layers once or not at all. A static edge carries that answer
past the layers, so each stage gives exactly one self-contained token.
"""

import itertools
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from edgenet.bundle.inputs import InputSet, printable
from edgenet.bundle.manifest import Bundle, open_bundle
from edgenet.errors import InputError
from edgenet.fabric.wire.messages import Verdict
from edgenet.model.engine.stages import Engine
from edgenet.model.tasks import task_for
from edgenet.model.tasks.task import Task, leaves_at
from edgenet.release import DEMO_IMAGES
from edgenet.research.dataflow.behaviours import Behaviour, Instance, Setting, Values
from edgenet.research.dataflow.graph import Actor, Graph
from edgenet.research.dataflow.schema import BundleKeys

Token = dict[str, Any]


def add_bundle(graph: Graph, keys: BundleKeys) -> None:
    bundle = open_bundle(keys.model)
    if bundle.manifest.model_starts:
        raise InputError(f"bundle.model: {keys.model} is a cascade, which only agents run. Name one of its models.")
    early, labels = bundle.stage_count - 1, bundle.manifest.labels
    given = keys.threshold if keys.threshold is not None else list(bundle.manifest.thresholds)
    thresholds = given if isinstance(given, list) else [given] * early
    if len(thresholds) not in (early, early + 1):
        raise InputError(f"bundle.threshold has {len(thresholds)} values, but the model has {early} early exits.")
    graph.actor("camera", _camera, args={"keys": keys, "labels": labels, "ids": bundle.manifest.label_ids})
    previous, task = "camera.token", task_for(bundle.manifest)
    for stage in range(bundle.stage_count):
        gate, switch, layers, select = (f"{role}{stage}" for role in ("gate", "switch", "layers", "select"))
        graph.actor(gate, _gate, args={"thresholds": thresholds, "task": task})
        graph.actor(switch, _switch)
        graph._add(layers, Actor(_Layers(bundle, stage), stateless=True))
        graph.actor(select, _select)
        graph.edge(previous, f"{gate}.before")
        graph.edge(f"{gate}.token", f"{switch}.token")
        graph.edge(f"{switch}.best", f"{select}.best")
        graph.edge(f"{switch}.data", f"{layers}.data")
        graph.edge(f"{layers}.made", f"{select}.made")
        graph.control(f"{gate}.run", [f"{switch}.data", f"{layers}.data", f"{layers}.made", f"{select}.made"])
        previous = f"{select}.token"
    graph.actor("answers", _answer, args={"task": task})
    graph.edge(previous, "answers.token")


def _camera(keys: BundleKeys, labels: tuple[str, ...], ids: tuple[str, ...]) -> Iterator[Token]:
    """Yields each picture once. With `keys.rate`, repeats the pictures at that rate without end."""
    inputs, start = InputSet(Path(keys.inputs or DEMO_IMAGES), labels, not labels, ids), time.monotonic()
    for number, name in enumerate(itertools.cycle(inputs.names) if keys.rate else inputs.names):
        time.sleep(max(0.0, start + number / keys.rate - time.monotonic()) if keys.rate else 0)
        token = {"input": printable(name), "truth": inputs.truth(name), "verdict": None, "detail": None}
        try:
            read: Token = {"data": inputs.read(name)}
        except InputError as error:
            read = {"data": None, "detail": str(error)}
        yield token | read


def _gate(before: Token, thresholds: list[float], task: Task) -> Values:
    verdict = before["verdict"]
    is_done = before["detail"] or (
        verdict and leaves_at(task, msgspec.convert(verdict, Verdict), thresholds[verdict["exit"]])
    )
    return {"token": before, "run": 0 if is_done else 1}


def _switch(token: Token, run: int) -> Values:
    return {"best": token | {"data": None}, "data": [token["data"]] * run}


def _select(best: Token, made: list[Token]) -> Token:
    return best | made[0] if made else best


def _answer(token: Token, task: Task) -> Token:
    if token["detail"]:
        return {"input": token["input"], "status": "error", "detail": token["detail"]}
    answer = task.fields(token["verdict"] and msgspec.convert(token["verdict"], Verdict), token["data"])
    return {"input": token["input"], "status": "ok", **answer, "truth": token["truth"]}


@dataclass(frozen=True)
class _Layers(Behaviour):
    bundle: Bundle
    stage: int

    def initialise(self, setting: Setting) -> Instance:
        engine = Engine(self.bundle, setting.processor, [self.stage])
        for text in engine.warnings:
            logging.getLogger("edgenet").warning("%s: %s", setting.name, text)
        return _Stage(engine, self.stage)


class _Stage(Instance):
    def __init__(self, engine: Engine, stage: int) -> None:
        self._engine, self._stage = engine, stage

    def fire(self, values: Values) -> Values:
        (data,), engine, stage = values["data"], self._engine, self._stage
        try:
            tensors, verdict = engine.run(stage, engine.from_token(stage, data) if stage else engine.prepare(data))
        except InputError as error:
            return {"made": [{"detail": str(error)}]}
        return {
            "made": [
                {"data": engine.as_token(stage + 1, tensors)}
                | ({"verdict": msgspec.to_builtins(verdict)} if verdict else {})
            ]
        }
