"""A language model's weights in int8, with a scale for each block of a few.

Its activations have a few huge features, which would ruin ordinary int8's one scale for all. `MatMulNBits` scales
them block by block too, so a row's answer does not depend on its batch either.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import xxhash
from numpy.typing import NDArray

from hf_distill.deploy.rewrites.building import Builder, constant, replace
from hf_distill.deploy.rewrites.tables import as_integers, is_lookup

BLOCK, ZERO = 32, 128
INT8_ACTIVATIONS = 4
DOMAIN = "com.microsoft"
OUTLIER_OVER_MEDIAN, MOST_OUTLIERS = 16, 16


def outlying_features(states: NDArray[Any]) -> list[int]:
    """Those that would round the rest of their block away. GPT-2's head reads a few that are hundreds of times over."""
    sizes = np.abs(states).mean(0)
    largest = np.argsort(-sizes)[:MOST_OUTLIERS]
    return sorted(largest[sizes[largest] > OUTLIER_OVER_MEDIAN * np.median(sizes)].tolist())


def quantize_blocks(model: ir.Model, head_shape: Sequence[int], outliers: list[int]) -> None:
    """The head multiplies its `outliers` in float (Dettmers et al. 2022, arXiv:2208.07339).

    An embedding table and a head that are tied share their integers.
    """
    graph, build = model.graph, Builder(model.graph)
    graph.opset_imports[DOMAIN] = 1
    known: dict[bytes, tuple[ir.Value, ir.Value]] = {}

    def stored(rows: NDArray[Any]) -> tuple[ir.Value, ir.Value]:
        rows = np.ascontiguousarray(rows)
        if (key := xxhash.xxh3_128_digest(rows.data) + str(rows.shape).encode()) not in known:
            integers, scales = as_integers(np.pad(rows, ((0, 0), (0, -rows.shape[1] % BLOCK))).reshape(-1, BLOCK))
            unsigned = (integers.astype(np.int16) + ZERO).astype(np.uint8).reshape(len(rows), -1, BLOCK)
            known[key] = build.constant(unsigned), build.constant(scales.reshape(len(rows), -1))
        return known[key]

    for node in list(graph):
        if is_lookup(node):
            table = constant(node.inputs[0]).numpy()
            replace(node.outputs[0], _looked_up(build, *stored(table), node.inputs[1], table.shape[1]))
        elif _is_product(node):
            weights = constant(node.inputs[1]).numpy()
            rows = weights if node.attributes.get_int("transB") else weights.T
            in_float = outliers if rows.shape == tuple(head_shape) else []
            product = _product(build, node.inputs[0], rows, stored(rows), in_float)
            replace(node.outputs[0], build("Add", product, node.inputs[2]) if len(node.inputs) > 2 else product)


def _product(
    build: Builder, states: Any, rows: NDArray[Any], stored: Sequence[ir.Value], in_float: list[int]
) -> ir.Value:
    sizes = {"N": len(rows), "K": rows.shape[1], "bits": 8, "block_size": BLOCK}
    others = build("Mul", states, np.float32(~np.isin(range(rows.shape[1]), in_float))) if in_float else states
    product = build("MatMulNBits", others, *stored, **sizes, accuracy_level=INT8_ACTIVATIONS)
    product.producer().domain = DOMAIN  # type: ignore[union-attr]
    if not in_float:
        return product
    exact = build("MatMul", build("Gather", states, in_float, axis=-1), np.ascontiguousarray(rows[:, in_float].T))
    return build("Add", product, exact)


def _is_product(node: ir.Node) -> bool:
    weights = constant(node.inputs[1]) if node.op_type in ("MatMul", "Gemm") else None
    is_scaled = any(node.attributes.get_float(name, 1) != 1 for name in ("alpha", "beta"))
    return weights is not None and len(weights.shape) == 2 and not (is_scaled or node.attributes.get_int("transA"))


def _looked_up(build: Builder, integers: ir.Value, scales: ir.Value, ids: Any, width: int) -> ir.Value:
    rows = build("Sub", build("Cast", build("Gather", integers, ids), to=ir.DataType.FLOAT), np.float32(ZERO))
    rows = build("Mul", rows, build("Unsqueeze", build("Gather", scales, ids), [-1]))
    flat = build("Reshape", rows, build("Concat", build("Shape", ids), [-1], axis=0))
    return build("Slice", flat, [0], [width], [-1]) if width % BLOCK else flat
