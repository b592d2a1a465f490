"""What `hf-distill label` stores for a row: its classes' probabilities, or its tokens' likeliest alternatives."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hf_distill.classes import are_placeholders
from hf_distill.data.soft_labels import as_cell
from hf_distill.errors import DistillError, listed, not_finite
from hf_distill.exchanges import Exchange
from hf_distill.teachers.top_tokens import top_token_cells
from hf_distill.workflows.loading import Loaded
from hf_distill.workflows.settings import LabelSettings


class ClassLabeller:
    rows_at_a_time = 1024

    def __init__(self, task: Any) -> None:
        task.soft_labels_sum_to_one()  # which refuses a task without classes

    def check(self, value: Any) -> None:
        """Any text that could be read will do."""

    def classes(self, teacher: Loaded, settings: LabelSettings) -> list[str]:
        if not (own := teacher.classes):
            raise DistillError("The teacher has no trained head, so its answers are random. Use a fine-tuned one.")
        given = settings.class_names or own
        if given != own and not (are_placeholders(own) and len(set(given)) == len(own)):
            raise DistillError(
                f"The teacher's classes are {listed(own)}. Drop --class_names, or give one for each unnamed one."
            )
        return given

    def cells(self, teacher: Any, inputs: Sequence[Any], batch_size: int) -> list[dict[str, Any]]:
        if not np.isfinite(logits := teacher.outputs(inputs, batch_size)).all():
            raise not_finite("The teacher's logits")
        probabilities = teacher.decoder.probabilities(logits.astype(float))
        return [as_cell(teacher.decoder.labels, each) for each in probabilities.tolist()]


class TokenLabeller:
    rows_at_a_time, cells = 256, staticmethod(top_token_cells)

    def __init__(self, task: Any) -> None:
        self.task = task

    def check(self, value: Any) -> None:
        if value and self.task.gold(Exchange(*value)) is None:
            raise DistillError(f"The prompt {value[0]!r:.60} has no completion to label. Add one, or drop the row.")

    def classes(self, teacher: Loaded, settings: LabelSettings) -> list[str]:
        return []
