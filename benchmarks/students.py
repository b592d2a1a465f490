"""Starting points and strategies for a small student, with the same steps, scored on validation data.

    python -m benchmarks.students --teacher runs/banking77/teacher --data data/banking77 --output_dir runs/students

Finished trials are kept in the output folder, so it can be stopped, or run again with more seeds for some of them.
"""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.trials import run_trials, trial_parser
from hf_distill.students.checkpoints import ENGLISH
from hf_distill.workflows.loading import Loaded, load, with_new_head
from hf_distill.workflows.preparation import Job, prepared
from hf_distill.workflows.run import Run
from hf_distill.workflows.stages import make_trainer
from hf_distill.workflows.starts import Shape, start

SMALL, NARROW = Shape(2), Shape(2, 256)


@dataclass
class Trial:
    shape: Shape = SMALL
    """Of the small model, or of the teacher if it is narrow."""
    variants: bool = True
    taught: bool = True
    is_random: bool = False
    settings: dict[str, Any] = field(default_factory=dict)


TRIALS = {
    "two layers of the small model": Trial(),
    "the same without variants": Trial(variants=False),
    "labels alone": Trial(variants=False, taught=False),
    "a moving average": Trial(variants=False, taught=False, settings={"teacher_ema": 0.99}),
    "projected from the teacher": Trial(NARROW),
    "the same shape, random start": Trial(NARROW, is_random=True),
}


def score(trial: Trial, given: dict[str, Any], job: Job, small: Loaded) -> float:
    alone = {} if trial.taught else {"teacher": None, "augment": None, "student": small.model.name_or_path}
    run = Run(given | alone | trial.settings)
    run.settle(job.task)
    student, chosen = start(run, job, None if trial.shape.is_narrow else small, trial.shape)
    if trial.is_random:
        student = replace(student, model=type(student.model)(student.model.config))
    rows, teacher = job.lessons if trial.variants else job.splits.train, job.teacher if trial.taught else None
    trainer = make_trainer(job, rows, student, teacher, run.arguments(chosen, run.folder.student), "")
    trainer.train()
    return 100 * trainer.evaluate()[f"eval_{job.task.main_metric}"]


def main() -> None:
    parser = trial_parser(__doc__, TRIALS)
    parser.add_argument("--small_model", default=ENGLISH)
    parser.add_argument("--steps", type=int, default=1100)
    parser.add_argument("--settings", type=json.loads, default={}, help="For every trial, as JSON.")
    flags = parser.parse_args()

    given = {name: getattr(flags, name) for name in ("teacher", "data", "output_dir")}
    given |= {
        "student_layers": 2,
        "augment": 3,
        "max_steps": flags.steps,
        "learning_rate": 1e-3,
        "eval_strategy": "no",
        "save_strategy": "no",
    }
    with prepared(given) as (_, job):
        small = load(flags.small_model, job.task, "small model", to_train=True)

        def named(name: str, seed: int) -> float:
            source = with_new_head(small, job.classes.names, seed)
            return score(TRIALS[name], given | flags.settings | {"seed": seed}, job, source)

        run_trials(flags, named, job.task.main_metric, f" {json.dumps(flags.settings)}" if flags.settings else "")


if __name__ == "__main__":
    main()
