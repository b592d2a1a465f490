"""From a graph's raw outputs to answers: one numpy decoder for each task, shared by serving and the metrics."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Prediction = dict[str, Any]


class ClassDecoder:
    def decide(self, logits: NDArray[Any]) -> NDArray[Any]:
        """The class of each row."""
        return np.asarray(logits.argmax(-1))

    def probabilities(self, logits: NDArray[Any]) -> NDArray[Any]:
        scores = np.exp(logits - logits.max(-1, keepdims=True))
        return scores / scores.sum(-1, keepdims=True)

    def rank(self, logits: NDArray[Any], labels: Sequence[str], top_k: int | None) -> list[list[Prediction]]:
        """Each row's `top_k` classes with their probabilities, best first."""
        scores = self.probabilities(logits)
        order = np.argsort(-logits, axis=-1, kind="stable")[:, :top_k]
        return [
            [{"label": labels[index], "score": score} for index, score in zip(indices, best)]
            for indices, best in zip(order.tolist(), np.take_along_axis(scores, order, axis=-1).tolist())
        ]


DECODERS = {"text-classification": ClassDecoder()}
