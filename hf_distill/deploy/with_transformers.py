"""Export and quantization by `transformers.exporters`, on transformers 5."""

from pathlib import Path
from typing import Any

from torch import Tensor
from torch.export import Dim
from transformers.exporters import OnnxConfig, OnnxExporter
from transformers.exporters.quantizers.quantizer_onnxruntime import OnnxRuntimeDynamicConfig, OnnxRuntimeQuantizer

from hf_distill.deploy.graph import PORTABLE_INT8, QUANTIZED_OPERATORS
from hf_distill.tasks.base import Task


def export(model: Any, sample: dict[str, Tensor], task: Task, folder: Path) -> tuple[Path, Path]:
    """The paths of the fp32 and the int8 graph, written in `folder`."""
    config = OnnxConfig(dynamic=True, dynamic_shapes={name: {0: Dim.DYNAMIC, 1: Dim.DYNAMIC} for name in sample})
    graph = OnnxExporter().export(model, sample, config).program
    quantizer = OnnxRuntimeQuantizer(OnnxRuntimeDynamicConfig(QUANTIZED_OPERATORS, **PORTABLE_INT8))
    fp32, int8 = folder / "fp32.onnx", folder / "int8.onnx"
    OnnxExporter.save_program(graph, fp32)
    OnnxExporter.save_program(quantizer.quantize(graph, sample, config.export_format), int8)
    return fp32, int8
