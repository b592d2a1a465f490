"""`DistillationTrainer`: the loss, and the four hooks that a subclass overrides."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hf_distill.losses.features import feature_mse
from hf_distill.losses.logits import NO_LABEL
from hf_distill.models import autocast
from hf_distill.tasks.base import Unit
from hf_distill.teachers.base import HIDDEN
from hf_distill.training.context import LossContext
from hf_distill.training.teaching import TeachingTrainer
from hf_distill.training.terms import Term, TermMeans

HOOKS = ("soft_loss", "hard_loss", "hidden_loss", "extra_losses")


class DistillationTrainer(TeachingTrainer):
    """A `transformers.Trainer` whose loss is `alpha * soft + (1 - alpha) * hard + hidden_weight * hidden`.

    Args:
        model: The student, as a model, a Hub id or a folder.
        args: A `DistillationArguments`.
        teacher_model: The same kinds as `model`, or a list of them. `None` trains on the labels alone.
        teacher_processing_class: The teacher's tokenizer, or a list of them. Default: the one stored with it.
        compute_loss_func: As in the Trainer; here it is the hard term.

    The other arguments are the Trainer's. To change the loss, override `soft_loss`, `hard_loss`, `hidden_loss` or
    `extra_losses`. Each returns one value for each unit, and the trainer masks, averages, weighs and logs them.
    """

    def soft_loss(self, context: LossContext) -> Tensor:
        """T² · KL(teacher ‖ student) for each example."""
        return self.task.soft_loss(context.student, context.teacher, self.args.temperature)

    def hard_loss(self, context: LossContext) -> Tensor:
        """The task's own loss for each label. It is also `eval_loss`."""
        if self.hard_loss_func is None:
            return self.task.hard_loss(
                context.student, context.batch, self.args.label_smoothing_factor, self.class_weights
            )
        # Given this batch's own count, the function returns a mean whether or not it uses the count.
        labelled = context.masks["label"]
        labels = context.batch[self.label_names[0]].masked_fill(~labelled, NO_LABEL)
        mean = self.hard_loss_func(context.student, labels, num_items_in_batch=labelled.sum().clamp(min=1))
        return (mean if labelled.any() else 0 * context.student[self.task.output_names[0]].sum()).expand(labelled.shape)

    def hidden_loss(self, context: LossContext) -> Tensor:
        """The squared error for each token, averaged over features and over the mapped layers."""
        errors = [pair.weight * feature_mse(pair.student, pair.teacher) for pair in context.layer_pairs]
        return torch.stack(errors).sum(0)

    def extra_losses(self, context: LossContext) -> Mapping[str, Tensor]:
        """Further terms, by name. Each has weight 1 and a value for each example, unless `terms` says otherwise."""
        return {}

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        alpha, hidden_weight = (self.args.alpha, self.args.hidden_weight) if self.teachers.models else (0.0, 0.0)
        labelled = all(name in inputs for name in self.label_names)
        context = self.run_models(model, inputs, hidden_states=hidden_weight > 0 or self._subclass_may_read(HIDDEN))
        mean = TermMeans(self._term, context.masks, divisors=num_items_in_batch)

        with autocast(self.args.device, torch.float32):
            soft = mean("soft", self.soft_loss(context)) if alpha > 0 else 0
            hard = mean("hard", self.hard_loss(context)) if alpha < 1 and labelled else 0
            hidden = mean("hidden", self.hidden_loss(context)) if hidden_weight > 0 else 0
            extras = [self._term(name).weight * mean(name, each) for name, each in self.extra_losses(context).items()]
        loss = alpha * soft + (1 - alpha) * hard + hidden_weight * hidden + sum(extras)

        self.finite_check.add(loss, mean.by_name, context.step)
        if mean.in_training_step:
            self.record_terms(mean.by_name)
        return (loss, context.student) if return_outputs else loss

    @torch.no_grad()
    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Any, Any, Any]:
        """The student alone. Its loss is the hard term, so that runs with other weights can be compared by it."""
        batch = self._prepare_inputs(self.mark_real_rows(inputs))
        context = self.run_models(model, batch, hidden_states=self._subclass_may_read(HIDDEN))
        loss = labels = None
        if all(name in batch for name in self.label_names):
            loss = TermMeans(self._term, context.masks)("hard", self.hard_loss(context))
            self.record_eval_loss(loss, count=context.masks[self._term("hard").unit].sum())
            labels = _unwrap([batch[name] for name in self.label_names])
        if prediction_loss_only:
            return loss, None, None
        return loss, _unwrap([context.student[name].float() for name in self.task.output_names]), labels

    def reads_are_known(self) -> bool:
        own_loss = type(self).compute_loss is not DistillationTrainer.compute_loss or self.hard_loss_func is not None
        return not (own_loss or self._subclass_may_read(HIDDEN))

    def _term(self, name: str) -> Term:
        units: dict[str, Unit] = {"soft": self.task.soft_unit, "hard": "label", "hidden": "token"}
        return self.terms.get(name) or Term(units.get(name, "example"))

    def _subclass_may_read(self, output: str) -> bool:
        """Whether any hook that a subclass overrides has declared this output, or has not declared what it reads."""
        overridden = {hook for hook in HOOKS if getattr(type(self), hook) is not getattr(DistillationTrainer, hook)}
        # Which extra terms there are shows only after the forward pass, and any of them may be undeclared.
        declared = [self._term(hook.removesuffix("_loss")).reads for hook in overridden - {"extra_losses"}]
        return "extra_losses" in overridden or any(reads is None or output in reads for reads in declared)


def _unwrap(tensors: list[Tensor]) -> Tensor | tuple[Tensor, ...]:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)
