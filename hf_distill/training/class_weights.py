"""The weight of each class in the hard term."""

from collections.abc import Sequence
from typing import Any

import datasets
import numpy as np
import torch
from torch import Tensor

from hf_distill.errors import DistillError, listed
from hf_distill.losses.logits import NO_LABEL
from hf_distill.tasks.base.training import LABEL_COLUMNS


def class_weights(setting: Sequence[float] | str, dataset: Any, classes: Sequence[str] | None) -> Tensor:
    """Balanced weights give each class the same total, and average 1 over the rows, so `alpha` keeps its meaning."""
    if not isinstance(setting, str):
        if classes and len(setting) != len(classes):
            raise DistillError(f"class_weights has {len(setting)} entries. Give one for each of {listed(classes)}.")
        return torch.tensor(setting)
    column = next((name for name in LABEL_COLUMNS if hasattr(dataset, "__len__") and name in dataset[0]), None)
    if column is None:
        raise DistillError("class_weights='balanced' needs a data set with a length and labels. Give the weights.")
    values = (
        dataset[column][:]
        if isinstance(dataset, datasets.Dataset)
        else [dataset[i][column] for i in range(len(dataset))]
    )
    labels = torch.from_numpy(np.hstack(list(values)))
    counts = labels[labels != NO_LABEL].bincount(minlength=len(classes or ()))
    return torch.where(counts > 0, counts.sum() / ((counts > 0).sum() * counts), 1.0)
