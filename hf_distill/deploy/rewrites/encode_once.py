"""An encoder-decoder in one graph, whose encoder runs only while the cache is empty."""

from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir

from hf_distill.deploy.rewrites.building import Builder, constant


def encode_once(model: ir.Model, encoded: Sequence[ir.Value], earlier: Sequence[ir.Value]) -> None:
    """`encoded` are the outputs that the encoder leads to, and `earlier` the inputs that bring them back."""
    graph, build = model.graph, Builder(model.graph)
    _read_batch_size_from_the_input(graph, build, encoded)
    others = [each for each in graph.outputs if each not in encoded]
    moved = _leading_to(encoded, ()) - _leading_to(others, encoded)
    later_uses = [[use for use in value.uses() if use.node not in moved] for value in encoded]
    in_order = [node for node in graph if node in moved]
    graph.remove(in_order)

    is_first = build("Equal", build("Size", earlier[0]), 0)
    choice = ir.node("If", [is_first], num_outputs=len(encoded))
    graph.append(choice)
    for value, chosen, uses in zip(encoded, choice.outputs, later_uses):
        for use in uses:
            use.node.replace_input_with(use.idx, chosen)
        graph.outputs[graph.outputs.index(value)] = chosen
        chosen.name, value.name = value.name, f"{value.name}.computed"
        chosen.type, chosen.shape = value.type, value.shape
    copies = [ir.node("Identity", [value]) for value in earlier]
    for copy, value in zip(copies, earlier):
        copy.outputs[0].name, copy.outputs[0].type = f"{value.name}.kept", value.type
    branches = {"then_branch": (encoded, in_order), "else_branch": ([each.outputs[0] for each in copies], copies)}
    for name, (outputs, nodes) in branches.items():
        choice.attributes.add(ir.AttrGraph(name, ir.Graph([], outputs, nodes=nodes, name=name)))


def _read_batch_size_from_the_input(graph: ir.Graph, build: Builder, encoded: Sequence[ir.Value]) -> None:
    """transformers 4 reshapes the encoder's keys by the decoder's batch size, which would tie them to each step."""
    for node in _leading_to(encoded, ()):
        shape = node.inputs[0].producer() if node.op_type == "Gather" and node.inputs[0] is not None else None
        if shape is not None and shape.op_type == "Shape" and _is_zero(node.inputs[1]):
            node.replace_input_with(0, build("Shape", graph.inputs[0]))


def _is_zero(value: ir.Value | None) -> bool:
    return (given := constant(value)) is not None and given.numpy().tolist() == 0


def _leading_to(values: Iterable[ir.Value | None], ends: Collection[ir.Value]) -> set[ir.Node]:
    found, waiting = set[ir.Node](), list(values)
    while waiting:
        value = waiting.pop()
        if value is not None and value not in ends and (node := value.producer()) and node not in found:
            found.add(node)
            waiting += node.inputs
    return found
