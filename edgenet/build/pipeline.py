"""A build from end to end: data, training, export, the cut into stages, and the check of the result."""

from pathlib import Path

import numpy as np
import onnx
import torch
import torchvision

from edgenet.build.data import load_data
from edgenet.build.export import export
from edgenet.build.joint import Tapped, WithExits, train_jointly
from edgenet.build.recipe import Recipe
from edgenet.bundle.manifest import Bundle, Manifest, Stage, seal, write_manifest
from edgenet.bundle.pictures import Preprocess
from edgenet.cut.flow import Flow
from edgenet.cut.parts import split
from edgenet.engine.sessions import Processor
from edgenet.engine.stages import INPUT, Engine
from edgenet.errors import EdgenetError


def build_bundle(recipe: Recipe, out: Path) -> Bundle:
    work = out.with_name(f"{out.name}.work")
    work.mkdir(parents=True, exist_ok=True)
    mean, std = tuple(recipe.mean or [0.0]), tuple(recipe.std or [1.0])
    preprocess = Preprocess(height=recipe.size, width=recipe.size, channels=recipe.channels, mean=mean, std=std)
    data = load_data(recipe, preprocess, work)
    torch.manual_seed(recipe.seed)
    name = recipe.backbone.removeprefix("torchvision:")
    backbone = torchvision.models.get_model(name, num_classes=len(data.labels), **recipe.backbone_options)
    example = torch.from_numpy(data.batch(data.train[:2]))
    network = WithExits(Tapped(backbone, recipe.exits), example, len(data.labels), recipe.heads)
    train_jointly(network, data, recipe, work)

    exits = [f"exit{index}" for index in range(len(recipe.exits) + 1)]
    flow = Flow(export(network, {INPUT: example}, exits))
    out.mkdir(exist_ok=True)
    stages = []
    for index, part in enumerate(split(flow, [[name] for name in exits])):
        stages.append(Stage(file=f"stage{index}.onnx", passes=part.passes, logits=exits[index]))
        onnx.save(part.model, out / stages[-1].file)
    thresholds = (recipe.threshold,) * len(recipe.exits)
    labels = tuple(data.labels)
    manifest = Manifest(
        name=recipe.name, labels=labels, preprocess=preprocess, stages=tuple(stages), thresholds=thresholds
    )
    bundle = seal(out, manifest)
    engine = Engine(bundle, Processor(["cpu"]))
    for row in data.validation[:16]:
        tensors = {INPUT: data.batch(np.array([row]))}
        with torch.no_grad():
            expected = network(torch.from_numpy(tensors[INPUT]))
        for index, scores in enumerate(expected):
            passed, verdict = engine.run(index, tensors)
            tensors = dict(passed)
            if verdict is None or abs(verdict.confidence - float(scores.softmax(1).max())) > 1e-3:
                raise EdgenetError(f"The exported exit {index} does not match the trained network.")
    write_manifest(bundle)
    return bundle
