"""Classes with their probabilities: one for a text, any number for a text, or one for an image."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hf_distill.errors import DistillError
from hf_distill.serving.decoders.base import Array, Decoder, Prediction, TopK, ranks, softmax
from hf_distill.serving.pixels import Pixels
from hf_distill.serving.samples import sample_images
from hf_distill.texts import Input


class ClassDecoder(Decoder):
    minds_pairs = True

    def probabilities(self, logits: Array) -> Array:
        return softmax(logits)

    def answers(self, inputs: Sequence[Any], outputs: Any, top_k: TopK) -> Any:
        ranked = self.rank(outputs, 1 if top_k == "best" else top_k)
        return [classes[0] for classes in ranked] if top_k == "best" else ranked

    def rank(self, logits: Array, top_k: int | None) -> list[list[Prediction]]:
        order = logits.argmax(-1, keepdims=True) if top_k == 1 else np.argsort(-logits, kind="stable")[:, :top_k]
        return [
            [{"label": self.labels[index], "score": scores.item(index)} for index in indices]
            for indices, scores in zip(order.tolist(), self.probabilities(logits))
        ]

    def alone(self, answers: Any, top_k: TopK) -> Any:
        return answers if top_k == "best" else answers[0]

    def columns(self, top_k: int) -> list[str]:
        return ranks(("prediction", "score"), min(top_k, len(self.labels)))

    def cells(self, answer: Any) -> list[Any]:
        return [each[key] for each in (answer if isinstance(answer, list) else [answer]) for key in ("label", "score")]


class LabelsDecoder(ClassDecoder):
    """The best answer is every label whose probability reaches its threshold."""

    tuned = ("thresholds",)

    def probabilities(self, logits: Array) -> Array:
        return np.exp(-np.logaddexp(0, -logits))

    def chosen(self, logits: Array) -> Array:
        return self.probabilities(logits) >= np.array(self.settings.get("thresholds", 0.5))

    def answers(self, inputs: Sequence[Any], outputs: Any, top_k: TopK) -> Any:
        if top_k != "best":
            return self.rank(outputs, top_k)
        answers = []
        for scores, chosen in zip(self.probabilities(outputs), self.chosen(outputs)):
            found = [{"label": self.labels[index], "score": float(scores[index])} for index in np.flatnonzero(chosen)]
            answers.append(sorted(found, key=lambda each: -each["score"]))  # type: ignore[operator]
        return answers

    def alone(self, answers: Any, top_k: TopK) -> Any:
        return answers[0]

    def columns(self, top_k: int) -> list[str]:
        return ["prediction", "score"]

    def cells(self, answer: Any) -> list[Any]:
        return [[each[key] for each in answer] for key in ("label", "score")]


class ImageDecoder(ClassDecoder):
    reads = "images"
    inputs_at_a_time = 256

    def make_feeder(self, tokenizer: str | None) -> Any:
        return Pixels(self.settings["image"])

    def accept(self, value: Any) -> Any:
        if isinstance(value, str | os.PathLike):
            if not os.path.isfile(value):
                raise DistillError(f"There is no file {os.fspath(value)[:200]!r}. This model reads images.")
            return Path(value).read_bytes()
        if not (isinstance(value, bytes) or hasattr(value, "getexif")):
            raise DistillError(f"Cannot read {repr(value)[:80]}. Give an image's path, its bytes or a Pillow image.")
        return value

    def samples(self) -> Sequence[Input]:
        return sample_images()
