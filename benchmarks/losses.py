"""Every loss with the same student, steps and learning rate, scored on validation data.

    python -m benchmarks.losses --teacher dslim/bert-base-NER --data data/conll2003 --output_dir runs/losses --rows 2000

Finished trials are kept in the output folder, so it can be stopped, or run again with more seeds for some of them.
`--trials` takes their names, or settings as JSON.
"""

import json
from dataclasses import replace
from typing import Any

from benchmarks.trials import run_trials, trial_parser
from hf_distill.console import quiet_libraries
from hf_distill.hardware import tuned_process
from hf_distill.losses import FEATURE_LOSSES
from hf_distill.workflows.preparation import Job, prepare
from hf_distill.workflows.run import Run
from hf_distill.workflows.stages import make_trainer
from hf_distill.workflows.starts import build_student

# The sizes of the terms on features differ by orders of magnitude, so each gets the same share of the loss.
BALANCED = {"hidden_weight": 3.0, "balance_losses": True}
HEAVY: dict[str, Any] = {"hidden_loss": "hidden_mse"}
"""With the weight and the map that a run chooses for it."""
TRIALS: dict[str, dict[str, Any]] = {
    "labels alone": {"alpha": 0, "hidden_weight": 0},
    **{
        name: {"soft_loss": name, "hidden_weight": 0}
        for name in ("kl", "reverse_kl", "jsd", "mse", "dkd", "dist", "standardized_kl")
    },
    **{f"kl + {name}": {"soft_loss": "kl", "hidden_loss": name, **BALANCED} for name in FEATURE_LOSSES},
    "kl + heavy hidden_mse": HEAVY,
    "the same, layers first": HEAVY | {"schedule": "layers_first"},
    "the same, temperature 8 to 1": HEAVY | {"schedule": "temperature=8:1"},
}
ROWS_SCORED = 1000


def trial(given: dict[str, Any], job: Job) -> float:
    run = Run(given)
    run.settle(job.task)
    student = build_student(run, job)
    trainer = make_trainer(job, job.splits.train, student, job.teacher, run.args, "")
    trainer.train()
    return 100 * trainer.evaluate()[f"eval_{job.task.main_metric}"]


def main() -> None:
    parser = trial_parser(__doc__, TRIALS)
    parser.add_argument("--rows", type=int, help="Training rows. Default: all.")
    parser.add_argument("--epochs", type=int, default=2)
    flags = parser.parse_args()

    given = {name: getattr(flags, name) for name in ("teacher", "data", "output_dir")}
    given |= {"student_layers": 3, "num_train_epochs": flags.epochs, "eval_strategy": "no", "save_strategy": "no"}
    given["learning_rate"] = 3e-4
    run = Run(given)
    with tuned_process(), run.folder.occupied() as scratch:
        job = prepare(run, scratch)
        train, validation = job.splits.train, job.splits.validation
        job.splits = replace(
            job.splits, train=train.sample(flags.rows or len(train)), validation=validation.sample(ROWS_SCORED)
        )

        def score(name: str, seed: int) -> float:
            return trial(given | (TRIALS[name] if name in TRIALS else json.loads(name)) | {"seed": seed}, job)

        run_trials(flags, score, job.task.main_metric)


if __name__ == "__main__":
    with quiet_libraries():
        main()
