"""Export and quantization by `transformers.exporters`, on transformers 5."""

from pathlib import Path
from typing import Any

import onnx_ir as ir
from torch import Tensor
from torch.export import Dim
from transformers.exporters import OnnxConfig, OnnxExporter
from transformers.exporters.quantizers.quantizer_onnxruntime import OnnxRuntimeDynamicConfig, OnnxRuntimeQuantizer

from hf_distill.deploy.graph import PORTABLE_INT8, QUANTIZED_OPERATORS, free_axes
from hf_distill.inference import TorchPredictor


def export(source: TorchPredictor, sample: dict[str, Tensor], folder: Path) -> ir.Model:
    """The fp32 graph. Its weights may lie in `folder`."""
    config = OnnxConfig(
        dynamic=True,
        dynamic_shapes={name: dict.fromkeys(free_axes(each), Dim.DYNAMIC) for name, each in sample.items()},
    )
    return OnnxExporter().export(source.model, sample, config).program


def quantize(fp32: Path, model: Any, sample: dict[str, Tensor]) -> ir.Model:
    """The graph with its matrix products in int8."""
    quantizer = OnnxRuntimeQuantizer(OnnxRuntimeDynamicConfig(QUANTIZED_OPERATORS, **PORTABLE_INT8))
    return quantizer.quantize(ir.load(fp32), sample, OnnxConfig().export_format)
