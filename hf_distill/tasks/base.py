"""What the trainer, the exporter and the report need to know about a task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch
from numpy.typing import NDArray
from torch import Tensor

Batch = Mapping[str, Any]
Outputs = Mapping[str, Any]
Unit = Literal["example", "token", "label"]


def real_tokens(batch: Batch) -> Tensor:
    """True for each token that is not padding."""
    return (batch["attention_mask"] if "attention_mask" in batch else torch.ones_like(batch["input_ids"])).bool()


class Task(ABC):
    """Its methods take a model's outputs whole, since some tasks have two sets of logits and some have none."""

    name: ClassVar[str]
    """The Hub's pipeline tag, which also names the task's decoder in `serving.decoders`."""
    description: ClassVar[str]
    model_class: ClassVar[Any]
    label_names: ClassVar[tuple[str, ...]]
    output_names: ClassVar[tuple[str, ...]]
    """The outputs that the soft term compares and that the exported graph returns."""
    soft_unit: ClassVar[Unit]
    main_metric: ClassVar[str]

    @abstractmethod
    def fits(self, model: Any) -> bool:
        """Whether the model's head is one for this task."""

    @abstractmethod
    def mark(self, model: Any) -> None:
        """Record the task in the config. The model is never shown labels, so it cannot guess it from them."""

    @abstractmethod
    def check_labels(self, labels: Tensor, model: Any) -> None:
        """Refuse labels that the model cannot be trained on."""

    @abstractmethod
    def unit_masks(self, batch: Batch) -> dict[Unit, Tensor]:
        """For each unit, the positions of the batch that are scored. The first axis is the example."""

    @abstractmethod
    def soft_loss(self, student: Outputs, teacher: Outputs, temperature: float) -> Tensor:
        """One value for each `soft_unit`."""

    @abstractmethod
    def hard_loss(self, student: Outputs, batch: Batch, smoothing: float, class_weights: Tensor | None) -> Tensor:
        """One value for each label."""

    @abstractmethod
    def mix(self, outputs: Sequence[Tensor], weights: Sequence[float], temperature: float) -> Tensor:
        """Merge one output of several teachers."""

    @abstractmethod
    def metrics(self, logits: NDArray[Any], labels: NDArray[Any], extra: Any = None) -> dict[str, float]:
        """Scores over the labelled rows. `extra` is a metric with the `compute` method of `evaluate`."""

    @abstractmethod
    def scores(self, predicted: NDArray[Any], gold: NDArray[Any], weights: NDArray[Any]) -> dict[str, float]:
        """The same from decoded answers, each row counted `weights` times, as a bootstrap needs."""
