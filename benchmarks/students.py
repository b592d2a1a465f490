"""Starting points and strategies for a small student, with the same steps, scored on validation data.

    python -m benchmarks.students --teacher runs/banking77/teacher --data data/banking77 --output_dir runs/students

Finished trials are kept in the output folder, so it can be stopped, or run again with more seeds for some of them.
"""

import argparse
import json
import statistics
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.measuring import machine, show
from hf_distill.students.checkpoints import ENGLISH
from hf_distill.workflows.loading import Loaded, load, with_new_head
from hf_distill.workflows.preparation import Job, prepared
from hf_distill.workflows.run import Run
from hf_distill.workflows.stages import make_trainer
from hf_distill.workflows.starts import Shape, start

SMALL, NARROW = Shape(2, first_layers=True), Shape(2, 256)


@dataclass
class Trial:
    shape: Shape = SMALL
    """Of the small model, or of the teacher if it is narrow."""
    variants: bool = True
    taught: bool = True
    is_random: bool = False
    settings: dict[str, Any] = field(default_factory=dict)


THAWED = {"freeze_embeddings": False}
TRIALS = {
    "small model, first layers": Trial(),
    "the same without variants": Trial(variants=False),
    "the same, layers spread": Trial(Shape(2), settings={"learning_rate": 3e-4}),
    "labels alone": Trial(variants=False, taught=False),
    "a moving average": Trial(variants=False, taught=False, settings={"teacher_ema": 0.99}),
    "projected from the teacher": Trial(NARROW, settings=THAWED),
    "the same shape, random start": Trial(NARROW, is_random=True, settings=THAWED),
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
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("teacher", "data", "output_dir"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--small_model", default=ENGLISH)
    parser.add_argument("--steps", type=int, default=1100)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--trials", nargs="+", default=list(TRIALS))
    parser.add_argument("--settings", type=json.loads, default={}, help="For every trial, as JSON.")
    flags = parser.parse_args()

    given = {name: getattr(flags, name) for name in ("teacher", "data", "output_dir")}
    given |= {"student_layers": 2, "augment": 3, "max_steps": flags.steps, "eval_strategy": "no", "save_strategy": "no"}
    record = Path(flags.output_dir, "trials.json")
    with prepared(given) as (_, job):
        small = load(flags.small_model, job.task, "small model", to_train=True)
        results: dict[str, dict[str, float]] = json.loads(record.read_bytes()) if record.exists() else {}
        for seed, name in ((seed, name) for seed in flags.seeds for name in flags.trials):
            scores = results.setdefault(f"{name} {json.dumps(flags.settings) if flags.settings else ''}".strip(), {})
            if str(seed) not in scores:
                began, source = time.perf_counter(), with_new_head(small, job.classes.names, seed)
                scores[str(seed)] = score(TRIALS[name], given | flags.settings | {"seed": seed}, job, source)
                record.write_text(json.dumps(results))
                print(
                    f"{name}, seed {seed}: {scores[str(seed)]:.2f} in {time.perf_counter() - began:.0f} s", flush=True
                )

    rows = [
        [name, f"{statistics.mean(scores.values()):.2f}", ", ".join(f"{each:.1f}" for each in scores.values())]
        for name, scores in results.items()
    ]
    show(f"Validation {job.task.main_metric} on {machine()}", [["Student", "Mean", "Seeds"], *rows])


if __name__ == "__main__":
    main()
