"""What the rewrites share."""

from typing import Any

import numpy as np
import onnx_ir as ir


class Builder:
    """Adds nodes to a graph, in any order: the graph is sorted and pruned after each rewrite."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """The output of a new node. An input that is not a value of the graph becomes a constant."""
        values = [each if isinstance(each, ir.Value) else self.constant(each) for each in inputs]
        node = ir.node(operator, values, attributes)
        self.graph.append(node)
        return node.outputs[0]

    def constant(self, value: Any) -> ir.Value:
        return self("Constant", value=ir.tensor(np.asarray(value)))


def producer(value: ir.Value | None, *operators: str) -> Any:
    """The node that makes the value, if it is one of these operators."""
    node = value.producer() if value is not None else None
    return node if node is not None and node.op_type in operators else None


def constant(value: ir.Value | None) -> Any:
    """The value as a tensor, if it is known before the graph runs."""
    return ir.convenience.get_const_tensor(value) if value is not None else None


def replace(old: ir.Value, new: ir.Value) -> None:
    """The new value takes over the old one's readers and its name, by which two graphs are matched later."""
    ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)
    new.name, old.name = old.name, f"{old.name}.replaced"
    new.type, new.shape = old.type, old.shape
