"""The teacher's pass for a budget, over as many texts as leave the students time to learn from them."""

import time
from dataclasses import dataclass

import numpy as np

from hf_distill.console import progress
from hf_distill.data.rows import Rows
from hf_distill.training.prefill import can_prefill, in_large_batches
from hf_distill.workflows import stages
from hf_distill.workflows.candidates import Candidate
from hf_distill.workflows.preparation import Job
from hf_distill.workflows.run import Run

SHARE_OF_THE_TIME = 0.5
FEWEST_ROWS, GROWTH = 512, 1.25
"""The rows come in parts that grow. One that is cut short is left out, since its longest texts ran first."""


@dataclass(frozen=True)
class Ration:
    rows: int = 0
    minutes: float = 0
    max_minutes: float = 0
    """The limit that it was made under. Only a higher one adds to it, so a resumed training finds the same rows."""

    def of(self, lessons: Rows) -> Rows:
        return lessons[np.sort(_by_priority(lessons)[: self.rows])]


def extended(ration: Ration, run: Run, job: Job, candidate: Candidate) -> Ration:
    """Fills the teacher's cache. Where there is none to fill, the teacher runs with each step and all rows are used."""
    limit, total, began = run.settings.max_minutes, len(job.lessons), time.monotonic()
    if ration.rows == total or limit <= ration.max_minutes:
        return ration
    if total <= FEWEST_ROWS or job.task.generates:
        return Ration(total)
    deadline = began + 60 * (SHARE_OF_THE_TIME * limit - ration.minutes)
    rows, done = job.lessons[_by_priority(job.lessons)], ration.rows
    student, args = candidate.start(run, job)[0], run.arguments({}, job.scratch / "ration")
    with progress("Running the teacher", total=total, done=done) as bar:
        while done < total and (not done or time.monotonic() < deadline):
            part = rows[done : max(FEWEST_ROWS, int(done * GROWTH))]
            trainer = stages.make_trainer(job, part, student, job.teacher, args, "")
            loader, args.disable_tqdm = trainer.get_train_dataloader(), True
            if not can_prefill(trainer.teachers.caches, loader):
                done = total
                break
            for batch in in_large_batches(loader.dataset, loader.collate_fn, args):
                if done and time.monotonic() > deadline:
                    break
                trainer.teacher_outputs(batch).fetch()
            else:
                done += len(part)
                bar.update(len(part))
    return Ration(done, ration.minutes + (time.monotonic() - began) / 60, limit)


def _by_priority(lessons: Rows) -> np.ndarray:
    """Rows with gold labels first, and shuffled, since a file may be sorted by class."""
    shuffled = np.random.default_rng(0).permutation(len(lessons))
    return shuffled[np.argsort(~lessons.labelled[shuffled], kind="stable")]
