"""Keeping ONNX Runtime from a fusion that slows a CPU down."""

import onnx_ir as ir

from hf_distill.deploy.rewrites.building import producer


def sum_residuals(model: ir.Model) -> bool:
    """An `Add` before a layer norm becomes a `Sum`, which computes the same.

    On loading, ONNX Runtime fuses the first pair into `SkipLayerNormalization`, whose CPU kernel is several times
    slower than the two apart, and takes a fifth of an int8 model's time.
    """
    norms = [node for node in model.graph if node.op_type == "LayerNormalization"]
    additions = [addition for norm in norms if (addition := producer(norm.inputs[0], "Add"))]
    for addition in additions:
        addition.op_type = "Sum"
    return bool(additions)
