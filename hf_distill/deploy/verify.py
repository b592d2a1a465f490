"""Checking an export against PyTorch, from the text or image on, so that the processor is checked too."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hf_distill.errors import DistillError, first_line
from hf_distill.inference import TorchPredictor
from hf_distill.serving.decoders.base import Array
from hf_distill.serving.predictor import Predictor
from hf_distill.serving.providers import CPU, open_session

TOLERANCE = 1e-4
type Feed = Mapping[str, Array]


def reference_feeds(source: TorchPredictor) -> list[dict[str, Any]]:
    """The built-in batches, as the model's own processor makes them."""
    limit = source.decoder.settings.get("max_length")
    return [
        source.task.processed(source.processor, each, limit) for each in source.task.checked_batches(source.decoder)
    ]


def minds_padding(source: TorchPredictor) -> bool:
    """Whether a row's outputs change in a padded batch, as where a model takes no mask or is padded on the left."""
    inputs, limit = source.task.checked_batches(source.decoder)[0], source.decoder.settings.get("max_length")

    def outputs(batch: Sequence[Any]) -> Array:
        feed = source.task.processed(source.processor, batch, limit)
        return _real(source.on_batch(feed), feed)

    alone = np.concatenate([outputs([each]) for each in inputs])
    return not agree(np.sort(outputs(inputs)), np.sort(alone))  # several outputs come in another order


def verify(folder: Path, source: TorchPredictor) -> None:
    try:
        fp32, int8 = Predictor(folder, quantized=False), Predictor(folder)
        feeds = [_served_feed(fp32, batch) for batch in source.task.checked_batches(source.decoder)]
        served = [session_outputs(each.session, feeds, source.decoder.output_names) for each in (fp32, int8)]
    except DistillError as error:
        raise refusal(source.model, str(error)) from error
    for feed, exact, quantized in zip(reference_feeds(source), *served):
        expected = _real(source.on_batch(feed), feed)
        if not agree(exact, expected):
            gap = f"by {np.abs(exact - expected).max():.2g}" if exact.shape == expected.shape else "in shape"
            raise refusal(source.model, f"its outputs differ from PyTorch's {gap}")
        if not np.isfinite(quantized).all():
            raise refusal(source.model, "its int8 outputs are not finite")


def _served_feed(predictor: Predictor, inputs: Sequence[Any]) -> Feed:
    """One batch, with all the padding that `Predictor` would spare, and a long text cut, as the reference has it."""
    feeder = predictor.decoder.feeder.cutting
    return feeder.feed(feeder.encode(inputs))


def agree(outputs: Array, expected: Array) -> bool:
    limit = TOLERANCE * max(1, np.abs(expected).max())
    return outputs.shape == expected.shape and bool(np.abs(outputs - expected).max() <= limit)


def graph_outputs(path: Path, feeds: Sequence[Feed], names: Sequence[str] = ("logits",)) -> list[Array]:
    return session_outputs(open_session(path, CPU, torch.get_num_threads()), feeds, names)


def session_outputs(session: Any, feeds: Sequence[Feed], names: Sequence[str]) -> list[Array]:
    """A bare graph's answers to what a processor returned. Segment ids that it left out are zero."""
    inputs = [each.name for each in session.get_inputs()]
    full = [{name: feed[name] if name in feed else 0 * feed["input_ids"] for name in inputs} for feed in feeds]
    try:
        return [_real(session.run(list(names), each), feed) for each, feed in zip(full, feeds)]
    except Exception as error:  # ONNX Runtime's errors share no other base class
        raise DistillError(f"ONNX Runtime cannot run it ({first_line(error)})") from error


def _real(outputs: Sequence[Array], feed: Feed) -> Array:
    """One batch's outputs as one flat array, without those at padding."""
    mask = feed.get("attention_mask")
    real = (each[mask > 0] if mask is not None and each.shape[:2] == mask.shape else each for each in outputs)
    return np.concatenate([each.ravel() for each in real])


def refusal(model: Any, reason: str) -> DistillError:
    return DistillError(
        f"The export of this {type(model).__name__} was discarded: {reason}. "
        "The other stack's exporter may handle it; see docs/serving.md."
    )
