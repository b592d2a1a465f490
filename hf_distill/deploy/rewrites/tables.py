"""Embedding tables in int8. They are half of a small student's size."""

import numpy as np
import onnx_ir as ir

from hf_distill.deploy.rewrites.building import Builder, constant, replace

LARGEST = 127


def quantize_tables(model: ir.Model) -> bool:
    """With a scale for each row. ONNX Runtime's quantizer has one for the table, which a single large row ruins."""
    build, lookups = Builder(model.graph), [node for node in model.graph if is_lookup(node)]
    for lookup in lookups:
        table, rows = constant(lookup.inputs[0]).numpy(), lookup.inputs[1]
        scales = np.abs(table).max(1, keepdims=True).clip(np.finfo(np.float32).eps) / np.float32(LARGEST)
        integers = build("Gather", np.rint(table / scales).astype(np.int8), rows)
        floats = build("Mul", build("Cast", integers, to=ir.DataType.FLOAT), build("Gather", scales, rows))
        replace(lookup.outputs[0], floats)
    return bool(lookups)


def is_lookup(node: ir.Node) -> bool:
    table = constant(node.inputs[0]) if node.op_type == "Gather" and not node.attributes.get_int("axis") else None
    return table is not None and table.dtype == ir.DataType.FLOAT and len(table.shape) == 2
