"""Starting points and strategies for a small student, with the same steps, scored on validation data.

    python -m benchmarks.students --teacher runs/banking77/teacher --data data/banking77 --output_dir runs/students

Finished trials are kept in the output folder, so it can be stopped, or run again with more seeds for some of them.
"""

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
ASSISTANT = Shape(4)
SHARES_OF_A_CASCADE = (0.2, 0.5)
"""Of the steps. The assistant's take 2.5 times as long, so both routes take the same time."""


@dataclass
class Trial:
    shape: Shape = SMALL
    """Of the small model, or of the teacher if it is narrow."""
    variants: bool = False
    teachers: int = 1
    taught_by: Trial | None = None
    """Its student is this one's teacher."""
    share_of_steps: float = 1
    is_random: bool = False
    settings: dict[str, Any] = field(default_factory=dict)


TRIALS = {
    "distilled": Trial(),
    "with variants": Trial(variants=True),
    "labels alone": Trial(teachers=0),
    "a moving average": Trial(teachers=0, settings={"teacher_ema": 0.99}),
    "a finished copy": Trial(taught_by=Trial(teachers=0)),
    "two teachers": Trial(teachers=2),
    "a cascade": Trial(
        taught_by=Trial(ASSISTANT, share_of_steps=SHARES_OF_A_CASCADE[0]), share_of_steps=SHARES_OF_A_CASCADE[1]
    ),
    "projected from the teacher": Trial(NARROW, variants=True),
    "the same shape, random start": Trial(NARROW, variants=True, is_random=True),
}


def trained(trial: Trial, given: dict[str, Any], job: Job, small: Loaded) -> tuple[Loaded, float]:
    teacher = trained(trial.taught_by, given, job, small)[0] if trial.taught_by else job.teacher
    alone = {} if trial.teachers else {"teacher": None, "augment": None, "student": small.model.name_or_path}
    run = Run(given | alone | trial.settings | {"max_steps": round(given["max_steps"] * trial.share_of_steps)})
    run.settle(job.task)
    student, chosen = start(run, job, None if trial.shape.is_narrow else small, trial.shape)
    if trial.is_random:
        student = replace(student, model=type(student.model)(student.model.config))
    job = replace(job, other_teachers=job.other_teachers if trial.teachers > 1 else [])
    rows, args = job.lessons if trial.variants else job.splits.train, run.arguments(chosen, run.folder.student)
    trainer = make_trainer(job, rows, student, teacher if trial.teachers else None, args, "")
    trainer.train()
    score = trainer.evaluate()[f"eval_{job.task.main_metric}"]
    trainer.save_model(job.scratch / "trained")
    return load(job.scratch / "trained", job.task, "student"), 100 * score


def main() -> None:
    parser = trial_parser(__doc__, TRIALS)
    parser.add_argument("--small_model", default=ENGLISH)
    parser.add_argument("--second_teacher", help="For the trial with two.")
    parser.add_argument("--steps", type=int, default=1100)
    flags = parser.parse_args()

    given = {
        "teacher": list(filter(None, [flags.teacher, flags.second_teacher])),
        "data": flags.data,
        "output_dir": flags.output_dir,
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
            return trained(TRIALS[name], given | {"seed": seed}, job, source)[1]

        run_trials(flags, named, job.task.main_metric, f", {flags.steps:,} steps")


if __name__ == "__main__":
    main()
