"""What holds for an ONNX file whichever exporter made it."""

import shutil
import uuid
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from hf_distill.serving.manifest import WEIGHTS_SUFFIX

QUANTIZED_OPERATORS = ["MatMul"]

PORTABLE_INT8 = {"per_channel": True, "reduce_range": True}
"""Signed 7-bit weights. Without VNNI, x86 adds pairs of 8-bit products in 16 bits, and full-range weights overflow."""

SINGLE_FILE_BYTES = 1_900_000_000
"""Protocol buffers end at 2 GB."""


def free_axes(sample: Any) -> dict[int, str]:
    """An input's batch size, and a text's length. An image has its processor's size."""
    return dict(enumerate(["batch", "tokens"][: 2 if sample.ndim == 2 else 1]))


def save_draft(model: ir.Model, folder: Path) -> Path:
    """A working copy with its weights in a file apart, which the graphs that are made from it share."""
    path = _tidied(model, folder)
    ir.save(model, path, external_data=path.name + WEIGHTS_SUFFIX, size_threshold_bytes=1024)
    return path


def save_beside(model: ir.Model, draft: Path) -> Path:
    """A changed draft, without another copy of the weights."""
    path = _tidied(model, draft.parent)
    ir.save(model, path)
    return path


def _tidied(model: ir.Model, folder: Path) -> Path:
    ir.passes.Sequential(
        common.NameFixPass(),
        common.TopologicalSortPass(),
        common.IdentityEliminationPass(),
        common.LiftConstantsToInitializersPass(size_limit=0),
        common.RemoveUnusedNodesPass(),
    )(model)
    return folder / f"{uuid.uuid4().hex}.onnx"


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
    if large:  # onnx makes it for its owner alone
        shutil.copymode(target, f"{target}{WEIGHTS_SUFFIX}")


def _strip(graph: onnx.GraphProto | onnx.FunctionProto) -> None:
    values = [*graph.input, *graph.output, *graph.initializer] if isinstance(graph, onnx.GraphProto) else []
    for part in (graph, *graph.node, *graph.value_info, *values):
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _strip(attribute.g)
