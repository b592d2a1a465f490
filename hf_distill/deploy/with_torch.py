"""Export by `torch.onnx` and quantization by ONNX Runtime, for a graph that is no stock model's."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from hf_distill.compat import traceable_masks
from hf_distill.deploy.graph import PORTABLE_INT8, QUANTIZED_OPERATORS, free_axes
from hf_distill.inference import TorchPredictor

OPSET = 18


class _Served(nn.Module):
    def __init__(self, source: TorchPredictor, names: list[str]) -> None:
        super().__init__()
        self.model, self.source, self.names = source.model, source, names

    def named(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self.source.task.served(self.model, inputs, self.source.decoder.settings)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with ExitStack() as hooks:
            hooks.enter_context(traceable_masks())
            for module in self.model.modules():
                if isinstance(module, nn.RNNBase):
                    hooks.enter_context(module.register_forward_hook(_unpack_too))
            return tuple(self.named(dict(zip(self.names, inputs))).values())


def _unpack_too(_module: nn.Module, _inputs: Any, output: Any) -> Any:
    """The exporter fails on a packed sequence that is never unpacked, as when only the last state is read."""
    states, last = output
    if not isinstance(states, PackedSequence):
        return output
    nothing = 0 * pad_packed_sequence(states)[0][0, 0, 0]
    return states, (last[0] + nothing, *last[1:]) if isinstance(last, tuple) else last + nothing


def export(source: TorchPredictor, sample: dict[str, Tensor], folder: Path) -> ir.Model:
    """The fp32 graph. Tracing, unlike `torch.export`, follows an LSTM and a choice of masks at any length."""
    served = _Served(source, list(sample)).eval()
    outputs = {
        name: {axis: f"{name}_{axis}" for axis in range(each.ndim)} for name, each in served.named(sample).items()
    }
    torch.onnx.export(
        served,
        tuple(sample.values()),
        str(folder / "model.onnx"),
        input_names=list(sample),
        output_names=list(outputs),
        dynamic_axes={name: free_axes(each) for name, each in sample.items()} | outputs,
        opset_version=OPSET,
        dynamo=False,
    )
    return ir.load(folder / "model.onnx")


def quantize(fp32: Path, model: Any, sample: dict[str, Tensor]) -> ir.Model:
    """The graph with its matrix products and LSTMs in int8."""
    target = fp32.with_stem(f"{fp32.stem}_quantized")
    quantize_dynamic(fp32, target, [*QUANTIZED_OPERATORS, "LSTM"], use_external_data_format=True, **PORTABLE_INT8)
    return ir.load(target)
