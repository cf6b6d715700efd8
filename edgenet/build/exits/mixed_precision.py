"""Stages in both int8 and float32, and the paths that a picture can take through a fleet with both kinds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from edgenet.build.backbones.chain import Step
from edgenet.build.backbones.network import Network, Stages
from edgenet.bundle.manifest import Stage
from edgenet.model.engine.float_stages import from_float, to_float


@dataclass(frozen=True)
class MixedPrecision:
    int8: Stages
    floats: Stages
    # For each stage, the float tensor that each of its `passes` stands for.
    names: list[dict[str, str]]

    @classmethod
    def of(cls, network: Network, int8: Stages, floats: Stages) -> "MixedPrecision | None":
        """Returns None if the int8 and float32 stages are not cut at the same tensors."""
        origin = {one.name: name for name, one in network.quantised.items()}
        for node in network.model.graph.node:
            if node.op_type == "DequantizeLinear" and node.input[0] in origin:
                origin[node.output[0]] = origin[node.input[0]]
        names = [
            {
                name: name if name in in_float.passes and name not in int8.scales else origin.get(name, name)
                for name in part.passes
            }
            for part, in_float in zip(int8.parts, floats.parts, strict=True)
        ]
        is_alike = all({*own.values()} == {*in_float.passes} for own, in_float in zip(names, floats.parts, strict=True))
        return cls(int8, floats, names) if is_alike else None

    @property
    def paths(self) -> dict[str, list[bool]]:
        """The paths to test. Each says which stages are float32. Alternating rounds a token most often."""
        stages = range(len(self.names))
        every = {
            "float32": [True for _ in stages],
            "int8, then float32": [stage > 0 for stage in stages],
            "float32, then int8": [stage == 0 for stage in stages],
            "in turns": [stage % 2 == 1 for stage in stages],
        }
        distinct = {tuple(path): name for name, path in reversed(every.items()) if any(path)}
        return {name: path for name, path in every.items() if name in distinct.values()}

    @cached_property
    def _steps(self) -> tuple[list[Step], list[Step]]:
        return self.int8.steps(), self.floats.steps()

    def steps(self, path: Sequence[bool]) -> list[Step]:
        """Every token is converted as if it crossed a link between the two kinds."""
        steps: list[Step] = []
        for index, is_float in enumerate(path):
            if index and is_float != path[index - 1]:
                before = Stage(file="", scales=self.int8.scales, float_passes=self.names[index - 1])
                steps.append(partial(to_float if is_float else from_float, before))
            steps.append(self._steps[is_float][index])
        return steps
