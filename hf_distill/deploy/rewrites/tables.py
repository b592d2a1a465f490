"""Embedding tables in int8. They are half of a small student's size."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from hf_distill.deploy.rewrites.building import Builder, constant, replace

LARGEST = 127


def quantize_tables(model: ir.Model) -> bool:
    """With a scale for each row. ONNX Runtime's quantizer has one for the table, which a single large row ruins."""
    build, lookups = Builder(model.graph), [node for node in model.graph if is_lookup(node)]
    for shared in dict.fromkeys(lookup.inputs[0] for lookup in lookups):
        integers, scales = map(build.constant, as_integers(constant(shared).numpy()))
        for lookup in (each for each in lookups if each.inputs[0] is shared):
            rows = build("Cast", build("Gather", integers, lookup.inputs[1]), to=ir.DataType.FLOAT)
            replace(lookup.outputs[0], build("Mul", rows, build("Gather", scales, lookup.inputs[1])))
    return bool(lookups)


def as_integers(weights: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """With the size of a step for each entry of the first axis."""
    largest = np.abs(weights).max(tuple(range(1, weights.ndim)), keepdims=True)
    steps = largest.clip(np.finfo(np.float32).eps) / np.float32(LARGEST)
    return np.rint(weights / steps).astype(np.int8), steps


def is_lookup(node: ir.Node) -> bool:
    table = constant(node.inputs[0]) if node.op_type == "Gather" and not node.attributes.get_int("axis") else None
    return table is not None and table.dtype == ir.DataType.FLOAT and len(table.shape) == 2
