"""One class for each text, or for each pair of texts."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from hf_distill.errors import DistillError, listed
from hf_distill.losses.logits import NO_LABEL, cross_entropy, forward_kl, mix_softened
from hf_distill.serving.decoders import DECODERS
from hf_distill.tasks.base import Batch, Outputs, Task, Unit, real_tokens

PROBLEM_TYPE = "single_label_classification"


class TextClassification(Task):
    name = "text-classification"
    description = "a sequence classifier that picks one of two or more classes"
    model_class = AutoModelForSequenceClassification
    label_names = ("labels",)
    output_names = ("logits",)
    soft_unit = "example"
    main_metric = "accuracy"

    def fits(self, model: Any) -> bool:
        stock = isinstance(model, PreTrainedModel) and type(model).__module__.startswith("transformers.")
        if stock and not type(model).__name__.endswith("ForSequenceClassification"):
            return False
        config = getattr(model, "config", None)
        return getattr(config, "num_labels", 2) > 1 and getattr(config, "problem_type", None) in (None, PROBLEM_TYPE)

    def mark(self, model: Any) -> None:
        if hasattr(model, "config"):
            model.config.problem_type = PROBLEM_TYPE

    def check_labels(self, labels: Tensor, model: Any) -> None:
        if labels.ndim != 1 or labels.is_floating_point():
            raise DistillError(
                f"The labels have shape {tuple(labels.shape)} and type {labels.dtype}, but text classification takes "
                "one integer for each example. Use class numbers, and a collator that pads, not one that packs."
            )
        classes = getattr(getattr(model, "config", None), "num_labels", None)
        if classes and len(strays := labels[(labels != NO_LABEL) & ((labels < 0) | (labels >= classes))]):
            found = listed(sorted(set(strays.tolist())))
            raise DistillError(
                f"The data has the labels {found}, but the student has {classes} classes. "
                f"Number them from 0 to {classes - 1}, with {NO_LABEL} for a row that has no label."
            )

    def unit_masks(self, batch: Batch) -> dict[Unit, Tensor]:
        tokens = real_tokens(batch)
        examples = tokens.new_ones(len(tokens))
        labelled = batch["labels"] != NO_LABEL if "labels" in batch else ~examples
        if len(labelled) != len(examples):
            raise DistillError(
                f"A batch has {len(labelled)} labels for {len(examples)} rows of tokens. "
                "Use a collator that pads each example to a row of its own, not one that packs."
            )
        return {"example": examples, "token": tokens, "label": labelled}

    def soft_loss(self, student: Outputs, teacher: Outputs, temperature: float) -> Tensor:
        return forward_kl(student["logits"], teacher["logits"], temperature)

    def hard_loss(self, student: Outputs, batch: Batch, smoothing: float, class_weights: Tensor | None) -> Tensor:
        return cross_entropy(student["logits"], batch["labels"], smoothing, class_weights)

    def mix(self, outputs: Sequence[Tensor], weights: Sequence[float], temperature: float) -> Tensor:
        return mix_softened(outputs, weights, temperature)

    def metrics(self, logits: NDArray[Any], labels: NDArray[Any], extra: Any = None) -> dict[str, float]:
        labelled = labels != NO_LABEL
        if not labelled.any():
            return {}
        predicted, gold = DECODERS[self.name].decide(logits[labelled]), labels[labelled]
        scores = self.scores(predicted, gold, np.ones(len(gold)))
        if extra is not None:
            scores |= extra.compute(predictions=predicted.tolist(), references=gold.tolist())
        return {name: float(score) for name, score in scores.items() if isinstance(score, Real)}

    def scores(self, predicted: NDArray[Any], gold: NDArray[Any], weights: NDArray[Any]) -> dict[str, float]:
        count = max(predicted.max(), gold.max()) + 1
        correct = np.bincount(gold, weights * (predicted == gold), count)
        involved = np.bincount(gold, weights, count) + np.bincount(predicted, weights, count)
        f1 = 2 * correct[involved > 0] / involved[involved > 0]
        return {"accuracy": float(correct.sum() / weights.sum()), "macro_f1": float(f1.mean())}
