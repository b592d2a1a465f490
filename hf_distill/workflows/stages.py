"""A run's training stages: the teacher on the labels, the student on the teacher, and a baseline on the labels."""

import copy
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hf_distill.atomic import replacing
from hf_distill.classes import label_maps
from hf_distill.console import is_main_process, say
from hf_distill.data.rows import Rows
from hf_distill.depths import depth
from hf_distill.hub.lineage import describe_teacher
from hf_distill.judging import Judge
from hf_distill.ngrams import NgramsForSequenceClassification
from hf_distill.report.selection import Yardstick
from hf_distill.serving.manifest import read_manifest
from hf_distill.students.linear import MOST_CHARACTERS, MOST_ROWS
from hf_distill.teachers.placing import device_for_scoring
from hf_distill.training.checkpoints import RegularCheckpoints, last_whole_checkpoint
from hf_distill.training.progress import ProgressBar
from hf_distill.workflows import defaults
from hf_distill.workflows.config import as_automatic, plain_settings, write_config
from hf_distill.workflows.judged import JudgedTrainer, NgramTrainer
from hf_distill.workflows.loading import Loaded, load
from hf_distill.workflows.preparation import Job
from hf_distill.workflows.run import Run
from hf_distill.workflows.starts import Shape, start

ROWS_VALIDATED, CHARACTERS_VALIDATED = 20_000, 1_000_000


def fine_tune_teacher(run: Run, job: Job) -> None:
    """Leaves the fine-tuned teacher in the run's folder and in `job.teacher`, if it has no trained head."""
    if job.teacher is None or job.teacher.trained:
        return
    target, rows = run.folder.teacher, job.splits.train[job.splits.train.labelled]
    run.check_unread(target)
    classes, config = len(job.classes.names), getattr(job.teacher.model, "config", None)
    rate = run.settings.teacher_learning_rate or defaults.teacher_rate(config, classes)
    args = defaults.teacher_arguments(rate, run.training, run.folder.checkpoints(target))
    args.num_train_epochs = run.settings.teacher_epochs or defaults.teacher_epochs(
        args, job.count_encoded(rows, job.teacher, args.max_length), classes
    )
    run.given |= {"teacher_epochs": args.num_train_epochs, "teacher_learning_rate": rate}
    origins = {"started_from": run.identity["teacher"], "processor": job.teacher.processor_fingerprint()}
    trainer = make_trainer(job, rows, job.teacher, None, args, "Fine-tuning the teacher")
    trainer.provenance |= origins
    # A teacher that does not record its processor is taken to have had this one.
    planned, saved = trainer.lineage(), {"processor": origins["processor"]} | read_manifest(target)
    if all(saved.get(key) == planned[key] for key in (*origins, "data", "settings", "seed")):
        say(f"Reusing {target}, which was fine-tuned from the same model, data and settings.")
    else:
        run.claim(target)
        _train(trainer, target)
    drop_checkpoints(run, target)
    job.teacher.model = job.task.load(target)
    if job.task.has_classes:  # as a later run does that is given this teacher, so that the two share a cache
        job.teacher.model.config.update(label_maps(job.classes.names))


def distil_assistants(run: Run, job: Job) -> Job:
    """A cascade (Mirzadeh et al. 2020, arXiv:1902.03393). Returns the job with its last assistant as the teacher."""
    for layers in run.settings.assistant_layers or ():
        if run.stage(target := run.folder.assistant(layers)) not in run.done:
            assistant, chosen = start(run, job, None, Shape(layers))
            train_student(
                run, job, assistant, run.arguments(chosen, target), target, f"Distilling into {layers} layers"
            )
            run.finish_stage(run.stage(target))
        drop_checkpoints(run, target)
        job = replace(
            job,
            teacher=load(target, job.task, "assistant"),
            earlier_teachers=[*job.earlier_teachers, job.trained_teacher],
        )
    return job


def distil_student(run: Run, job: Job, untrained: Loaded) -> None:
    """Leaves the student and config.yaml in the run's folder."""
    if "student" not in run.done:
        description = "Distilling" if is_taught(run) else "Training"
        outcome = train_student(run, job, copied(untrained), run.args, run.folder.student, description)
        recorded = ("task", "seed") if job.earlier_teachers else defaults.RECORDED  # each step of a cascade has its own
        finish_student(run, job, outcome, recorded)
    if "save_total_limit" not in run.training:
        drop_checkpoints(run, run.folder.student)


def train_student(
    run: Run, job: Job, student: Loaded, args: Any, target: Path, description: str, *callbacks: Any
) -> dict[str, Any]:
    """Train and save it, and return what later stages need to know of the training."""
    is_ngrams = isinstance(student.model, NgramsForSequenceClassification)
    rows = job.lessons[job.by_priority()].first(MOST_ROWS, MOST_CHARACTERS) if is_ngrams else job.lessons
    # Its penalty has to be chosen by something. This moves the teacher, so it comes before a trainer places that.
    needs_answers = is_ngrams and job.teacher and not job.splits.validation.labelled.any()
    answered = yardstick(job, args).rows if needs_answers else None
    trainer = make_trainer(job, rows, student, job.teacher, args, description)
    if answered is not None:
        trainer.validation = answered
    trainer.provenance |= {"notes": run.notes, **_origins(job)}
    for callback in callbacks:
        trainer.add_callback(callback)
    _train(trainer, target)
    # A language model's long texts make several rows each.
    return {
        "rows": len(trainer.train_dataset),
        "steps": trainer.state.global_step,
        "planned": trainer.state.max_steps,
        "history": trainer.state.log_history,
    }


