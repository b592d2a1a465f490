"""A task in the trainer: its batches, the positions that are scored, and its default losses."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor
from transformers import DataCollatorWithPadding

from hf_distill.calling import call
from hf_distill.end_tokens import one_end_in_each_row
from hf_distill.errors import DistillError
from hf_distill.losses.logits import NO_LABEL, cross_entropy, mix_softened
from hf_distill.losses.registry import Loss
from hf_distill.tasks.base.modelling import Modelled

type Batch = Mapping[str, Any]
type Example = Mapping[str, Any]
type Outputs = Mapping[str, Any]
Unit = Literal["example", "token", "label"]

LABEL_COLUMNS = ("label", "labels")
CLASS_LOSSES = ("kl", "reverse_kl", "jsd", "mse", "dkd", "dist", "standardized_kl")


def real_tokens(batch: Batch) -> Tensor:
    """True for each token that is not padding. An image counts as one token."""
    if "pixel_values" in batch:
        return torch.ones_like(batch["pixel_values"].flatten(1)[:, :1], dtype=torch.bool)
    return (batch["attention_mask"] if "attention_mask" in batch else torch.ones_like(batch["input_ids"])).bool()


def label_of(example: Example) -> Any:
    """An example's label as plain numbers, or None."""
    label = next((example[name] for name in LABEL_COLUMNS if name in example), None)
    return label.tolist() if hasattr(label, "tolist") else label  # type: ignore[union-attr]


