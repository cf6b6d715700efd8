"""The forest's error on networks that it has never seen."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
import torchvision
from harness import Bench, output_of

from edgenet.build.backbones.export import export
from edgenet.build.backbones.survey import survey
from edgenet.model.engine.operators import operator_ms
from edgenet.research.plan.profile import read_profile
from edgenet.research.plan.profiling.forest import Forest
from edgenet.research.plan.profiling.layers import Found, layers_of

NETWORKS = ("alexnet", "resnet18", "resnet50", "mobilenet_v2", "squeezenet1_1", "googlenet", "regnet_x_400mf")
IMAGE = {"image": np.random.default_rng(0).normal(size=(1, 3, 224, 224)).astype(np.float32)}


def time_of(found: Found, times: dict[str, float]) -> float | None:
    """ONNX Runtime names a fused operator after one of its parts, or after a tensor that one gives."""
    stems = [name for node in found.nodes for name in (node.name, node.output[0])]
    names = [name for stem in stems for name in (stem, f"{stem}_nchwc", f"{stem}_bn_nchwc", f"fused {stem}")]
    return next((times[name] for name in names if name in times), None)


def compare(bench: Bench, folder: Path) -> None:
    output_of("profile", "single", "--set", "nodes.cam1.threads=1", "--calibrate", "--out", folder / "profile.json")
    calibration = read_profile(folder / "profile.json").calibration["cam1"]
    forest, rows, everything = Forest("cam1", calibration), [], []
    for name in NETWORKS:
        how = {"init_weights": False} if name == "googlenet" else {}
        model = export(
            torchvision.models.get_model(name, **how).eval(), {"image": torch.zeros(2, 3, 224, 224)}, ["scores"]
        )
        times = operator_ms(onnx.ModelProto.SerializeToString(model), IMAGE, 1, 15)
        layers = layers_of(*survey(model, IMAGE))
        predicted = forest.ms([one.layer for one in layers])
        errors = [
            abs(ms / real - 1) for one, ms in zip(layers, predicted, strict=True) if (real := time_of(one, times))
        ]
        everything += errors
        rows.append(
            (
                name,
                f"{len(errors)} of {len(layers)}",
                f"{np.median(errors):.1%}",
                f"{predicted.sum() / sum(times.values()) - 1:+.1%}",
            )
        )
    rows.append(("All", len(everything), f"{np.median(everything):.1%}", ""))
    header = ("Network", "Layers compared", "Median error", "Error of their sum")
    bench.table(f"After a calibration of {len(calibration.rows)} made-up layers", header, rows)


def measure(bench: Bench) -> None:
    with tempfile.TemporaryDirectory() as folder:
        compare(bench, Path(folder))
