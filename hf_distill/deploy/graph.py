"""What holds for an ONNX file whichever exporter made it."""

from pathlib import Path

import onnx

from hf_distill.serving.manifest import WEIGHTS_SUFFIX

QUANTIZED_OPERATORS = ["MatMul", "Gather"]
"""Gather is the embedding table, which is half of a small student's size."""

PORTABLE_INT8 = {"per_channel": True, "reduce_range": True}
"""Signed 7-bit weights. Without VNNI, x86 adds pairs of 8-bit products in 16 bits, and full-range weights overflow."""

SINGLE_FILE_BYTES = 1_900_000_000
"""Protocol buffers end at 2 GB."""


def publish_graph(source: Path, target: Path) -> None:
    """Copy a graph as one file, without the stack traces, full of local paths, that exporters leave in it."""
    model = onnx.load(source)
    _strip(model.graph)
    for function in model.functions:
        _strip(function)
    model.ClearField("doc_string")
    model.ClearField("metadata_props")
    large = sum(len(tensor.raw_data) for tensor in model.graph.initializer) > SINGLE_FILE_BYTES
    onnx.save(model, target, save_as_external_data=large, location=target.name + WEIGHTS_SUFFIX)


def _strip(graph: onnx.GraphProto | onnx.FunctionProto) -> None:
    values = [*graph.input, *graph.output, *graph.initializer] if isinstance(graph, onnx.GraphProto) else []
    for part in (graph, *graph.node, *graph.value_info, *values):
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _strip(attribute.g)
