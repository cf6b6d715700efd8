"""Static int8, stage by stage, kept only where the validation pictures show that it costs little accuracy."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from onnx import ModelProto

from edgenet.build.chain import Columns, run_all, step_of
from edgenet.build.conditioning import round_weights
from edgenet.build.data import DataSet
from edgenet.build.network import Stages
from edgenet.build.progress import Notes, say, track
from edgenet.bundle.manifest import PICTURE_INPUT
from edgenet.engine.quantise import quantise
from edgenet.engine.sessions import RunFailed
from edgenet.errors import InputError
from edgenet.wire.tensors import Tensors

CALIBRATION_PICTURES = 128
PROBE_PICTURES = 128
# An early exit answers only where it is confident, so it may lose this many times more than the last.
EARLY_LENIENCE = 3


def calibration_pictures(data: DataSet) -> Iterator[Tensors]:
    return ({PICTURE_INPUT: data.batch([row])} for row in data.train[:CALIBRATION_PICTURES])


class Quantiser:
    def __init__(self, stages: Stages, data: DataSet, scores: Columns, notes: Notes) -> None:
        """`scores` are those of the float stages on the validation pictures."""
        self._stages, self._data, self._scores, self._notes = stages, data, scores, notes
        self._steps = stages.steps()

    def choose(self, allowed_loss: float) -> tuple[Stages, Columns, list[int]]:
        """The stages, their scores, and which are int8. The stage that it harms most is the first to go back."""
        count = len(self._steps)
        made = {index: best for index in track(range(count), "Quantising") if (best := self._least_harmful(index))}
        losses = [EARLY_LENIENCE * allowed_loss] * (count - 1) + [allowed_loss]
        floors = [accuracy - loss for accuracy, loss in zip(self._accuracies(self._scores), losses, strict=True)]
        stages, scores = self._stages, self._scores
        while made:
            changed = self._with({index: model for index, (_, model) in made.items()})
            tried = changed.scores(self._data, self._data.validation, "Measuring int8")
            accuracies = self._accuracies(tried)
            failed = [exit for exit in range(count) if accuracies[exit] < floors[exit]]
            figures = ", ".join(f"{accuracy:.1%}" for accuracy in accuracies)
            say(f"With stages {', '.join(map(str, made))} in int8: {figures}; {'too low' if failed else 'kept'}")
            if not failed:
                stages, scores = changed, tried
                break
            del made[max((index for index in made if index <= failed[0]), key=lambda index: made[index][0])]
        if not made:
            self._notes.warn("No stage is int8: each cost too much accuracy, or could not be quantised.")
        return stages, scores, list(made)

    def _with(self, models: Mapping[int, ModelProto]) -> Stages:
        parts = [replace(part, model=models.get(index, part.model)) for index, part in enumerate(self._stages.parts)]
        return replace(self._stages, parts=parts)

    def _accuracies(self, scores: Columns) -> list[float]:
        return [float((logits.argmax(axis=1) == self._data.truth[self._data.validation]).mean()) for logits in scores]

    def _least_harmful(self, index: int) -> tuple[float, ModelProto] | None:
        """Of a scale for each channel and one for each tensor, the one that moves the logits less, and by how much."""
        model, rows = self._stages.parts[index].model, self._data.validation[:PROBE_PICTURES]
        names = [tensor.name for tensor in model.graph.input]
        # Eight bits are too coarse for logits, on which thresholds depend.
        last = [node.name for node in model.graph.node if node.op_type in ("Conv", "Gemm", "MatMul")][-1:]
        variants = []
        for per_channel in (True, False):
            try:
                rounded = round_weights(model, self._inputs(index, names), per_channel)
                variant = quantise(rounded, self._inputs(index, names), per_channel, last)
                steps = [*self._steps[:index], step_of(variant), *self._steps[index + 1 :]]
                pairs = zip(run_all(steps, self._stages.logits, self._data, rows), self._scores, strict=True)
            except (RunFailed, InputError) as error:
                say(f"Stage {index} cannot be quantised: {error}")
                continue
            harm = sum(float(((got - exact[: len(rows)]) ** 2).mean() / (exact.var() + 1e-12)) for got, exact in pairs)
            variants.append((harm, variant))
        return min(variants, key=lambda variant: variant[0], default=None)

    def _inputs(self, index: int, names: Sequence[str]) -> Iterator[Tensors]:
        for known in map(dict, calibration_pictures(self._data)):
            for step in self._steps[:index]:
                known.update(step(known))
            yield {name: known[name] for name in names}
