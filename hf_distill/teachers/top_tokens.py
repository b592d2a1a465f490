"""A language model's likeliest tokens: finding them for `hf-distill label`, and teaching from them later."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_distill.calling import on_device
from hf_distill.data.token_labels import TOP_K, as_cell, record_type
from hf_distill.errors import DistillError, listed, not_finite
from hf_distill.exchanges import Exchange
from hf_distill.inference import TorchPredictor
from hf_distill.losses.chunked import TopTokens
from hf_distill.serving.batching import length_batches
from hf_distill.tasks.base import Batch, Task
from hf_distill.tasks.base.training import Example
from hf_distill.teachers.base import Teacher
from hf_distill.teachers.views import TEACHER_PREFIX, View

RECORDS, COUNT = "top_tokens", "top_k"
"""The columns of a tokenized row: its records as bytes, and how many tokens each names."""
IDS, LOG_PROBABILITIES = f"{TEACHER_PREFIX}.ids", f"{TEACHER_PREFIX}.log_probabilities"


@torch.no_grad()
def top_token_cells(teacher: TorchPredictor, inputs: Sequence[Any], batch_size: int) -> list[dict[str, Any]]:
    task: Any = teacher.task
    feeder, known = teacher.decoder.feeder, len(teacher.processor)  # a student may lack the rows that pad a vocabulary
    exchanges = [Exchange(*each) for each in inputs]
    by_input = list(map(feeder.lines, exchanges))
    lines, found = [line for own in by_input for line in own], dict[int, Any]()
    for batch in length_batches(list(map(len, lines)), batch_size, teacher.tokens_in_a_batch):
        logits = task.logits(teacher.model, teacher.tensors(feeder.feed([lines[index] for index in batch])))
        values = logits.map(lambda each: torch.cat(TopTokens.of(each[:, :known], TOP_K), -1)).cpu()
        found |= {index: row[scored].numpy() for index, row, scored in zip(batch, values, logits.scored.cpu())}
    cells, parts = [], map(found.__getitem__, range(len(lines)))
    for exchange, own in zip(exchanges, by_input):
        values = np.vstack([*islice(parts, len(own))] or [np.zeros((0, 2 * TOP_K + 1))])
        if np.isnan(values).any():
            raise not_finite("The teacher's logits")
        targets = [token for line in own for token in feeder.targets(line)]
        cells.append(as_cell(exchange, targets, *np.hsplit(values, [values.shape[1] // 2])))
    return cells


class StoredTokens(Teacher, View):
    columns = (RECORDS, COUNT)

    def __init__(self, task: Task, device: torch.device) -> None:
        self.task, self.device = task, device

    def collate(self, examples: Sequence[Example], batch: Batch) -> dict[str, Tensor]:
        """In the batch's shape, so that it can be split among processes like the rest."""
        if RECORDS not in examples[0]:  # data for evaluation needs none
            return {}
        records = np.concatenate([np.frombuffer(each[RECORDS], record_type(each[COUNT])) for each in examples])
        scored = self.task.labelled(batch)
        flat = {
            IDS: records["ids"].astype(np.int64),
            LOG_PROBABILITIES: records["log_probabilities"].astype(np.float32),
        }
        tensors = {name: torch.from_numpy(each) for name, each in flat.items()}
        return {
            name: each.new_zeros(*scored.shape, each.shape[1]).index_put_((scored,), each)
            for name, each in tensors.items()
        }

    def __call__(self, batch: Batch, names: frozenset[str]) -> dict[str, Any]:
        if IDS not in batch:
            raise DistillError("This batch was not made from rows with soft labels. Keep their column.")
        if names != {"logits"}:
            raise DistillError(f"Stored soft labels have no {listed(names - {'logits'})}. Read their logits alone.")
        scored: Any = self.task.output_mask(batch)
        ids, log_probabilities = on_device([batch[name][scored] for name in (IDS, LOG_PROBABILITIES)], self.device)
        return {"logits": TopTokens(ids, log_probabilities, scored.shape)}
