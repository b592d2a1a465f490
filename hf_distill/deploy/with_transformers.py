"""Export and quantization by `transformers.exporters`, on transformers 5."""

from pathlib import Path
from typing import Any

import onnx_ir as ir
from torch import Tensor
from torch.export import Dim
from transformers.exporters import OnnxConfig, OnnxExporter
from transformers.exporters.quantizers.quantizer_onnxruntime import OnnxRuntimeDynamicConfig, OnnxRuntimeQuantizer

from hf_distill.deploy.graph import PORTABLE_INT8, QUANTIZED_OPERATORS
from hf_distill.tasks.base import Task


def export(model: Any, sample: dict[str, Tensor], task: Task, folder: Path) -> ir.Model:
    """The fp32 graph. Its weights may lie in `folder`."""
    config = OnnxConfig(dynamic=True, dynamic_shapes={name: {0: Dim.DYNAMIC, 1: Dim.DYNAMIC} for name in sample})
    return OnnxExporter().export(model, sample, config).program


def quantize(fp32: Path, model: Any, sample: dict[str, Tensor]) -> ir.Model:
    """The graph with its matrix products in int8."""
    quantizer = OnnxRuntimeQuantizer(OnnxRuntimeDynamicConfig(QUANTIZED_OPERATORS, **PORTABLE_INT8))
    return quantizer.quantize(ir.load(fp32), sample, OnnxConfig().export_format)
