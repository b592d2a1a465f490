"""The contenders of the serving benchmark. Each imports its libraries late, so that its memory is its own."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_distill.texts import Text, parts

CALIBRATION_TEXTS = 300
os.environ.update(NNCF_CI="1", CI="true")  # or OpenVINO and NNCF report their use to their maker


@dataclass(frozen=True)
class Served:
    graph: Callable[[Mapping[str, Any]], object]
    """From token ids to logits."""
    classify: Callable[[Sequence[Text], int], list[dict[str, Any]]]
    """From texts and a batch size to labels."""


def ours(folder: Path, threads: int) -> Served:
    from hf_distill import Predictor

    predictor = Predictor.from_pretrained(folder, threads=threads)
    return Served(_on_session(predictor.session), lambda texts, size: predictor(texts, batch_size=size))


def optimum(folder: Path, threads: int) -> Served:
    import onnxruntime
    from optimum.onnxruntime import ORTModelForSequenceClassification

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    model = ORTModelForSequenceClassification.from_pretrained(folder, file_name="model.onnx", session_options=options)
    return Served(_on_session(model.session), _in_pipeline(model, folder))


def openvino(folder: Path, threads: int) -> Served:
    from optimum.intel import OVModelForSequenceClassification

    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    model = OVModelForSequenceClassification.from_pretrained(folder, ov_config=settings)
    return Served(lambda feed: model.request({n: feed[n] for n in model.input_names}), _in_pipeline(model, folder))


def _on_session(session: Any) -> Callable[[Mapping[str, Any]], object]:
    names = [each.name for each in session.get_inputs()]
    return lambda feed: session.run(None, {name: feed[name] for name in names})


def _in_pipeline(model: Any, folder: Path) -> Callable[[Sequence[Text], int], list[dict[str, Any]]]:
    import torch
    from transformers import AutoTokenizer, TextClassificationPipeline

    torch.set_num_threads(1)  # it only does the softmax, and its idle threads would take cores from the model
    pipeline = TextClassificationPipeline(model=model, tokenizer=AutoTokenizer.from_pretrained(folder), framework="pt")

    def classify(texts: Sequence[Text], size: int) -> list[dict[str, Any]]:
        inputs = [text if isinstance(text, str) else dict(zip(("text", "text_pair"), parts(text))) for text in texts]
        return pipeline(inputs, batch_size=size, truncation=True)

    return classify


def prepare_optimum(student: str, root: Path) -> dict[str, Path]:
    """Every int8 file that Optimum's presets for x86 give, each in a folder that its pipeline loads."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from optimum.onnxruntime import (
        AutoOptimizationConfig,
        AutoQuantizationConfig,
        ORTModelForSequenceClassification,
        ORTOptimizer,
    )
    from transformers import AutoTokenizer

    model = ORTModelForSequenceClassification.from_pretrained(student, export=True)
    model.save_pretrained(root / "exported")
    graphs = {"unoptimized": root / "exported/model.onnx"}
    for level in ("O2", "O3"):
        try:
            ORTOptimizer.from_pretrained(model).optimize(getattr(AutoOptimizationConfig, level)(), root / level)
        except NotImplementedError, KeyError:  # an architecture that its optimizer does not know
            break
        graphs[level] = root / level / "model_optimized.onnx"
    presets = {
        "avx512_vnni per channel": AutoQuantizationConfig.avx512_vnni(is_static=False, per_channel=True),
        "avx512_vnni per tensor": AutoQuantizationConfig.avx512_vnni(is_static=False, per_channel=False),
        "avx2": AutoQuantizationConfig.avx2(is_static=False),
    }
    folders = {}
    for level, graph in graphs.items():
        for name, preset in presets.items():
            folder = folders[f"{level}, {name}"] = root / f"{level} {name}"
            model.config.save_pretrained(folder)
            AutoTokenizer.from_pretrained(student).save_pretrained(folder)
            # ORTQuantizer fails on ORTOptimizer's output for want of a default type, so this is the call beneath it.
            quantize_dynamic(
                graph,
                folder / "model.onnx",
                preset.operators_to_quantize,
                per_channel=preset.per_channel,
                reduce_range=preset.reduce_range,
                weight_type=preset.weights_dtype,
                extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
            )
    return folders


def prepare_openvino(student: str, root: Path, texts: Sequence[Text]) -> dict[str, Path]:
    """Its default, which is bf16 where the CPU has it, and static int8 calibrated on the given texts."""
    import nncf
    from optimum.intel import OVModelForSequenceClassification
    from transformers import AutoTokenizer

    model = OVModelForSequenceClassification.from_pretrained(student, export=True, compile=False)
    tokenizer = AutoTokenizer.from_pretrained(student)
    encoded = [tokenizer([text], truncation=True, return_tensors="np") for text in texts[:CALIBRATION_TEXTS]]
    feeds = [{name: each.get(name, 0 * each["input_ids"]) for name in model.input_names} for each in encoded]
    folders = {"default precision": root / "openvino", "static int8": root / "openvino int8"}
    for name, folder in folders.items():
        if "int8" in name:
            model.model = nncf.quantize(model.model, nncf.Dataset(feeds), model_type=nncf.ModelType.TRANSFORMER)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return folders
