"""Keeping in float the operators that int8 hurts most, where it costs too much accuracy on validation data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from hf_distill.console import progress
from hf_distill.deploy.graph import save_beside
from hf_distill.deploy.rewrites.building import Builder, constant, replace
from hf_distill.deploy.rewrites.tables import is_lookup
from hf_distill.deploy.validation import Validation
from hf_distill.deploy.verify import graph_outputs
from hf_distill.serving.manifest import read_manifest

ROWS_FOR_RANKING = 48


def spare_sensitive_operators(
    exact: Path, quantized: Path, validation: Validation, expected: Sequence[Any]
) -> tuple[Path, dict[str, Any]]:
    """The graph to serve, and a record of what was found. `exact` is the graph that was quantized, in one folder."""
    graph, in_float = quantized, list[str]()
    lost = at_first = validation.points_lost(expected, graph)
    ranked = [] if validation.allows(lost) else _most_sensitive_first(exact, quantized, validation)
    while not validation.allows(lost) and len(in_float) < len(ranked):
        in_float = ranked[: 1 + len(in_float) * 5 // 4]  # one more, and in larger strides once there are many
        graph = _restored(exact, quantized, in_float)
        lost = validation.points_lost(expected, graph)
    found = {"rows": len(expected), "points_lost_all_int8": at_first, "points_lost": lost, "in_float": in_float}
    return graph, found


def float_notes(folder: Path) -> list[str]:
    """What a reader should know of an export that is not all int8."""
    found = read_manifest(folder)["serving"].get("validation", {})
    if not found.get("in_float"):
        return []
    harm = (
        "was far off on the built-in inputs"
        if found.get("built_in")
        else f"lost {found['points_lost_all_int8']:.1f} points on {found['rows']:,} validation rows"
    )
    return [f"All in int8, the model {harm}, so {len(found['in_float'])} sensitive operator(s) stay in float."]


def _most_sensitive_first(exact: Path, quantized: Path, validation: Validation) -> list[str]:
    """By how far the outputs move when that operator alone is in int8."""
    names = list(_weighted_nodes(ir.load(exact)))
    feeds, outputs, errors = validation.feeds(ROWS_FOR_RANKING), validation.decoder.output_names, {}
    expected = np.concatenate(graph_outputs(exact, feeds, outputs))
    for name in progress("Finding what int8 hurts", names, leave=False):
        alone = _restored(exact, quantized, [other for other in names if other != name])
        errors[name] = np.square(np.concatenate(graph_outputs(alone, feeds, outputs)) - expected).mean()
    return sorted(names, key=lambda name: -errors[name])


def _weighted_nodes(model: ir.Model) -> dict[str, Any]:
    """The nodes that quantization replaces, by the name of their output, which it keeps."""
    products = [node for node in model.graph if node.op_type in ("MatMul", "Gemm") and constant(node.inputs[1])]
    return {str(node.outputs[0].name): node for node in (*filter(is_lookup, model.graph), *products)}


def _restored(exact: Path, quantized: Path, names: Sequence[str]) -> Path:
    model, originals = ir.load(quantized), _weighted_nodes(ir.load(exact))
    build, values = Builder(model.graph), dict(ir.convenience.create_value_mapping(model.graph))
    for name in names:
        node = originals[name]
        inputs = [build("Constant", value=t) if (t := constant(each)) else values[each.name] for each in node.inputs]
        attributes = {key: attribute.value for key, attribute in node.attributes.items()}
        restored = build(node.op_type, *inputs, **attributes)
        replace(values[name], restored)
        values[name] = restored
    return save_beside(model, quantized)