class Trained(Modelled):
    """Its methods take a model's outputs whole, since some tasks have two sets of logits and some have none."""

    label_names: ClassVar[tuple[str, ...]] = ("labels",)
    soft_unit: ClassVar[Unit] = "example"
    soft_losses: ClassVar[tuple[str, ...]] = CLASS_LOSSES
    """The losses that its outputs can take. The first is the default."""
    unsuited_losses: ClassVar[tuple[str, ...]] = ()
    """Those on features that it cannot take."""
    example_columns: ClassVar[tuple[str, ...]] = ("input_ids",)
    """What its collator reads, whether or not a model's `forward` names it."""
    telling_keys: ClassVar[tuple[str, ...]] = ()
    """What no other task's examples have."""
    own_keys: ClassVar[tuple[str, ...]] = ()
    """What its collator adds to a batch for the loss alone."""
    derived_keys: ClassVar[tuple[str, ...]] = ()
    outputs_by_token: ClassVar[bool] = False
    shares_tokens: ClassVar[bool] = False
    """Whether the outputs are over the vocabulary, so that both models need the same one."""
    takes_class_weights: ClassVar[bool] = False

    @abstractmethod
    def suits_example(self, example: Example) -> bool:
        """Whether a training example looks like one for the task."""

    def settle(self, student: Any, processor: Any) -> None:
        """Give a student the settings that it is trained and saved with."""

    def collator(self, processor: Any) -> Any:
        """For a trainer that was given none."""
        return DataCollatorWithPadding(processor)

    def varies(self, args: Any, example: Example) -> bool:
        """Whether `varied` makes each epoch's examples new ones."""
        return False

    def repeats_batches(self, args: Any) -> bool:
        """Whether a cache of the teacher's outputs is likely to be worth its disk."""
        return True

    def varied(self, example: Example, random: np.random.Generator, processor: Any, training: bool) -> Example:
        return example

    def check_example(self, example: Example) -> None:
        """Refuse data that would train without complaint and teach nothing."""

    def check_teacher(self, teacher: Outputs, batch: Batch, classes: Sequence[str]) -> None:
        """Refuse a first batch whose labels the teacher contradicts. It runs only if its outputs are read."""

    @abstractmethod
    def check_labels(self, labels: Tensor, model: Any) -> None:
        """Refuse labels that the model cannot be trained on."""

    def derived(self, batch: Batch) -> dict[str, Tensor]:
        """The `derived_keys`, which `forward` reads for both models."""
        return {}

    def forward(self, model: Any, module: Any, inputs: Batch, names: frozenset[str] | None, **options: Any) -> Any:
        """Run `model`, which is `module` or DDP's wrapper of it. `names` are the inputs that it reads."""
        with one_end_in_each_row(module, inputs) as even:
            return self.named(call(model, even, names, **options))

    def output_mask(self, inputs: Batch) -> Tensor | None:
        """Which positions of the outputs are no padding, if they have positions."""
        return real_tokens(inputs) if self.outputs_by_token else None

    def state_mask(self, inputs: Batch) -> Tensor | None:
        """The same for a text model's hidden states."""
        return real_tokens(inputs) if "input_ids" in inputs else None

    def compact(self, outputs: Outputs) -> Outputs:
        """A teacher's outputs as tensors that can be cached."""
        return outputs

    def expander(self, model: Any, dtype: torch.dtype) -> Callable[[Tensor, Batch], Any]:
        """What makes a teacher's output of such a tensor again."""
        return lambda output, _batch: output

    def for_student(self, name: str, output: Tensor, batch: Batch, alignment: Any, classes: Sequence[str]) -> Tensor:
        """A teacher's output, on the student's tokens. `alignment` is None where those are the teacher's too."""
        return output

    def labels(self, batch: Batch) -> Tensor:
        return batch["labels"]

    def labelled(self, batch: Batch) -> Tensor:
        """The mask of the unit "label"."""
        return self.labels(batch) != NO_LABEL

    def unit_masks(self, batch: Batch, real_examples: Tensor | None = None) -> dict[Unit, Tensor]:
        """For each unit, the positions of the batch that are scored. Examples that are not real have none."""
        tokens = real_tokens(batch)
        examples = tokens.new_ones(len(tokens))
        labelled = self.labelled(batch) if self.label_names[0] in batch else ~examples
        if len(labelled) != len(examples):
            raise DistillError(
                f"A batch has {len(labelled)} labels for {len(examples)} rows of tokens. "
                "Use a collator that pads each example to a row of its own, not one that packs."
            )
        masks: dict[Unit, Tensor] = {"example": examples, "token": tokens, "label": labelled}
        return masks if real_examples is None else {unit: among(mask, real_examples) for unit, mask in masks.items()}

    def predictions(self, outputs: Outputs, batch: Batch) -> list[Tensor]:
        """The outputs, with the example as their first axis."""
        return [outputs[name].float() for name in self.output_names]

    def reported_labels(self, batch: Batch) -> list[Tensor]:
        """The labels that go with `predictions`."""
        return [batch[name] for name in self.label_names]

    def by_example(self, values: Tensor, batch: Batch) -> Tensor:
        """From a value for each of the model's rows."""
        return values

    def soft_loss(self, loss: Loss, student: Outputs, teacher: Outputs, batch: Batch, **known: Any) -> Tensor:
        """One value for each `soft_unit`. `known` has the `temperature`, and the `mask` of that unit."""
        labels = self.labels(batch).long() if self.label_names[0] in batch else None
        return loss(student["logits"], teacher["logits"], labels=labels, **known)

    def hard_loss(self, student: Outputs, batch: Batch, smoothing: float, class_weights: Tensor | None) -> Tensor:
        """One value for each label."""
        return cross_entropy(student["logits"], self.labels(batch), smoothing, class_weights)

    def mix(self, outputs: Sequence[Tensor], weights: Sequence[float], temperature: float) -> Tensor:
        """Merge one output of several teachers."""
        return mix_softened(outputs, weights, temperature)


def among(mask: Tensor, examples: Tensor) -> Tensor:
    return mask & examples.view(-1, *[1] * (mask.ndim - 1))


def weighted_mean(outputs: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    return torch.stack([weight * output for output, weight in zip(outputs, weights, strict=True)]).sum(0)
