"""Embedding tables in int8. They are half of a small student's size."""

import numpy as np
import onnx_ir as ir

from hf_distill.deploy.rewrites.building import Builder, constant, replace

LARGEST = 127


def quantize_tables(model: ir.Model) -> bool:
    """With a scale for each row. ONNX Runtime's quantizer has one for the table, which a single large row ruins."""
    build, lookups = Builder(model.graph), [node for node in model.graph if is_lookup(node)]
    for shared in dict.fromkeys(lookup.inputs[0] for lookup in lookups):
        table = constant(shared).numpy()
        steps = np.abs(table).max(1, keepdims=True).clip(np.finfo(np.float32).eps) / np.float32(LARGEST)
        integers, scales = build.constant(np.rint(table / steps).astype(np.int8)), build.constant(steps)
        for lookup in (each for each in lookups if each.inputs[0] is shared):
            rows = build("Cast", build("Gather", integers, lookup.inputs[1]), to=ir.DataType.FLOAT)
            replace(lookup.outputs[0], build("Mul", rows, build("Gather", scales, lookup.inputs[1])))
    return bool(lookups)


def is_lookup(node: ir.Node) -> bool:
    table = constant(node.inputs[0]) if node.op_type == "Gather" and not node.attributes.get_int("axis") else None
    return table is not None and table.dtype == ir.DataType.FLOAT and len(table.shape) == 2
