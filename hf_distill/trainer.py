"""`DistillationTrainer`: the loss, and the four hooks that a subclass overrides."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hf_distill.calling import autocast
from hf_distill.errors import DistillError
from hf_distill.features.capture import HIDDEN
from hf_distill.losses import FEATURE_LOSSES, OUTPUT_LOSSES
from hf_distill.losses.logits import NO_LABEL
from hf_distill.tasks.base import Unit
from hf_distill.training.context import LossContext
from hf_distill.training.guards import check_term_names
from hf_distill.training.mapping import feature_term
from hf_distill.training.teaching import TeachingTrainer
from hf_distill.training.terms import Term, TermMeans

HOOKS = ("soft_loss", "hard_loss", "hidden_loss", "extra_losses")


class DistillationTrainer(TeachingTrainer):
    """A `transformers.Trainer` whose loss is `alpha * soft + (1 - alpha) * hard + hidden_weight * hidden`.

    Args:
        model: The student, as a model, a Hub id or a folder.
        args: A `DistillationArguments`.
        teacher_model: The same kinds as `model`, or a list of them. `None` trains on the labels alone.
        teacher_processing_class: The teacher's tokenizer or image processor, or a list. Default: the stored one.
        compute_loss_func: As in the Trainer; here it is the hard term.

    The other arguments are the Trainer's. To change the loss, override `soft_loss`, `hard_loss`, `hidden_loss` or
    `extra_losses`. Each returns one value for each unit, and the trainer masks, averages, weighs and logs them.
    """

    def soft_loss(self, context: LossContext) -> Tensor:
        """For classes, by default, T² · KL(teacher ‖ student) for each example or token."""
        return self.named_loss(self.args.soft_loss or self.task.soft_losses[0], context)

    def hard_loss(self, context: LossContext) -> Tensor:
        """The task's own loss for each label. It is also `eval_loss`."""
        if self.hard_loss_func is None:
            return self.task.hard_loss(
                context.student, context.batch, self.args.label_smoothing_factor, self.class_weights
            )
        # Given this batch's own count, the function returns a mean whether or not it uses the count.
        labelled, labels = context.masks["label"], self.task.labels(context.batch)
        labels = labels.masked_fill(~labelled, NO_LABEL) if labels.shape == labelled.shape else labels
        mean = self.hard_loss_func(context.student, labels, num_items_in_batch=labelled.sum().clamp(min=1))
        return (mean if labelled.any() else 0 * context.student[self.task.output_names[0]].sum()).expand(labelled.shape)

    def hidden_loss(self, context: LossContext) -> Tensor:
        """By default the squared error for each token, averaged over features and over the mapped layers."""
        return self.named_loss(self.args.hidden_loss, context)

    def extra_losses(self, context: LossContext) -> Mapping[str, Tensor]:
        """Further terms, by name. Each has weight 1 and a value for each example, unless `terms` says otherwise."""
        return {}

    def named_loss(self, name: str, context: LossContext) -> Tensor:
        """Any loss of docs/losses.md, for each of its units."""
        if name in FEATURE_LOSSES:
            values = feature_term(FEATURE_LOSSES[name], context)
            return values if FEATURE_LOSSES[name].unit == "token" else self.task.by_example(values, context.batch)
        for output in self.task.output_names:
            ours, theirs = context.student[output].shape, context.teacher[output].shape
            if ours != theirs and OUTPUT_LOSSES[name].same_shape:
                raise DistillError(
                    f"The student's {output} has shape {tuple(ours)}, and the teacher's {tuple(theirs)}. "
                    "End the student in a layer with the teacher's number of outputs."
                )
        known = {
            "temperature": context.temperature,
            "beta": self.args.jsd_beta,
            "mask": context.masks[self.task.soft_unit],
        }
        values = self.task.soft_loss(OUTPUT_LOSSES[name], context.student, context.teacher, context.batch, **known)
        return context.teacher.where_aligned(values) if self.task.soft_unit == "token" else values

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        weights = self.loss_plan.weights()  # alpha, 1 - alpha and hidden_weight, as scheduled
        context = self.run_models(model, inputs, mapped=True, hidden_states=self._subclass_may_read(HIDDEN))
        terms = TermMeans(self._term, context.masks, divisors=num_items_in_batch)

        with autocast(self.args.device, torch.float32):
            if "soft" in weights:
                terms.add("soft", self.soft_loss(context))
            if "hard" in weights and all(name in inputs for name in self.label_names):
                terms.add("hard", self.hard_loss(context))
            if "hidden" in weights:
                terms.add("hidden", self.hidden_loss(context))
            for name in self.loss_plan.named:
                terms.add(name, self.named_loss(name, context))
            extras = self.extra_losses(context)
            for name, values in extras.items():
                terms.add(name, values)
        weights |= self._extra_weights(extras)
        weights = self.balance.balanced(weights)
        loss = sum(weights[name] * mean for name, mean in terms.by_name.items())

        self.finite_check.add(loss, terms.by_name, context.step)
        if terms.in_training_step:
            self.record_terms(terms.by_name, weights)
        return (loss, context.student) if return_outputs else loss

    @torch.no_grad()
    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Any, Any, Any]:
        """The student alone. Its loss is the hard term, so that runs with other weights can be compared by it."""
        batch = self._prepare_inputs(self.mark_real_rows(inputs))
        context = self.run_models(model, batch, mapped=False, hidden_states=self._subclass_may_read(HIDDEN))
        loss = labels = None
        if all(name in batch for name in self.label_names):
            loss = TermMeans(self._term, context.masks).add("hard", self.hard_loss(context))
            self.record_eval_loss(loss, count=context.masks[self._term("hard").unit].sum())
            labels = _unwrap(self.task.reported_labels(context.batch))
        elif prediction_loss_only and self.task.learns_without_labels and self.teachers.models:
            loss = TermMeans(self._term, context.masks).add("soft", self.soft_loss(context))
            self.record_eval_loss(loss, count=context.masks[self._term("soft").unit].sum())
        if prediction_loss_only:
            return loss, None, None
        return loss, _unwrap(self.task.predictions(context.student, context.batch)), labels

    def reads_are_known(self) -> bool:
        own_loss = type(self).compute_loss is not DistillationTrainer.compute_loss or self.hard_loss_func is not None
        return not (own_loss or self._subclass_may_read(HIDDEN))

    def _extra_weights(self, extras: Mapping[str, Tensor]) -> dict[str, float]:
        check_term_names(self.terms, extras)
        return self.loss_plan.extra_weights({name: self._term(name).weight for name in extras})

    def _term(self, name: str) -> Term:
        units: dict[str, Unit] = dict.fromkeys(("soft", *self.loss_plan.named), self.task.soft_unit)
        units |= {each: FEATURE_LOSSES[each].unit for each in self.loss_plan.named if each in FEATURE_LOSSES}
        units |= {"hard": "label", "hidden": FEATURE_LOSSES[self.args.hidden_loss].unit}
        return self.terms.get(name) or Term(units.get(name, "example"))

    def _subclass_may_read(self, output: str) -> bool:
        """Whether any hook that a subclass overrides has declared this output, or has not declared what it reads."""
        overridden = {hook for hook in HOOKS if getattr(type(self), hook) is not getattr(DistillationTrainer, hook)}
        # Which extra terms there are shows only after the forward pass, and any of them may be undeclared.
        declared = [self._term(hook.removesuffix("_loss")).reads for hook in overridden - {"extra_losses"}]
        return "extra_losses" in overridden or any(reads is None or output in reads for reads in declared)


def _unwrap(tensors: list[Tensor]) -> Tensor | tuple[Tensor, ...]:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)
