"""Checking an export against PyTorch, from the text on, so that the tokenizer is checked too."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hf_distill.errors import DistillError, first_line
from hf_distill.inference import TorchPredictor
from hf_distill.serving.predictor import Predictor, Text
from hf_distill.serving.samples import SAMPLE_PAIRS, SAMPLE_TEXTS

TOLERANCE = 1e-4

# None has the shape that the exporter traced. The long text reaches past sliding windows, and gets truncated.
BATCHES: tuple[Sequence[Text], ...] = (
    SAMPLE_TEXTS,
    SAMPLE_PAIRS,
    SAMPLE_TEXTS[:1],
    [" ".join(SAMPLE_TEXTS * 5), SAMPLE_TEXTS[1]],
)


def verify(folder: Path, model: Any, tokenizer: Any) -> None:
    try:
        fp32, int8 = Predictor(folder, quantized=False), Predictor(folder)
        served = [(fp32.logits(texts), int8.logits(texts)) for texts in BATCHES]
    except Exception as error:  # ONNX Runtime's errors share no other base class
        raise _refusal(model, f"ONNX Runtime cannot run it ({first_line(error)})") from error
    reference = TorchPredictor(model, tokenizer, fp32.settings["max_length"])
    for texts, (exact, quantized) in zip(BATCHES, served):
        expected = reference.logits(texts)
        difference = np.abs(exact - expected).max()
        if not difference <= TOLERANCE * max(1, np.abs(expected).max()):
            raise _refusal(model, f"its logits differ from PyTorch's by {difference:.2g}")
        if not np.isfinite(quantized).all():
            raise _refusal(model, "its int8 logits are not finite")


def _refusal(model: Any, reason: str) -> DistillError:
    return DistillError(
        f"The export of this {type(model).__name__} was discarded: {reason}. "
        "The other stack's exporter may handle it; see docs/serving.md."
    )
