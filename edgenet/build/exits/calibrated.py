"""Calibrates the stages' temperatures and thresholds, scores the result, and writes the stages' files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from msgspec.structs import replace

from edgenet.build.backbones.chain import Columns, run_all
from edgenet.build.backbones.network import CHECKED_PICTURES, Stages
from edgenet.build.compression.bottleneck import TrainedBottleneck
from edgenet.build.data.pictures import DataSet, Indices
from edgenet.build.exits.frontier import Exit, default_point, fit_temperature, frontier, outcome, point_at
from edgenet.build.exits.mixed_precision import MixedPrecision
from edgenet.build.recipe import Recipe
from edgenet.bundle.manifest import PICTURE_INPUT, Bottleneck, Bundle, OperatingPoint, Stage
from edgenet.errors import EdgenetError
from edgenet.formats import plots
from edgenet.model.engine.opsets import save_stage
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.stages import Engine

PLOT = "frontier.svg"
MIXED_PICTURES = 2000


class Calibrated:
    def __init__(
        self,
        stages: Stages,
        costs: list[float],
        data: DataSet,
        recipe: Recipe,
        own_last: bool,
        cross_validated: tuple[Indices, Columns] | None = None,
    ) -> None:
        """`costs` is the compute up to each exit. With `own_last`, the truth is the last exit's own answer."""
        self.stages, self.costs, self._data = stages, costs, data
        self._mixed: MixedPrecision | None = None
        self._outputs, count = [*stages.logits, *stages.checks], len(stages.logits)
        truth = data.truth[data.validation]
        columns = run_all(stages.steps(), self._outputs, data, data.validation, "Measuring each exit")
        if cross_validated:
            # The out-of-distribution checks were fitted to the training pictures, so assume that those pass.
            more = [*cross_validated[1], *(np.zeros((len(cross_validated[0]), 1)) for _ in stages.checks)]
            truth, columns = (
                np.concatenate([truth, cross_validated[0]]),
                list(map(np.concatenate, zip(columns, more, strict=True))),
            )
        self.temperatures = [fit_temperature(logits, truth) for logits in columns[:count]]
        if own_last:
            self.temperatures[-1] = 1.0
        elif cross_validated:  # Fit the last exit on validation only: a kept head may have seen the training pictures.
            self.temperatures[-1] = fit_temperature(
                columns[count - 1][: len(data.validation)], data.truth[data.validation]
            )
        # Each exit's results on the validation pictures, followed by any cross-validated training pictures.
        self.validation = self._exits(columns, truth)
        self.frontier = frontier(self.validation, costs)
        if recipe.threshold is None:
            self.default = default_point(self.validation, costs, self.frontier, recipe.allowed_loss, data.is_footage)
        else:
            self.default = point_at(self.validation, costs, [recipe.threshold] * (count - 1))

    def add_float_stages(self, mixed: MixedPrecision, recipe: Recipe) -> dict[str, Any]:
        """Raises the default thresholds until they hold on each mixed-precision path. Returns each path's figures."""
        rows, self._mixed = self._data.validation[:MIXED_PICTURES], mixed
        paths = {
            name: self._exits(
                run_all(mixed.steps(path), self._outputs, self._data, rows, f"Measuring the path {name}"),
                self._data.truth[rows],
            )
            for name, path in mixed.paths.items()
        }
        own = [Exit(one.confidence[: len(rows)], one.right[: len(rows)]) for one in self.validation]

        def holds(point: OperatingPoint) -> bool:
            """Whether each path loses no more than is allowed, or no more than int8 does on this sample."""
            first, *others = (
                one[-1].accuracy - point_at(one, self.costs, point.thresholds).accuracy
                for one in (own, *paths.values())
            )
            return max(others) <= max(first, recipe.allowed_loss) + 1e-9

        if recipe.threshold is None:
            dearer = [point for point in self.frontier if point.compute > self.default.compute]
            never = point_at(self.validation, self.costs, [1.0] * (len(self.costs) - 1))
            self.default = next(filter(holds, (self.default, *dearer)), never)
        return {name: self.figures(exits) for name, exits in {"int8": own, **paths}.items()}

    def _exits(self, columns: Columns, truth: Indices) -> list[Exit]:
        count = len(self.temperatures)
        refused: list[Any] = [scores.ravel() > 0 for scores in columns[count:]] or [False] * count
        return [Exit.of(columns[index], truth, heat, refused[index]) for index, heat in enumerate(self.temperatures)]

    @property
    def held_out(self) -> list[Exit]:
        """Each exit's results on the validation pictures alone."""
        count = len(self._data.validation)
        return [Exit(one.confidence[:count], one.right[:count]) for one in self.validation]

    def measure(self, rows: Indices, title: str, codec: TrainedBottleneck | None = None) -> dict[str, Any]:
        """Returns the figures of each exit and of the default thresholds on these pictures."""
        steps = self.stages.steps()
        steps[1:1] = [codec.round_trip()] if codec else []
        blocks = np.array_split(rows, 1 + len(rows) // 10_000)
        each = [
            self._exits(run_all(steps, self._outputs, self._data, block, title), self._data.truth[block])
            for block in blocks
        ]
        return self.figures([Exit.joined(parts) for parts in zip(*each, strict=True)])

    def figures(self, exits: Sequence[Exit]) -> dict[str, Any]:
        point = point_at(exits, self.costs, self.default.thresholds)
        taken, _ = outcome(exits, point.thresholds)
        refused = (taken == len(exits) - 1) & (exits[-1].confidence == 0)
        return {
            **({"refused": round(float(refused.mean()), 5)} if self.stages.checks else {}),
            "pictures": len(taken),
            "exit_accuracy": [round(exit.accuracy, 5) for exit in exits],
            "exit_share": (np.bincount(taken, minlength=len(exits)) / len(taken)).round(5).tolist(),
            "accuracy": point.accuracy,
            "compute": point.compute,
        }

    def write(self, folder: Path, codecs: Mapping[str, TrainedBottleneck], measure: str) -> tuple[Stage, ...]:
        stages, bottlenecks = [], {}
        for name, codec in codecs.items():
            ending = f"1{name.removeprefix('bottleneck')}.onnx"
            bottlenecks[name] = Bottleneck(tensor=codec.tensor, encoder=f"encoder{ending}", decoder=f"decoder{ending}")
            onnx.save(codec.encoder, folder / bottlenecks[name].encoder)
            onnx.save(codec.decoder, folder / bottlenecks[name].decoder)
        for index, (part, logits) in enumerate(zip(self.stages.parts, self.stages.logits, strict=True)):
            stage = Stage(
                file=f"stage{index}.onnx",
                passes=part.passes,
                logits=logits,
                temperature=self.temperatures[index],
                ood_score=self.stages.checks[index] if self.stages.checks else None,
                scales={name: self.stages.scales[name] for name in part.passes if name in self.stages.scales},
            )
            opset = save_stage(part.model, folder / stage.file)
            if mixed := self._mixed:
                opset = max(opset, save_stage(mixed.floats.parts[index].model, folder / (file := f"float{index}.onnx")))
                stage = replace(stage, float_file=file, float_passes=mixed.names[index])
            stages.append(replace(stage, opset=opset, **(bottlenecks if index == 1 else {})))
        series = {"frontier": [(100 * point.compute, 100 * point.accuracy) for point in self.frontier]}
        series["default"] = [(100 * self.default.compute, 100 * self.default.accuracy)]
        for index, (cost, exit) in enumerate(zip(self.costs, self.validation, strict=True)):
            series[f"exit {index} alone"] = [(100 * cost, 100 * exit.accuracy)]
        most = 100 * max(1.0, self.costs[-1])
        plot = plots.Lines(series, "time, % of the whole backbone's", f"validation {measure}, %", most, from_zero=False)
        (folder / PLOT).write_text(plot.svg(), encoding="utf-8")
        return tuple(stages)

    def verify(self, bundle: Bundle) -> None:
        """Checks that the written files, run as an agent runs them, give the confidences that were measured."""
        engine = Engine(bundle, Processor(["cpu"], threads=1))
        for place, row in enumerate(self._data.validation[:CHECKED_PICTURES]):
            tensors = {PICTURE_INPUT: self._data.batch([row])}
            for index, exit in enumerate(self.validation):
                passed, verdict = engine.run(index, tensors)
                tensors = dict(passed)
                if verdict is None or abs(engine.task.exit_confidence(verdict) - exit.confidence[place]) > 1e-3:
                    raise EdgenetError(f"Exit {index} of the written bundle does not answer as it did when measured.")
        if self._mixed:  # Loading the float stages runs each of them once.
            Engine(bundle, Processor(["cpu"], "fp32", threads=1))
