"""Export and quantization by Optimum, on transformers 4.57."""

from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnxruntime.quantization import QuantFormat, QuantizationMode
from optimum.exporters.onnx import model_configs, onnx_export_from_model
from optimum.onnxruntime import ORTQuantizer
from optimum.onnxruntime.configuration import QuantizationConfig
from torch import Tensor

from hf_distill.deploy.graph import PORTABLE_INT8, QUANTIZED_OPERATORS
from hf_distill.inference import TorchPredictor


def export(source: TorchPredictor, sample: dict[str, Tensor], folder: Path) -> ir.Model:
    """The fp32 graph. Its weights may lie in `folder`."""
    shape = next(iter(sample.values())).shape
    sizes = dict(zip(("sequence_length",) if len(shape) == 2 else ("num_channels", "height", "width"), shape[1:]))
    _unbind_partials()
    onnx_export_from_model(
        source.model, folder, task=source.task.exported_as, do_validation=False, batch_size=shape[0], **sizes
    )
    return ir.load(folder / "model.onnx")


def _unbind_partials() -> None:
    """Since Python 3.14 a `partial` on a class binds as a method, and Optimum's configs of BART and GPT-2 fail."""
    for config in vars(model_configs).values():
        if isinstance(config, type) and isinstance(found := vars(config).get("NORMALIZED_CONFIG_CLASS"), partial):
            config.NORMALIZED_CONFIG_CLASS = staticmethod(found)  # type: ignore[attr-defined]


def quantize(fp32: Path, model: Any, sample: dict[str, Tensor]) -> ir.Model:
    """The graph with its matrix products in int8."""
    # Optimum would quantize the products inside attention too, which have no weights to shrink.
    graph = onnx.load(fp32, load_external_data=False).graph
    weights = {tensor.name for tensor in graph.initializer}
    in_attention = [node.name for node in graph.node if node.op_type == "MatMul" and node.input[1] not in weights]
    config = QuantizationConfig(
        is_static=False,
        format=QuantFormat.QOperator,
        mode=QuantizationMode.IntegerOps,
        operators_to_quantize=QUANTIZED_OPERATORS,
        nodes_to_exclude=in_attention,
        **PORTABLE_INT8,
    )
    ORTQuantizer(fp32, model.config).quantize(config, fp32.parent, use_external_data_format=True)
    return ir.load(fp32.with_stem(f"{fp32.stem}_quantized"))
