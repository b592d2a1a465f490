"""A run's training stages: the teacher on the labels, the student on the teacher, and a baseline on the labels."""

import copy
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_distill.atomic import replacing
from hf_distill.classes import label_maps
from hf_distill.console import is_main_process, say
from hf_distill.data.rows import Rows
from hf_distill.features.layer_map import layer_pairs
from hf_distill.inference import TorchPredictor
from hf_distill.models import fingerprint, length_limit, load_model
from hf_distill.serving.manifest import read_manifest
from hf_distill.shortcuts import Shortcuts
from hf_distill.students.cut import make_student
from hf_distill.tasks import DEFAULT_TASK
from hf_distill.trainer import DistillationTrainer
from hf_distill.training.checkpoints import RegularCheckpoints, last_whole_checkpoint
from hf_distill.training.progress import ProgressBar
from hf_distill.workflows import settings
from hf_distill.workflows.flags import write_config
from hf_distill.workflows.loading import Loaded
from hf_distill.workflows.preparation import Job
from hf_distill.workflows.run import Run


def fine_tune_teacher(run: Run, job: Job) -> None:
    """Leaves the fine-tuned teacher in the run's folder and in `job.teacher`."""
    target, rows = run.folder.teacher, job.splits.train[job.splits.train.labelled]
    args = settings.teacher_arguments(run.settings, run.training, run.folder.checkpoints(target))
    epochs = run.settings.teacher_epochs or settings.teacher_epochs(args, len(rows))
    args.num_train_epochs = run.given["teacher_epochs"] = epochs
    trainer = _trainer(job, rows, job.teacher, None, args, "Fine-tuning the teacher")
    trainer.provenance["started_from"] = fingerprint(job.teacher.model)
    planned, saved = trainer.lineage(), read_manifest(target)
    if all(saved.get(key) == planned[key] for key in ("started_from", "data", "settings", "seed")):
        say(f"Reusing {target}, which was fine-tuned from the same model, data and settings.")
    else:
        run.claim(target)
        _train(trainer, target)
    _drop_checkpoints(run, target)
    job.teacher.model = load_model(target, DEFAULT_TASK.model_class)


def build_student(run: Run, job: Job) -> Loaded:
    """The student before training. The training arguments that depend on it are settled here too."""
    student = job.student or Loaded(job.teacher.model, job.teacher.tokenizer, trained=True)
    defaults: dict[str, Any] = {"num_train_epochs": settings.student_epochs(run.args, len(job.splits.train))}
    if (layers := run.settings.student_layers) is not None:
        student.model = make_student(student.model, layers, dropout=run.settings.student_dropout)
        _embeddings(student.model, run).requires_grad_(not run.settings.freeze_embeddings)
        student.model.config.update(label_maps(job.classes.names))
        if job.student is None:
            defaults |= _hidden_state_defaults(run, job, student.model, layers)
    for name in defaults.keys() - run.training.keys():
        setattr(run.args, name, defaults[name])
    return student


def distil_student(run: Run, job: Job, start: Loaded) -> None:
    """Leaves the student and config.yaml in the run's folder. `start` stays as it is, for the baseline."""
    folder = run.folder
    if "student" not in run.done:
        student = replace(start, model=copy.deepcopy(start.model))
        trainer = _trainer(job, job.splits.train, student, job.teacher, run.args, "Distilling")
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
        args = settings.baseline_arguments(run.settings, run.training, run.folder.checkpoints(target), steps, epoch)
        _train(_trainer(job, rows, start, None, args, "Training the baseline"), target)
        run.finish_stage("baseline")
    _drop_checkpoints(run, target)


def _hidden_state_defaults(run: Run, job: Job, student: Any, layers: int) -> dict[str, Any]:
    depth = job.teacher.model.config.num_hidden_layers
    pairs, defaults = layer_pairs(run.args.layer_map or "uniform", layers, depth), {}
    # The default weight and the default map are chosen together, so a user's weight keeps the plain map.
    if Shortcuts(student).anatomy and layers > 1 and not {"hidden_weight", "layer_map"} & run.training.keys():
        pairs = defaults["layer_map"] = pairs[:-1]
    teacher = TorchPredictor(job.teacher.model, job.teacher.tokenizer, run.args.max_length)
    size = teacher.hidden_mean_square(job.splits.train.sample(16).texts(), [layer for _, layer in pairs])
    return defaults | settings.cut_student_defaults(layers, size, any(layer == layers for layer, _ in pairs))


def _embeddings(model: Any, run: Run) -> Any:
    """With positions and their norm frozen too, the backward pass ends a layer's three projections sooner."""
    # Reentrant checkpointing gives no gradient to a layer whose input needs none.
    checkpointed = any(value for name, value in run.training.items() if name.endswith("_checkpointing"))
    whole = None if checkpointed else getattr(model.base_model, "embeddings", None)
    return whole or model.get_input_embeddings()


def _trainer(
    job: Job, rows: Rows, learner: Loaded, teacher: Loaded | None, args: Any, description: str
) -> DistillationTrainer:
    limit = length_limit(learner.model, learner.tokenizer, args.max_length)
    if not job.splits.validation.labelled.any():  # nothing to choose an epoch by
        args.eval_strategy, args.load_best_model_at_end, args.metric_for_best_model = "no", False, None
    trainer = DistillationTrainer(
        learner.model,
        args,
        train_dataset=rows.tokenized(learner.tokenizer, limit),
        eval_dataset=job.splits.validation.tokenized(learner.tokenizer, limit).sort("length"),
        processing_class=learner.tokenizer,
        teacher_model=teacher.model if teacher else None,
        teacher_processing_class=teacher.tokenizer if teacher else None,
        compute_metrics=lambda scored: DEFAULT_TASK.metrics(scored.predictions, scored.label_ids),
        callbacks=[RegularCheckpoints()],
    )
    trainer.provenance["data"] = job.data
    ProgressBar(description, DEFAULT_TASK.main_metric).install(trainer)
    return trainer


def _train(trainer: DistillationTrainer, target: Path) -> None:
    trainer.train(last_whole_checkpoint(Path(trainer.args.output_dir), trainer.args.world_size, is_main_process()))
    with replacing(target, writes=is_main_process()) as partial:
        trainer.save_model(partial)
    trainer.accelerator.wait_for_everyone()


def _drop_checkpoints(run: Run, model: Path) -> None:
    if is_main_process():
        shutil.rmtree(run.folder.checkpoints(model), ignore_errors=True)
