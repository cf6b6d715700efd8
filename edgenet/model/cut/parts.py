"""Cuts an ONNX model into a chain of self-contained models."""

from collections.abc import Collection, Sequence
from copy import deepcopy
from dataclasses import dataclass

from onnx import ModelProto, helper

from edgenet.errors import InputError
from edgenet.model.cut.flow import Flow
from edgenet.model.cut.graft import TO_NCHW, TO_NHWC, rename


@dataclass(frozen=True)
class Part:
    model: ModelProto
    # Every tensor that is alive after this part, including those that only pass through it.
    passes: tuple[str, ...]


def split(flow: Flow, ends: Sequence[Sequence[str]], results: Collection[str] = ()) -> list[Part]:
    """Part i computes the tensors `ends[i]`, and whatever they need that no earlier part computed.

    The `results` are passed along to the end of the chain, wherever they are made.
    """
    known = set(flow.inputs)
    plans = []
    for names in ends:
        nodes = sorted(flow.ancestors(names, known))
        taken = {name for index in nodes for name in flow.reads[index] if name in known}
        made = [name for index in nodes for name in flow.nodes[index].output if name in flow.activations]
        known.update(made)
        plans.append((names, nodes, taken, made))
    parts: list[Part] = []
    alive = set(results)
    for names, nodes, taken, made in reversed(plans):
        outputs = [name for name in made if name in alive or name in names]
        outputs += [name for name in names if name not in flow.activations]
        parts.append(Part(extract(flow, nodes, sorted(taken), outputs), tuple(sorted(alive))))
        alive = (alive - set(outputs)) | taken
    return parts[::-1]


def with_channels_last(part: Part, names: Collection[str]) -> Part:
    """Returns the part with the named input and output feature maps in channels-last order."""
    graph = (model := deepcopy(part.model)).graph
    for is_input, declared in [(True, one) for one in graph.input] + [(False, one) for one in graph.output]:
        if (name := declared.name) in names:
            rename(graph, name, inner := f"{name}/nchw")
            declared.name, axes = name, declared.type.tensor_type.shape.dim
            moved = [deepcopy(axes[axis]) for axis in TO_NHWC]
            del axes[:]
            axes.extend(moved)
            if is_input:
                graph.node.insert(0, helper.make_node("Transpose", [name], [inner], perm=TO_NCHW))
            else:
                graph.node.append(helper.make_node("Transpose", [inner], [name], perm=TO_NHWC))
    return Part(model, part.passes)


def pruned(model: ModelProto) -> ModelProto:
    """Returns the model without the operators that no output needs, and without an unused `ai.onnx.ml` domain."""
    flow = Flow(model)
    kept = extract(flow, sorted(flow.ancestors(flow.outputs)), flow.inputs, flow.outputs)
    if not any(node.domain == "ai.onnx.ml" for node in kept.graph.node):
        kept.ClearField("opset_import")
        kept.opset_import.extend(entry for entry in model.opset_import if entry.domain != "ai.onnx.ml")
    return kept


def extract(flow: Flow, nodes: Sequence[int], inputs: Sequence[str], outputs: Sequence[str]) -> ModelProto:
    source = flow.model
    if untyped := [name for name in (*inputs, *outputs) if name not in flow.types]:
        raise InputError(f"cannot cut at {untyped[0]}: its type is not known")
    used = {name for index in nodes for name in flow.reads[index]} | set(outputs)
    declared = [flow.types[name] for name in inputs]
    if source.ir_version < 4:  # Before IR version 4, each weight had to be listed as an input too.
        weights = used - flow.activations
        declared += [tensor for tensor in source.graph.input if tensor.name in weights]
    graph = helper.make_graph(
        [flow.nodes[index] for index in nodes],
        source.graph.name or "stage",
        declared,
        [flow.types[name] for name in outputs],
        [tensor for tensor in source.graph.initializer if tensor.name in used],
        sparse_initializer=[tensor for tensor in source.graph.sparse_initializer if tensor.values.name in used],
    )
    return helper.make_model(
        graph,
        ir_version=source.ir_version,
        opset_imports=source.opset_import,
        functions=source.functions,
        producer_name="edgenet",
    )
