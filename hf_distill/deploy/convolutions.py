"""Convolutions in int8. Scaled at run time, as matrix products are, they would be slower than in float."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from hf_distill.deploy.graph import PORTABLE_INT8
from hf_distill.deploy.rewrites.building import Builder, constant
from hf_distill.deploy.rewrites.tables import as_integers

ROWS_CALIBRATED = 128


def is_convolutional(model: ir.Model) -> bool:
    operators = [node.op_type for node in model.graph]
    return operators.count("Conv") > operators.count("MatMul")


def shrink_kernels(model: ir.Model) -> None:
    """Stored in int8, with a scale for each output channel. ONNX Runtime turns them back to float on loading."""
    build = Builder(model.graph)
    for node in [node for node in model.graph if node.op_type == "Conv" and constant(node.inputs[1]) is not None]:
        integers, steps = as_integers(constant(node.inputs[1]).numpy())
        node.replace_input_with(1, build("Mul", build("Cast", integers, to=ir.DataType.FLOAT), steps))


class _Feeds(CalibrationDataReader):
    def __init__(self, feeds: Iterable[Mapping[str, Any]]) -> None:
        self.feeds = iter(feeds)

    def get_next(self) -> Any:
        return next(self.feeds, None)


def calibrated(exact: Path, feeds: Iterable[Mapping[str, np.ndarray[Any, Any]]]) -> Path:
    """The whole graph in int8, with each activation's range measured on these inputs."""
    target = exact.with_stem(f"{exact.stem}_static")
    options = {"activation_type": QuantType.QUInt8, "use_external_data_format": True, **PORTABLE_INT8}
    quantize_static(exact, target, _Feeds(feeds), **options)
    return target
