"""`hf-distill search`: tuning the loss and the learning rate with Optuna, on validation data."""

import shlex
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from hf_distill.console import say
from hf_distill.errors import DistillError
from hf_distill.ngrams import NGRAMS
from hf_distill.results import HEADINGS, as_text
from hf_distill.workflows import defaults, stages
from hf_distill.workflows.config import TUNED_ALREADY, write_config
from hf_distill.workflows.judged import JudgedTrainer
from hf_distill.workflows.loading import Loaded
from hf_distill.workflows.preparation import Job, prepared
from hf_distill.workflows.run import Run
from hf_distill.workflows.starts import build_student

SHARE_OF_A_RUN, EVALUATIONS = 0.3, 3
"""So twenty trials take at most the steps of six runs, and fewer once some are pruned."""
RANDOM_TRIALS = 5
type Ranges = dict[str, tuple[float, float]]


def search(trials: int = 20, **given: Any) -> Path:
    """Takes the settings of `distill()`, and returns the config that runs the best trial in full."""
    try:
        import optuna.storages.journal
    except ImportError as error:
        raise DistillError("A search needs Optuna. Install hf_distill with its [search] extra.") from error
    if trials < 1:
        raise DistillError(f"trials is {trials}. Use 1 or more.")
    with prepared(given) as (run, job):
        _check(run, job)
        run.recall({**job.contents(), "command": "search"})
        run.begin()
        stages.fine_tune_teacher(run, job)
        student, metric = build_student(run, job), job.task.main_metric
        first = {name: getattr(run.args, name) for name in ("learning_rate", "temperature", "alpha", "hidden_weight")}
        first |= run.args.losses or {}
        ranges, config = _ranges(run, job, first), stages.replayed(run, job, defaults.RECORDED)

        journal = optuna.storages.journal.JournalFileBackend(str(run.folder.trials))
        where = {"storage": optuna.storages.JournalStorage(journal), "study_name": "search", "load_if_exists": True}
        study = optuna.create_study(direction="maximize", **where)  # type: ignore[arg-type]
        ended = partial(study.get_trials, states=(optuna.trial.TrialState.COMPLETE, optuna.trial.TrialState.PRUNED))
        if not ended() and not study.get_trials(states=(optuna.trial.TrialState.WAITING,)):
            study.enqueue_trial({name: first[name] for name in ranges})  # so the result is never behind the defaults
        if len(ended()) < trials:
            _trainer_of_trials(run, job, student).hyperparameter_search(
                hp_space=lambda trial: _as_arguments(_suggested(trial, ranges), run),
                compute_objective=lambda metrics: metrics[f"eval_{metric}"],
                n_trials=trials - len(ended()),
                direction="maximize",
                backend="optuna",
                # Another seed after an interruption, or the same values would be drawn again.
                sampler=optuna.samplers.TPESampler(
                    n_startup_trials=RANDOM_TRIALS, seed=run.args.seed + len(study.trials)
                ),
                pruner=optuna.pruners.MedianPruner(n_startup_trials=RANDOM_TRIALS // 2 + 1),
                **where,
            )
        tuned = _as_arguments(study.best_params, run) | {"automatic": None}  # all now hold for other data too
        write_config(run.folder.config, config | tuned | _reused(run, job))
        run.reopen()  # so that more trials can be added
        command = ["hf-distill", "run", "--config", str(run.folder.config)]
        say(as_text(_table(ended(), ranges, metric)))
        say(f"Trial {study.best_trial.number} is the best. To train it in full: {shlex.join(command)}")
    return run.folder.config


def _check(run: Run, job: Job) -> None:
    settings = run.settings
    if settings.is_budget or settings.student == NGRAMS or settings.assistant_layers or run.args.teacher_ema:
        raise DistillError(
            "A search tunes the steps of one student, so it takes no budget, n-grams, assistants or moving average. "
            "Name the student, or cut it with --student_layers."
        )
    if not job.splits.validation.labelled.any():
        raise DistillError("A search compares trials on labelled validation rows, and there are none. Add some.")
    if run.args.world_size > 1 or (run.training.get("metric_for_best_model") or "").endswith("loss"):
        raise DistillError(
            "A search runs in one process, by the task's metric. Drop the launcher or metric_for_best_model."
        )


def _ranges(run: Run, job: Job, first: Mapping[str, float]) -> Ranges:
    """Around the run's own values. What a schedule sets, and a term that is off, stay as they are."""
    factors = {"learning_rate": 4} | dict.fromkeys(("hidden_weight", *(run.args.losses or ())), 10)
    ranges = {name: (first[name] / factor, first[name] * factor) for name, factor in factors.items() if first[name]}
    if stages.is_taught(run) and job.task.soft_losses[0] == "kl" and run.args.soft_loss != "mse":
        ranges["temperature"] = min(1, first["temperature"]), max(16, first["temperature"])
    if stages.is_taught(run) and job.splits.train.labelled.any():
        ranges["alpha"] = min(0.2, first["alpha"]), 1
    scheduled = run.args.schedule if isinstance(run.args.schedule, dict) else ()
    return {name: each for name, each in ranges.items() if name not in scheduled}


def _suggested(trial: Any, ranges: Ranges) -> dict[str, float]:
    return {name: trial.suggest_float(name, *bounds, log=name != "alpha") for name, bounds in ranges.items()}


def _as_arguments(values: Mapping[str, float], run: Run) -> dict[str, Any]:
    named = run.args.losses or {}
    losses = {"losses": {name: values.get(name, weight) for name, weight in named.items()}} if named else {}
    return {name: value for name, value in values.items() if name not in named} | losses


def _trainer_of_trials(run: Run, job: Job, student: Loaded) -> JudgedTrainer:
    chosen = {name: getattr(run.args, name) for name in defaults.RECORDED}
    schedule = {"eval_steps": 1 / EVALUATIONS, "eval_strategy": "steps", "save_strategy": "no"}
    schedule["max_steps"] = 1  # for now; with any, the trainer expects to see rows again and caches the teacher
    args = defaults.student_arguments(chosen | run.training | schedule, job.scratch / "trial", run.folder.cache)
    trainer = stages.make_trainer(job, job.lessons, student, job.teacher, args, "A trial", afresh=True)
    # Only the trainer knows its rows, of which a long text makes several.
    args.max_steps = max(1, int(SHARE_OF_A_RUN * defaults.planned_steps(run.args, len(trainer.train_dataset))))
    return trainer


def _reused(run: Run, job: Job) -> dict[str, Any]:
    """The full run has a folder of its own, and needs neither to fine-tune the teacher nor to run it."""
    root = run.folder.root.resolve()
    reused = {"output_dir": root / "best", "teacher_cache_dir": Path(run.args.teacher_cache_dir).resolve()}
    if job.teacher and not job.teacher.trained:
        return reused | TUNED_ALREADY | {"teacher": [run.folder.teacher, *run.settings.teachers[1:]]}
    return reused


def _table(trials: list[Any], ranges: Ranges, metric: str) -> list[list[str]]:
    return [["Trial", *ranges, HEADINGS[metric], "Outcome"]] + [
        [
            str(each.number),
            *(f"{each.params[name]:.3g}" for name in ranges),
            f"{100 * each.value:.2f}",
            each.state.name.lower(),
        ]
        for each in trials
    ]
