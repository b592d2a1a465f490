"""The dozen nodes of plain attention as ONNX's own `Attention` operator."""

from typing import Any

import numpy as np
import onnx_ir as ir

from hf_distill.deploy.rewrites.building import Builder, constant, producer, replace

OPSET = 23
BY_HEAD, BY_HEAD_TRANSPOSED = [0, 2, 1, 3], [0, 2, 3, 1]


def fuse_attention(model: ir.Model, heads: int) -> bool:
    """Attention with rotary or relative positions does not match, and stays as it is."""
    graph, build = model.graph, Builder(model.graph)
    found = [match for node in graph if node.op_type == "Reshape" and (match := _match(node))]
    tokens = next((each for each in graph.inputs if each.name == "attention_mask"), None)
    if not found or tokens is None:
        return False
    real = build("Unsqueeze", build("Cast", tokens, to=ir.DataType.BOOL), [1, 2])
    # ONNX Runtime wants a row of the mask for each query.
    square = build("Concat", [1, 1], build("Shape", tokens, start=1), [1], axis=0)
    mask = build("Expand", build("Where", real, np.float32(0), np.finfo(np.float32).min), square)
    for output, (query, key, value), scale in found:
        replace(output, build("Attention", query, key, value, mask, q_num_heads=heads, kv_num_heads=heads, scale=scale))
    graph.opset_imports[""] = max(graph.opset_imports[""], OPSET)
    return True


def _match(joining: Any) -> tuple[ir.Value, list[ir.Value], float] | None:
    """From the node that joins the heads, back to the query, key and value before they were split."""
    heads, order, _ = _before_layout(joining.inputs[0])
    mixing = producer(heads, "MatMul")
    softmax = mixing and producer(mixing.inputs[0], "Softmax")
    masking = softmax and producer(softmax.inputs[0], "Add", "Where")
    if not masking or order != BY_HEAD:
        return None
    scores, _, scale = _before_layout(masking.inputs[0 if masking.op_type == "Add" else 2])
    if not (scoring := producer(scores, "MatMul")):
        return None
    projections = []
    for operand, expected in zip((*scoring.inputs, mixing.inputs[1]), (BY_HEAD, BY_HEAD_TRANSPOSED, BY_HEAD)):
        source, order, factor = _before_layout(operand)
        if order != expected or not (splitting := producer(source, "Reshape")):
            return None
        projections.append(splitting.inputs[0])
        scale *= factor
    return joining.outputs[0], projections, scale


def _before_layout(value: ir.Value) -> tuple[ir.Value, list[int], float]:
    """What a value was before any transposing and scaling, with the order of axes and the factor that they add."""
    order, factor = [0, 1, 2, 3], 1.0
    while node := producer(value, "Transpose", "Mul", "Div"):
        if node.op_type == "Transpose":
            if len(permutation := node.attributes.get_ints("perm", ())) != len(order):
                break
            order = [permutation[axis] for axis in order]
        elif (number := constant(node.inputs[1])) is not None and number.size == 1:
            factor *= number.numpy().item() ** (1 if node.op_type == "Mul" else -1)
        else:
            break
        value = node.inputs[0]
    return value, order, factor
