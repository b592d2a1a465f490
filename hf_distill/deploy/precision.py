"""Keeping in float the operators that int8 hurts most, where it costs too much accuracy on validation data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from hf_distill.console import progress
from hf_distill.deploy.graph import save_beside
from hf_distill.deploy.rewrites.building import Builder, constant, replace
from hf_distill.deploy.rewrites.tables import is_lookup
from hf_distill.deploy.verify import graph_logits
from hf_distill.losses.logits import NO_LABEL
from hf_distill.serving.decoders import ClassDecoder
from hf_distill.serving.manifest import read_manifest

MOST_POINTS_LOST = 0.5
ROWS_SCORED = 2000
ROWS_FOR_RANKING = 48


@dataclass
class Validation:
    feeds: Sequence[Mapping[str, Any]]
    """One for each text, since a batch is quantized as a whole."""
    labels: NDArray[np.int64]

    def logits(self, graph: Path, rows: int | None = None) -> NDArray[Any]:
        return np.concatenate(graph_logits(graph, self.feeds[:rows]))

    def points_lost(self, exact: NDArray[Any], quantized: NDArray[Any]) -> float:
        """A row without a label counts as far as the fp32 model believes in each answer."""
        decoder, rows = ClassDecoder(), np.arange(len(exact))
        one_hot = self.labels[:, None] == np.arange(exact.shape[1])
        truth = np.where(self.labels[:, None] == NO_LABEL, decoder.probabilities(exact), one_hot)
        return float(100 * (truth[rows, decoder.decide(exact)] - truth[rows, decoder.decide(quantized)]).mean())

    def allows(self, points: float) -> bool:
        """On a small set, one row that changes sides is no reason to give up speed."""
        return round(points, 6) <= round(max(MOST_POINTS_LOST, 100 / len(self.labels)), 6)


def spare_sensitive_operators(exact: Path, quantized: Path, validation: Validation) -> tuple[Path, dict[str, Any]]:
    """The graph to serve, and a record of what was found. `exact` is the graph that was quantized, in one folder."""
    expected = validation.logits(exact)
    graph, in_float = quantized, list[str]()
    lost = at_first = validation.points_lost(expected, validation.logits(graph))
    ranked = [] if validation.allows(lost) else _most_sensitive_first(exact, quantized, validation, expected)
    while not validation.allows(lost) and len(in_float) < len(ranked):
        in_float = ranked[: 1 + len(in_float) * 5 // 4]  # one more, and in larger strides once there are many
        graph = _restored(exact, quantized, in_float)
        lost = validation.points_lost(expected, validation.logits(graph))
    found = {"rows": len(expected), "points_lost_all_int8": at_first, "points_lost": lost, "in_float": in_float}
    return graph, found


def float_notes(folder: Path) -> list[str]:
    """What a reader should know of an export that is not all int8."""
    found = read_manifest(folder)["serving"].get("validation", {})
    if not found.get("in_float"):
        return []
    return [
        f"All in int8, the model lost {found['points_lost_all_int8']:.1f} points on {found['rows']:,} validation rows, "
        f"so {len(found['in_float'])} sensitive operator(s) stay in float."
    ]


def _most_sensitive_first(exact: Path, quantized: Path, validation: Validation, expected: NDArray[Any]) -> list[str]:
    """By how far the logits move when that operator alone is in int8."""
    names = list(_weighted_nodes(ir.load(exact)))
    errors = {}
    for name in progress("Finding what int8 hurts", names, leave=False):
        alone = _restored(exact, quantized, [other for other in names if other != name])
        logits = validation.logits(alone, ROWS_FOR_RANKING)
        errors[name] = np.square(logits - expected[: len(logits)]).mean()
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
