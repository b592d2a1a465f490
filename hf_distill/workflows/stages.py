"""A run's training stages: the teacher on the labels, the student on the teacher, and a baseline on the labels."""

import copy
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import set_seed

from hf_distill.atomic import replacing
from hf_distill.classes import label_maps
from hf_distill.console import is_main_process, say
from hf_distill.data.rows import Rows
from hf_distill.features.layer_map import layer_pairs
from hf_distill.judging import Judge
from hf_distill.serving.manifest import read_manifest
from hf_distill.shortcuts import Shortcuts
from hf_distill.students.cut import make_student
from hf_distill.trainer import DistillationTrainer
from hf_distill.training.checkpoints import RegularCheckpoints, last_whole_checkpoint
from hf_distill.training.progress import ProgressBar
from hf_distill.workflows import settings
from hf_distill.workflows.flags import write_config
from hf_distill.workflows.judged import JudgedTrainer
from hf_distill.workflows.loading import Loaded
from hf_distill.workflows.preparation import Job
from hf_distill.workflows.run import Run

ROWS_VALIDATED, CHARACTERS_VALIDATED = 20_000, 1_000_000


def fine_tune_teacher(run: Run, job: Job) -> None:
    """Leaves the fine-tuned teacher in the run's folder and in `job.teacher`."""
    target, rows = run.folder.teacher, job.splits.train[job.splits.train.labelled]
    args = settings.teacher_arguments(run.settings, run.training, run.folder.checkpoints(target))
    epochs = run.settings.teacher_epochs or settings.teacher_epochs(args, len(rows))
    args.num_train_epochs = run.given["teacher_epochs"] = epochs
    trainer = make_trainer(job, rows, job.teacher, None, args, "Fine-tuning the teacher")
    trainer.provenance["started_from"] = job.contents["teacher"]
    planned, saved = trainer.lineage(), read_manifest(target)
    if all(saved.get(key) == planned[key] for key in ("started_from", "data", "settings", "seed")):
        say(f"Reusing {target}, which was fine-tuned from the same model, data and settings.")
    else:
        run.claim(target)
        _train(trainer, target)
    _drop_checkpoints(run, target)
    job.teacher.model = job.task.load(target)


def build_student(run: Run, job: Job) -> Loaded:
    """The student before training. The training arguments that depend on it are settled here too."""
    student = job.student or replace(job.teacher, trained=True)
    defaults: dict[str, Any] = {
        "num_train_epochs": settings.student_epochs(run.args, len(job.splits.train), student.is_plain)
    }
    if student.is_plain:
        defaults["learning_rate"] = settings.LEARNING_RATE_FROM_SCRATCH
    if (layers := run.settings.student_layers) is not None:
        student.model = make_student(student.model, layers, dropout=run.settings.student_dropout)
        _embeddings(student.model, run).requires_grad_(not run.settings.freeze_embeddings)
        if job.task.has_classes:
            student.model.config.update(label_maps(job.classes.names))
        if job.student is None:
            defaults |= _hidden_state_defaults(run, job, student.model, layers)
    set_seed(run.args.seed)
    job.task.adopt(student.model, [job.teacher.model])  # here, so that the baseline starts with the same head
    for name in defaults.keys() - run.training.keys():
        setattr(run.args, name, defaults[name])
    return student


def distil_student(run: Run, job: Job, start: Loaded) -> None:
    """Leaves the student and config.yaml in the run's folder."""
    folder = run.folder
    if "student" not in run.done:
        trainer = make_trainer(job, job.splits.train, _copied(start), job.teacher, run.args, "Distilling")
        trainer.provenance["notes"] = run.notes
        _train(trainer, folder.student)
        if is_main_process():
            for report in (folder.report, folder.page):  # these describe the student that was just replaced
                report.unlink(missing_ok=True)
            shutil.rmtree(folder.baseline, ignore_errors=True)
            write_config(folder.config, run.given | {name: getattr(run.args, name) for name in settings.RECORDED})
        run.finish_stage("student", {"steps": trainer.state.max_steps, "history": trainer.state.log_history})
    if "save_total_limit" not in run.training:
        _drop_checkpoints(run, folder.student)