def yardstick(job: Job, args: Any) -> Yardstick:
    teacher = job.trained_teacher.predictor(job.classes.names, args.max_length)
    return Yardstick(teacher, job.classes.names, job.splits.validation, device_for_scoring(args))


def finish_student(run: Run, job: Job, outcome: dict[str, Any], recorded: Sequence[str]) -> None:
    folder = run.folder
    if is_main_process():
        for report in (folder.report, folder.page):  # these describe the student that was just replaced
            report.unlink(missing_ok=True)
        shutil.rmtree(folder.baseline, ignore_errors=True)
        settings = plain_settings(replayed(run, job, recorded))
        chosen = {name: value for name, value in settings.items() if name not in (*run.set_by_the_user, "automatic")}
        write_config(folder.config, settings | {"automatic": as_automatic(chosen)})
    run.finish_stage("student", outcome)


def replayed(run: Run, job: Job, recorded: Sequence[str]) -> dict[str, Any]:
    """The user's settings, and these of the run's own choices."""
    return run.given | {"augment": job.variants} | {name: getattr(run.args, name) for name in recorded}


def is_taught(run: Run) -> bool:
    return bool(run.settings.teachers or run.args.soft_label_column or run.args.teacher_ema)


def train_baseline(run: Run, job: Job, untrained: Loaded) -> None:
    """The same student on the labelled rows alone, with as many steps and as many chances to keep its best one."""
    target, rows = run.folder.baseline, job.splits.train[job.splits.train.labelled]
    steps, epoch = run.done["student"]["steps"], defaults.steps_per_epoch(run.args, run.done["student"]["rows"])
    # A bag of n-grams takes no steps, and the report has one on labels alone in any case.
    if "baseline" not in run.done and run.settings.baseline and is_taught(run) and steps and len(rows):
        usual = untrained.learning_rate or defaults.LEARNING_RATE
        args = defaults.baseline_arguments(
            run.settings.baseline_learning_rate or usual, run.training, run.folder.checkpoints(target), steps, epoch
        )
        _train(make_trainer(job, rows, copied(untrained), None, args, "Training the baseline"), target)
        run.finish_stage("baseline")
    drop_checkpoints(run, target)


def copied(loaded: Loaded) -> Loaded:
    return replace(loaded, model=copy.deepcopy(loaded.model))


def _origins(job: Job) -> dict[str, Any]:
    """What the trainer cannot know of where a student came from."""
    added = len(job.lessons) - len(job.splits.train)
    origins: dict[str, Any] = {"teacher_labelled_rows": added} if added > 0 else {}
    if job.splits.chosen_by:
        origins["chosen_by"] = job.splits.chosen_by
    if job.earlier_teachers:
        first, *between = (each.model for each in job.earlier_teachers)
        origins["teachers"] = [describe_teacher(first)]
        origins["assistants"] = list(map(depth, (*between, job.trained_teacher.model)))
    return origins


def make_trainer(
    job: Job, rows: Rows, learner: Loaded, teacher: Loaded | None, args: Any, description: str, afresh: bool = False
) -> JudgedTrainer:
    """With `afresh`, each training starts from a new copy of the learner."""
    predictor, validation = learner.predictor(job.classes.names, args.max_length), job.splits.validation
    encode = partial(job.task.encode, decoder=predictor.decoder, processor=learner.processor)
    by_loss = (args.metric_for_best_model or "").endswith("loss")
    if not validation.labelled.any():  # nothing to choose an epoch by
        args.eval_strategy, args.load_best_model_at_end, args.metric_for_best_model = "no", False, None
    teachers = [teacher, *job.other_teachers] if teacher else []
    trainer = (NgramTrainer if isinstance(learner.model, NgramsForSequenceClassification) else JudgedTrainer)(
        None if afresh else learner.model,
        args,
        train_dataset=rows.dataset(encode),
        eval_dataset=validation.dataset(encode).sort("length") if by_loss else [],
        processing_class=learner.processor,
        teacher_model=[each.model for each in teachers],
        teacher_processing_class=[each.processor for each in teachers],
        model_init=(lambda: copy.deepcopy(learner.model)) if afresh else None,
        callbacks=[RegularCheckpoints()],
    )
    trainer.judge = Judge(job.task, predictor, job.classes.names, args.per_device_eval_batch_size)
    trainer.validation = validation[validation.labelled].sample(ROWS_VALIDATED, CHARACTERS_VALIDATED)
    trainer.provenance |= {"data": job.data} | ({"classes": job.classes.names} if job.task.has_classes else {})
    ProgressBar(description, job.task.main_metric).install(trainer)
    return trainer


def _train(trainer: JudgedTrainer, target: Path) -> None:
    args = trainer.args
    if checkpoint := last_whole_checkpoint(Path(args.output_dir), args.world_size, is_main_process()):
        # Its schedule holds, even if this release would choose another.
        epochs = read_manifest(Path(checkpoint))["settings"]["num_train_epochs"]
        args.num_train_epochs = trainer.starting_args.num_train_epochs = epochs
    trainer.train(checkpoint)
    with replacing(target, writes=is_main_process()) as partial:
        trainer.save_model(partial)
    trainer.accelerator.wait_for_everyone()


def drop_checkpoints(run: Run, model: Path) -> None:
    if is_main_process():
        shutil.rmtree(run.folder.checkpoints(model), ignore_errors=True)
