"""`DistillationTrainer`: the loss, and the four hooks that a subclass overrides."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hf_distill.losses.features import feature_mse
from hf_distill.models import autocast
from hf_distill.teachers.base import HIDDEN
from hf_distill.training.context import LossContext
from hf_distill.training.teaching import TeachingTrainer
from hf_distill.training.terms import Term, check_finite, masked_sum

HOOKS = {"soft": "soft_loss", "hard": "hard_loss", "hidden": "hidden_loss"}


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
            return self.task.hard_loss(context.student, context.batch, self.args.label_smoothing_factor)
        # Given this batch's own count, the function returns a mean whether or not it uses the count.
        labelled = context.masks["label"]
        labels = context.batch[self.label_names[0]].masked_fill(~labelled, -100)
        mean = self.hard_loss_func(context.student, labels, num_items_in_batch=labelled.sum().clamp(min=1))
        return (mean if labelled.any() else 0 * context.student[self.task.output_names[0]].sum()).expand(labelled.shape)

    def hidden_loss(self, context: LossContext) -> Tensor:
        """The squared error for each token, averaged over features and over the mapped layers."""
        return torch.stack([pair.weight * feature_mse(pair.student, pair.teacher) for pair in context.layer_pairs]).sum(
            0
        )

    def extra_losses(self, context: LossContext) -> Mapping[str, Tensor]:
        """Further terms, by name. Each has weight 1 and a value for each example, unless `terms` says otherwise."""
        return {}

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        terms = self._weighted_terms(labelled=self.label_names[0] in inputs)
        context = self.run_models(model, inputs, hidden_states=self._may_read_hidden_states(terms))
        with autocast(self.args.device, torch.float32):
            values = {name: getattr(self, HOOKS[name])(context) for name in terms}
            extras = self.extra_losses(context)
        terms |= {name: self.terms.get(name, Term()) for name in extras}

        # In a training step, the counts cover all the batches and processes that make up the update.
        in_step = isinstance(num_items_in_batch, dict)
        counts = (
            num_items_in_batch if in_step else {unit: mask.sum().clamp(min=1) for unit, mask in context.masks.items()}
        )
        means = {
            name: masked_sum(name, value, terms[name].unit, context.masks) / counts[terms[name].unit]
            for name, value in {**values, **extras}.items()
        }
        loss = torch.stack([terms[name].weight * mean for name, mean in means.items()]).sum()

        check_finite(loss, means, context.step)
        if in_step:
            self.record_terms(means)
        return (loss, context.student) if return_outputs else loss

    @torch.no_grad()
    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Any, Any, Any]:
        """The student alone. Its loss is the hard term, so that runs with other weights can be compared by it."""
        batch = self._prepare_inputs(self.mark_real_rows(inputs))
        term = self._term("hard")
        context = self.run_models(model, batch, hidden_states=term.reads is None or HIDDEN in term.reads)
        loss = labels = None
        if all(name in batch for name in self.label_names):
            total, count = (
                masked_sum("hard", self.hard_loss(context), term.unit, context.masks),
                context.masks[term.unit].sum(),
            )
            self.record_eval_loss(total, count)
            loss, labels = total / count.clamp(min=1), _unwrap([batch[name] for name in self.label_names])
        if prediction_loss_only:
            return loss, None, None
        return loss, _unwrap([context.student[name].float() for name in self.task.output_names]), labels

    def _weighted_terms(self, labelled: bool) -> dict[str, Term]:
        """The built-in terms that take part. The weights are read afresh, as a search or a callback may set them."""
        alpha, hidden_weight = (self.args.alpha, self.args.hidden_weight) if self.teachers.models else (0.0, 0.0)
        weights = {"soft": alpha, "hard": (1 - alpha) * labelled, "hidden": hidden_weight}
        return {name: replace(self._term(name), weight=weight) for name, weight in weights.items() if weight}

    def _term(self, name: str) -> Term:
        built_in = {
            "soft": Term(self.task.soft_unit, self.task.output_names),
            "hard": Term("label", self.task.output_names),
            "hidden": Term("token", [HIDDEN]),
        }[name]
        return self.terms.get(name, replace(built_in, reads=None) if self._overrides(HOOKS[name]) else built_in)

    def _may_read_hidden_states(self, terms: Mapping[str, Term]) -> bool:
        # Which extra terms there are shows only after the forward pass, and some may be undeclared.
        return self._overrides("extra_losses") or any(t.reads is None or HIDDEN in t.reads for t in terms.values())

    def _overrides(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(DistillationTrainer, hook)


def _unwrap(tensors: list[Tensor]) -> Tensor | tuple[Tensor, ...]:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)
