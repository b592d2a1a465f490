"""The Trainer's loop with exact averages: each term over its own count, across accumulation steps and processes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset
from transformers import Trainer
from transformers.trainer_pt_utils import LengthGroupedSampler

from hf_distill.calling import on_device
from hf_distill.data.sampler import SimilarLengthSampler
from hf_distill.errors import DistillError
from hf_distill.tasks.base import Batch, Task, Unit
from hf_distill.training.loss_plan import Balance
from hf_distill.training.terms import UNITS, FiniteCheck
from hf_distill.training.transfer import Transfer

REAL_ROWS = "real_rows"
"""A key added to an epoch's last batch, where Accelerate repeats rows so that every process gets as many."""


class CountingTrainer(Trainer):
    task: Task
    args: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._term_sums: dict[str, Tensor] = {}
        self._weighted_sums: dict[str, Tensor] = {}
        self._steps_summed = 0
        self._filler: Any = None
        self._real_rows: Tensor | None = None
        self._eval_totals: dict[str, Any] = defaultdict(float)
        self.finite_check, self.transfer = FiniteCheck(), Transfer()
        super().__init__(*args, **kwargs)
        self.balance = Balance(lambda values: self.accelerator.reduce(values, "mean"))
        self.add_callback(self.transfer)
        self.add_callback(self.balance)
        # With this off, both versions of the Trainer divide each loss by the number of accumulated batches.
        self.model_accepts_loss_kwargs = False

    def unit_masks(self, batch: Batch) -> dict[Unit, Tensor]:
        return self.task.unit_masks(batch, batch.get(REAL_ROWS, self._real_rows))

    def rewritten(self, batches: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """One optimizer step's batches as they are trained on."""
        return batches

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        """One optimizer step's batches, and for each unit the divisor that makes a batch's sum its share of the mean.

        The Trainer averages over batches and DDP over processes, so the divisor is the mean count of a batch.
        """
        batches = [self.mark_real_rows(batch) for _, batch in zip(range(num_batches), epoch_iterator)]
        if self.accelerator.num_processes > 1 and isinstance(self.train_dataset, IterableDataset):
            batches = self._as_many_as_the_others(batches, device)
        if not batches:
            return batches, None
        for batch in batches:
            for name in batch.keys() & self.task.label_names:
                self.task.check_labels(batch[name], self.model)
        batches = self.rewritten(batches)
        masks = [self.unit_masks(batch) for batch in batches]
        counts = torch.stack([torch.stack([each[unit].sum() for unit in UNITS]) for each in masks]).sum(0)
        counts = self.accelerator.reduce(on_device(counts, device), "sum").clamp(min=1)
        self._steps_summed += 1
        divisors = counts / (len(batches) * self.accelerator.num_processes)
        return self.transfer.send(batches, device), dict(zip(UNITS, divisors))

    def _as_many_as_the_others(self, batches: list[dict[str, Any]], device: torch.device) -> list[dict[str, Any]]:
        """A stream's shards may differ in length. A process whose own has ended runs a batch that does not count."""
        if batches:
            self._filler = {**batches[-1], REAL_ROWS: torch.zeros_like(self.task.unit_masks(batches[-1])["example"])}
        own = torch.tensor([[len(batches), self._filler is None]], device=device)
        most, any_is_empty = self.accelerator.gather(own).amax(0).tolist()
        if any_is_empty:
            raise DistillError("A process got no rows of the stream. Give it a shard with rows for each process.")
        return batches + [self._filler] * (most - len(batches))

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        # Taken out of the batch, which a subclass's own `compute_loss` may hand to a model as it is.
        inputs = dict(inputs)
        inputs.pop(self.args.length_column_name, None)
        self._real_rows = inputs.pop(REAL_ROWS, None)
        try:
            return super().training_step(model, inputs, num_items_in_batch)
        finally:
            self._real_rows = None

    def mark_real_rows(self, batch: Batch) -> dict[str, Any]:
        state = self.accelerator.gradient_state
        padded = self.accelerator.num_processes > 1 and self.accelerator.even_batches
        if not (padded and state.end_of_dataloader and state.remainder > 0):
            return dict(batch)
        examples = self.task.unit_masks(batch)["example"]
        positions = torch.arange(len(examples), device=examples.device) + self.accelerator.process_index * len(examples)
        return {**batch, REAL_ROWS: positions < state.remainder}

    def record_terms(self, means: Mapping[str, Tensor], weights: Mapping[str, Any]) -> None:
        shares = {name: mean.detach() / self.current_gradient_accumulation_steps for name, mean in means.items()}
        for name, share in shares.items():
            self._term_sums[name] = self._term_sums.get(name, 0) + share
            if self.args.schedule or self.args.balance_losses:
                self._weighted_sums[name] = self._weighted_sums.get(name, 0) + weights[name] * share
        if self.args.balance_losses:
            self.balance.add(shares)

    def reset_terms(self) -> None:
        self._term_sums, self._weighted_sums, self._steps_summed = {}, {}, 0

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Each term, and its mean weight if that changes. The products of the two add up to the loss."""
        self.finite_check.read()
        if "loss" in logs and self._term_sums:
            every = torch.stack([*self._term_sums.values(), *self._weighted_sums.values()])
            sums = iter(self.accelerator.reduce(every, "mean").tolist())
            plain, weighted = dict(zip(self._term_sums, sums)), dict(zip(self._weighted_sums, sums))
            logs |= {f"{name}_loss": total / self._steps_summed for name, total in plain.items()}
            logs |= {f"{name}_weight": total / (plain[name] or 1) for name, total in weighted.items()}
            self.reset_terms()
        super().log(logs, start_time)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        self.finite_check.read()
        super().save_model(*args, **kwargs)

    def record_eval_loss(self, mean: Tensor, count: Tensor) -> None:
        self._eval_totals["loss"] += mean * count
        self._eval_totals["count"] += count

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        """As in the stock Trainer, whose mean of batch means is off when batches hold unequal numbers of labels."""
        self._eval_totals.clear()
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        if self._eval_totals and output.metrics is not None:
            total, count = self.accelerator.reduce(torch.stack(list(self._eval_totals.values())), "sum").tolist()
            output.metrics[f"{metric_key_prefix}_loss"] = total / max(count, 1)
        return output

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        sampler = super()._get_train_sampler(train_dataset)
        if not isinstance(sampler, LengthGroupedSampler):
            return sampler
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        rows_per_step = sampler.batch_size * self.args.world_size
        return SimilarLengthSampler(sampler.lengths, rows_per_step, seed, lambda: int(self.state.epoch or 0))

    def _get_eval_sampler(self, eval_dataset: Any) -> None:
        """In order, always: under length grouping the stock `predict` returns its rows shuffled."""
        return None
