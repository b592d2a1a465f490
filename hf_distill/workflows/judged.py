"""A run's trainer, which chooses its best epoch by the very scores that the report gives."""

import time
from typing import Any

from accelerate.utils import gather_object

from hf_distill.data.rows import Rows
from hf_distill.judging import Judge
from hf_distill.trainer import DistillationTrainer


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
        self.judge.model.model.eval()  # type: ignore[attr-defined]
        with self.accelerator.autocast():
            found = list(zip(self.judge.outputs(own.inputs(), own.gold()), own.gold()))
        outputs, gold = zip(*gather_object(found) if is_shared_out else found)
        self.judge.calibrate(outputs, gold)
        scores = self.task.score(self.judge.answers(outputs), gold, self.judge.classes)
        metrics = {f"eval_{name}": value for name, value in (scores | {"runtime": time.perf_counter() - start}).items()}
        self.log(metrics)
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics
