"""Checking an export against PyTorch, from the text on, so that the tokenizer is checked too."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hf_distill.errors import DistillError, first_line
from hf_distill.inference import TorchPredictor
from hf_distill.serving.predictor import Predictor
from hf_distill.serving.providers import CPU, open_session
from hf_distill.serving.samples import SAMPLE_PAIRS, SAMPLE_TEXTS
from hf_distill.texts import Text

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
        served = [(_as_one_batch(fp32, texts), _as_one_batch(int8, texts)) for texts in BATCHES]
    except Exception as error:  # ONNX Runtime's errors share no other base class
        raise refusal(model, f"ONNX Runtime cannot run it ({first_line(error)})") from error
    reference = TorchPredictor(model, tokenizer, fp32.settings["max_length"])
    for texts, (exact, quantized) in zip(BATCHES, served):
        expected = reference.logits(texts)
        if not agree(exact, expected):
            raise refusal(model, f"its logits differ from PyTorch's by {np.abs(exact - expected).max():.2g}")
        if not np.isfinite(quantized).all():
            raise refusal(model, "its int8 logits are not finite")


def _as_one_batch(predictor: Predictor, texts: Sequence[Text]) -> NDArray[Any]:
    """With all the padding that `Predictor.logits` would spare, as the reference has it."""
    return predictor.session.run(["logits"], predictor.feed(predictor.encode(texts)))[0]


def agree(logits: NDArray[Any], expected: NDArray[Any]) -> bool:
    return bool(np.abs(logits - expected).max() <= TOLERANCE * max(1, np.abs(expected).max()))


def graph_logits(path: Path, feeds: Sequence[Mapping[str, Any]]) -> list[NDArray[Any]]:
    """A bare graph's answers to what a tokenizer returned. Segment ids that it left out are zero."""
    session = open_session(path, CPU, torch.get_num_threads())
    names = [each.name for each in session.get_inputs()]
    try:
        return [session.run(["logits"], {n: feed.get(n, 0 * feed["input_ids"]) for n in names})[0] for feed in feeds]
    except Exception as error:  # ONNX Runtime's errors share no other base class
        raise DistillError(f"ONNX Runtime cannot run it ({first_line(error)})") from error


def refusal(model: Any, reason: str) -> DistillError:
    return DistillError(
        f"The export of this {type(model).__name__} was discarded: {reason}. "
        "The other stack's exporter may handle it; see docs/serving.md."
    )
