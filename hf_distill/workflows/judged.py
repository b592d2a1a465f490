"""A run's trainers, which choose their best epoch or penalty by the very scores that the report gives."""

import time
from typing import Any

import torch
from accelerate.utils import gather_object

from hf_distill.data.rows import Rows
from hf_distill.judging import Judge
from hf_distill.losses import OUTPUT_LOSSES
from hf_distill.students.linear import calibrate_ngrams, fit_ngrams
from hf_distill.trainer import DistillationTrainer
from hf_distill.training.prefill import in_large_batches


class JudgedTrainer(DistillationTrainer):
    judge: Judge
    validation: Rows

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        if (self.args.metric_for_best_model or "").endswith("loss"):
            return super().evaluate(*args, **kwargs)
        start, rows = time.perf_counter(), self.validation
        # A sharded model runs on all processes in step, so there each scores every row.
        is_shared_out = not (self.is_fsdp_enabled or self.is_deepspeed_enabled)
        own = rows[self.args.process_index :: self.args.world_size] if is_shared_out else rows
        self.judge.model.model = self.accelerator.unwrap_model(self.model).eval()  # type: ignore[attr-defined]
        with self.accelerator.autocast():
            found = list(zip(self.judge.outputs(own.inputs(), own.gold()), own.gold()))
        outputs, gold = zip(*gather_object(found) if is_shared_out else found)
        self.judge.calibrate(outputs, gold)
        scores = self.task.score(self.judge.answers(outputs), gold, self.judge.classes)
        metrics = {f"eval_{name}": value for name, value in (scores | {"runtime": time.perf_counter() - start}).items()}
        self.log(metrics)
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics


class NgramTrainer(JudgedTrainer):
    """The same loss, minimised over all rows at once and on the CPU."""

    def train(self, *_args: Any, **_kwargs: Any) -> None:
        loader, weights, args = self.get_train_dataloader(), self.loss_plan.weights(), self.args
        hard_weight, soft = weights.pop("hard", 0), args.soft_loss or self.task.soft_losses[0]
        batches, taught = [], []
        for batch in in_large_batches(loader.dataset, loader.collate_fn, args):
            batches.append({name: batch[name] for name in ("input_ids", "attention_mask", "labels")})
            taught += [self.teacher_outputs(batch).logits.cpu()] if weights else []
        gold = {"labels": torch.cat([batch["labels"] for batch in batches])}
        teacher = {"logits": torch.cat(taught)} if taught else {}
        class_weights = None if self.class_weights is None else self.class_weights.cpu()
        known = {
            "temperature": args.temperature,
            "beta": args.jsd_beta,
            "mask": torch.ones_like(gold["labels"], dtype=torch.bool),
        }

        def loss(logits: torch.Tensor) -> torch.Tensor:
            hard = self.task.hard_loss({"logits": logits}, gold, args.label_smoothing_factor, class_weights)
            total = hard_weight * hard.sum() / self.task.labelled(gold).sum().clamp(min=1)
            for name, weight in weights.items():
                term = OUTPUT_LOSSES[soft if name == "soft" else name]
                total = total + weight * self.task.soft_loss(term, {"logits": logits}, teacher, gold, **known).mean()
            return total

        rows = self.validation
        fit_ngrams(self.model.cpu(), batches, loss, lambda: self.judge.main_score(rows))
        calibrate_ngrams(self.model, self.judge.outputs(rows.inputs(), rows.gold()), rows.gold())