def train_baseline(run: Run, job: Job, start: Loaded) -> None:
    """The same student on the labelled rows alone, with as many steps and as many chances to keep its best one."""
    target, rows = run.folder.baseline, job.splits.train[job.splits.train.labelled]
    if "baseline" not in run.done:
        steps, epoch = run.done["student"]["steps"], settings.steps_per_epoch(run.args, len(job.splits.train))
        usual = settings.LEARNING_RATE_FROM_SCRATCH if start.is_plain else settings.LEARNING_RATE
        args = settings.baseline_arguments(
            run.settings.baseline_learning_rate or usual, run.training, run.folder.checkpoints(target), steps, epoch
        )
        _train(make_trainer(job, rows, _copied(start), None, args, "Training the baseline"), target)
        run.finish_stage("baseline")
    _drop_checkpoints(run, target)


def _copied(start: Loaded) -> Loaded:
    return replace(start, model=copy.deepcopy(start.model))


def _hidden_state_defaults(run: Run, job: Job, student: Any, layers: int) -> dict[str, Any]:
    if "hidden_weight" in run.training:  # the default weight, map and learning rate are chosen together
        return {}
    depth, defaults = job.teacher.model.config.num_hidden_layers, settings.cut_student_defaults(layers)
    pairs = layer_pairs(run.args.layer_map or "uniform", layers, depth)
    if len(job.classes.names) > settings.FEW_CLASSES and not settings.FOR_MANY_CLASSES.keys() & run.training.keys():
        return defaults | settings.FOR_MANY_CLASSES
    if run.args.hidden_loss != "hidden_mse" or not all(isinstance(layer, int) for pair in pairs for layer in pair):
        return defaults | {"hidden_weight": 1.0}
    if Shortcuts(student).reads_first_token and layers > 1 and "layer_map" not in run.training:
        pairs = defaults["layer_map"] = pairs[:-1]
    teacher = job.teacher.predictor(job.classes.names, run.args.max_length)
    size = teacher.hidden_mean_square(job.splits.train.sample(16).inputs(), [int(layer) for _, layer in pairs])
    return defaults | {"hidden_weight": settings.cut_hidden_weight(size, any(layer == layers for layer, _ in pairs))}


def _embeddings(model: Any, run: Run) -> Any:
    """With positions and their norm frozen too, the backward pass ends a layer's three projections sooner."""
    # Reentrant checkpointing gives no gradient to a layer whose input needs none.
    checkpointed = any(value for name, value in run.training.items() if name.endswith("_checkpointing"))
    whole = None if checkpointed else getattr(model.base_model, "embeddings", None)
    return whole or model.get_input_embeddings()


def make_trainer(
    job: Job, rows: Rows, learner: Loaded, teacher: Loaded | None, args: Any, description: str
) -> DistillationTrainer:
    predictor, validation = learner.predictor(job.classes.names, args.max_length), job.splits.validation
    encode = partial(job.task.encode, decoder=predictor.decoder, processor=learner.processor)
    by_loss = (args.metric_for_best_model or "").endswith("loss")
    if not validation.labelled.any():  # nothing to choose an epoch by
        args.eval_strategy, args.load_best_model_at_end, args.metric_for_best_model = "no", False, None
    trainer = JudgedTrainer(
        learner.model,
        args,
        train_dataset=rows.dataset(encode),
        eval_dataset=validation.dataset(encode).sort("length") if by_loss else [],
        processing_class=learner.processor,
        teacher_model=teacher.model if teacher else None,
        teacher_processing_class=teacher.processor if teacher else None,
        callbacks=[RegularCheckpoints()],
    )
    trainer.judge = Judge(job.task, predictor, job.classes.names, args.per_device_eval_batch_size)
    trainer.validation = validation[validation.labelled].sample(ROWS_VALIDATED, CHARACTERS_VALIDATED)
    trainer.provenance |= {"data": job.data} | ({"classes": job.classes.names} if job.task.has_classes else {})
    ProgressBar(description, job.task.main_metric).install(trainer)
    return trainer


def _train(trainer: DistillationTrainer, target: Path) -> None:
    trainer.train(last_whole_checkpoint(Path(trainer.args.output_dir), trainer.args.world_size, is_main_process()))
    with replacing(target, writes=is_main_process()) as partial:
        trainer.save_model(partial)
    trainer.accelerator.wait_for_everyone()


def _drop_checkpoints(run: Run, model: Path) -> None:
    if is_main_process():
        shutil.rmtree(run.folder.checkpoints(model), ignore_errors=True)
