"""An ONNX model as actors: one for each operator, or neighbours merged back into modules."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from edgenet.build.data.preprocessing import PictureOptions
from edgenet.build.split import PlainModel
from edgenet.errors import InputError
from edgenet.model.cut.flow import Flow
from edgenet.model.cut.parts import split
from edgenet.research.dataflow import schema
from edgenet.research.dataflow.behaviours import OnnxBehaviour


@dataclass
class Pieces:
    actors: dict[str, OnnxBehaviour] = field(default_factory=dict)
    edges: list[schema.Edge] = field(default_factory=list)
    # For each input and output of the whole model: the matching ports of the parts.
    aliases: dict[str, list[str]] = field(default_factory=dict)


def take_apart(name: str, path: Path, keys: schema.ActorKeys) -> Pieces:
    model = PlainModel(path, PictureOptions(), [], None)
    flow = model.flow
    if keys.parts == "operators":
        ends = _operator_ends(flow, keys.merge, name)
    elif keys.merge:
        raise InputError(f'actor {name}: merge needs parts = "operators".')
    else:
        ends = {number: list(cut.tensors) for number, cut in enumerate(model.choose(keys.parts, [], share_inputs=True))}
        ends[len(ends)] = flow.outputs
    folder, pieces = tempfile.TemporaryDirectory(prefix="edgenet-"), Pieces()
    maker: dict[str, str] = {}
    for number, part in zip(ends, split(flow, list(ends.values()), flow.outputs), strict=True):
        actor, file = f"{name}-{number}", Path(folder.name, f"{number}.onnx")
        takes, gives = (
            [tensor.name for tensor in part.model.graph.input],
            [tensor.name for tensor in part.model.graph.output],
        )
        onnx.save(part.model, file)
        pieces.actors[actor] = OnnxBehaviour(file, (takes, gives), frozenset(gives) - set(flow.outputs), folder)
        for tensor in takes:
            if tensor in maker:
                size = model.bytes_of(tensor) if all(None not in spec.shape for spec in model.specs) else None
                source, sink = f"{maker[tensor]}.{tensor}", f"{actor}.{tensor}"
                pieces.edges.append(schema.Edge(source=source, sink=sink, token_bytes=size))
            else:
                pieces.aliases.setdefault(f"{name}.{tensor}", []).append(f"{actor}.{tensor}")
        maker |= dict.fromkeys(gives, actor)
    pieces.aliases |= {f"{name}.{tensor}": [f"{maker[tensor]}.{tensor}"] for tensor in flow.outputs if tensor in maker}
    return pieces


def _operator_ends(flow: Flow, merge: list[list[int]], name: str) -> dict[int, list[str]]:
    """Returns the tensors that each module must output. The key is the number of the module's first operator."""
    needed = flow.ancestors(flow.outputs)
    order = [index for index in flow.active_nodes if index in needed]
    module = list(range(len(order)))
    end = -1
    for pair in sorted(merge):
        if len(pair) != 2 or not end < pair[0] <= pair[1] < len(order):
            raise InputError(
                f"actor {name}: merge has {pair}, but needs [first, last] pairs of operators 0 to {len(order) - 1} "
                "that do not overlap."
            )
        first, end = pair
        module[first : end + 1] = [first] * (end + 1 - first)
    last_reader = {tensor: module[place] for place, index in enumerate(order) for tensor in flow.reads[index]}
    last_reader |= dict.fromkeys(flow.outputs, len(order))
    ends: dict[int, list[str]] = {}
    for first, index in zip(module, order, strict=True):
        ends.setdefault(first, []).extend(one for one in flow.nodes[index].output if last_reader.get(one, -1) > first)
    return ends
