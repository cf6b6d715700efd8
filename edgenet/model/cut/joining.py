"""Joins stages that were cut from one graph, so that ONNX Runtime runs them as one again."""

from collections.abc import Collection, Sequence

from onnx import ModelProto, compose, helper


def joined(stages: Sequence[ModelProto], passes: Collection[str]) -> ModelProto:
    """Joins stages of one opset. The outputs are the last stage's, and any `passes` that an earlier stage makes."""
    # Stages share the names of their inputs and outputs, but each has its own copy of any weight that it needs.
    graphs = [
        compose.add_prefix_graph(one.graph, f"{index}/", rename_inputs=False, rename_outputs=False)
        for index, one in enumerate(stages)
    ]
    made = {tensor.name: tensor for graph in graphs for tensor in graph.output}
    taken = {tensor.name: tensor for graph in graphs for tensor in graph.input if tensor.name not in made}
    kept = {*passes, *(tensor.name for tensor in graphs[-1].output)}
    whole = helper.make_graph(
        [node for graph in graphs for node in graph.node],
        stages[0].graph.name,
        list(taken.values()),
        [tensor for name, tensor in made.items() if name in kept],
        [weight for graph in graphs for weight in graph.initializer],
        sparse_initializer=[weight for graph in graphs for weight in graph.sparse_initializer],
    )
    opsets = {entry.domain: entry for one in stages for entry in one.opset_import}
    functions = {(function.domain, function.name): function for one in stages for function in one.functions}
    return helper.make_model(
        whole,
        ir_version=max(one.ir_version for one in stages),
        opset_imports=list(opsets.values()),
        functions=list(functions.values()),
        producer_name="edgenet",
    )
