"""The teacher's pass for a budget, over as many texts as leave the students time to learn from them."""

import gc
import math
import time
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from hf_distill.console import progress
from hf_distill.data.rows import Rows
from hf_distill.training.prefill import can_prefill, in_large_batches
from hf_distill.workflows import stages
from hf_distill.workflows.candidates import Candidate
from hf_distill.workflows.loading import Loaded
from hf_distill.workflows.preparation import Job
from hf_distill.workflows.run import Run

type Outcome = Literal["cached", "too late", "no cache"]

SHARE_OF_THE_TIME = 0.5
WORTH_A_RESTART = 2
"""More rows mean training all candidates again, so a limit that grows by less than this factor goes to them."""
FEWEST_ROWS, GROWTH = 512, 1.25
"""The rows come in parts that grow. One that is cut short is left out, since its longest texts ran first."""


@dataclass(frozen=True)
class Ration:
    rows: int = 0
    minutes: float = 0
    max_minutes: float = 0
    """The limit that it was made under."""

    def of(self, job: Job) -> Rows:
        return job.lessons[np.sort(job.by_priority()[: self.rows])]


def extended(ration: Ration, run: Run, job: Job, candidate: Candidate) -> Ration:
    """Fills the teacher's cache. Where that cannot be done or is not worth it, all rows are used."""
    limit, total, began = run.settings.max_minutes, len(job.lessons), time.monotonic()
    if ration.rows == total or limit < WORTH_A_RESTART * ration.max_minutes:
        return ration
    if total <= FEWEST_ROWS or job.task.generates or run.args.max_steps > 0:
        return Ration(total)
    deadline = began + 60 * (SHARE_OF_THE_TIME * limit - ration.minutes)
    rows, done = job.lessons[job.by_priority()], ration.rows
    student, args = candidate.start(run, job)[0], run.arguments({}, job.scratch / "ration")
    with progress("Running the teacher", total=total, done=done) as bar:
        while done < total and (not done or time.monotonic() < deadline):
            part = rows[done : max(FEWEST_ROWS, int(done * GROWTH))]
            outcome = _run_teacher(part, job, student, args, deadline if done else math.inf, bar)
            if args.teacher_dtype:  # each trainer has its own copy of the teacher, and is in a cycle of references
                gc.collect()
            if outcome == "no cache":
                return Ration(total)
            done += len(part) if outcome == "cached" else 0
    return Ration(done, ration.minutes + (time.monotonic() - began) / 60, limit)


def _run_teacher(part: Rows, job: Job, student: Loaded, args: Any, deadline: float, bar: Any) -> Outcome:
    trainer, end = stages.make_trainer(job, part, student, job.teacher, args, ""), bar.n + len(part)
    loader, args.disable_tqdm = trainer.get_train_dataloader(), True
    is_useful = partial(can_prefill, trainer.teachers.caches, loader)
    if trainer.loss_plan.weights().keys() == {"hard"} or not is_useful():
        return "no cache"
    for batch in in_large_batches(loader.dataset, loader.collate_fn, args):
        if time.monotonic() > deadline:
            return "too late"
        trainer.teacher_outputs(batch).fetch()
        if not is_useful():  # the disk is full
            return "no cache"
        bar.update(min(len(batch["input_ids"]), end - bar.n))  # a row may make several
    return "cached"
