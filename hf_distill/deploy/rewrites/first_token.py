"""Where the head reads the first token alone, the last layer is computed for that token alone."""

from typing import Any

import onnx_ir as ir

from hf_distill.deploy.rewrites.building import Builder, constant

ELEMENTWISE = {"Add", "Cast", "Div", "Erf", "Gelu", "Identity", "Mul", "Pow", "Relu", "Sigmoid", "Sub", "Sum", "Tanh"}
TOKEN_INPUTS = {"MatMul": [0], "LayerNormalization": [0], "Attention": [0, 3]}
"""The inputs whose next-to-last axis runs over the output's tokens. Attention's are the query and the mask."""
TOKEN_AXIS = -2


def keep_first_token(model: ir.Model) -> bool:
    """Walk back from the head. A node that treats tokens apart, and whose readers need only the first, joins them."""
    build, changed = Builder(model.graph), False
    needing_first = {(node, 0) for node in model.graph if _picks_first_token(node)}
    for node in reversed(list(model.graph)):
        for output in node.outputs:
            uses = [tuple(use) for use in output.uses()]
            if not (narrow := [use for use in uses if use in needing_first]):
                continue
            if narrow == uses and not output.is_graph_output() and (inputs := _token_inputs(node)):
                needing_first |= {(node, index) for index in inputs}
                output.shape, changed = None, True
            else:
                first = build("Slice", output, [0], [1], [TOKEN_AXIS])
                for reader, index in narrow:
                    reader.replace_input_with(index, first)
    return changed


def _picks_first_token(node: ir.Node) -> bool:
    if node.op_type != "Gather" or node.attributes.get_int("axis") != 1:
        return False
    index = constant(node.inputs[1])
    return index is not None and index.numpy().tolist() == 0


def _token_inputs(node: Any) -> list[int]:
    if node.op_type in ELEMENTWISE:
        return [index for index, value in enumerate(node.inputs) if constant(value) is None]
    return TOKEN_INPUTS.get(node.op_type, [])
