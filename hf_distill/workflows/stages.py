"""A run's two training stages: the teacher on the labels, then the student on the teacher."""

import shutil
from pathlib import Path
from typing import Any

from transformers.trainer_utils import get_last_checkpoint

from hf_distill.classes import label_maps
from hf_distill.console import is_main_process, say
from hf_distill.data.encoding import tokenize
from hf_distill.models import fingerprint, length_limit, load_model
from hf_distill.serving.manifest import read_manifest
from hf_distill.students.cut import make_student
from hf_distill.tasks import DEFAULT_TASK
from hf_distill.trainer import DistillationTrainer
from hf_distill.training.progress import ProgressBar
from hf_distill.workflows import settings
from hf_distill.workflows.flags import write_config
from hf_distill.workflows.folder import replacing
from hf_distill.workflows.preparation import Job, Loaded, hidden_mean_square
from hf_distill.workflows.run import Run


def fine_tune_teacher(run: Run, job: Job) -> None:
    """Leaves the fine-tuned teacher in the run's folder and in `job.teacher`."""
    folder = run.folder
    args = settings.teacher_arguments(run.settings, run.training, folder.teacher_checkpoints)
    epochs = run.settings.teacher_epochs or settings.teacher_epochs(args, len(job.train))
    args.num_train_epochs = run.given["teacher_epochs"] = epochs
    trainer = _trainer(job, job.teacher, None, args, "Fine-tuning the teacher")
    trainer.provenance["started_from"] = fingerprint(job.teacher.model)
    planned, saved = trainer.lineage(), read_manifest(folder.teacher)
    if all(saved.get(key) == planned[key] for key in ("started_from", "data", "settings", "seed")):
        say(f"Reusing {folder.teacher}, which was fine-tuned from the same model, data and settings.")
    else:
        run.claim(folder.teacher, checkpoints=folder.teacher_checkpoints)
        _train(trainer, folder.teacher, resume=bool(run.resume))
    job.teacher.model = load_model(folder.teacher, DEFAULT_TASK.model_class)


def distil_student(run: Run, job: Job) -> list[dict[str, Any]]:
    """Leaves the student and config.yaml in the run's folder, and returns the training log."""
    student = job.student or Loaded(job.teacher.model, job.teacher.tokenizer, trained=True)
    defaults: dict[str, float] = {"num_train_epochs": settings.student_epochs(run.args, len(job.train))}
    if (layers := run.settings.student_layers) is not None:
        student.model = make_student(student.model, layers, dropout=run.settings.student_dropout)
        student.model.get_input_embeddings().requires_grad_(not run.settings.freeze_embeddings)
        student.model.config.update(label_maps(job.classes.names))
        if job.student is None:
            defaults |= settings.cut_student_defaults(layers, hidden_mean_square(job, layers, run.args))
    for name in defaults.keys() - run.training.keys():
        setattr(run.args, name, defaults[name])

    trainer = _trainer(job, student, job.teacher, run.args, "Distilling")
    trainer.provenance["notes"] = run.notes
    _train(trainer, run.folder.student, run.resume, keep_checkpoints="save_total_limit" in run.training)
    if is_main_process():
        run.folder.report.unlink(missing_ok=True)  # it describes the student that was just replaced
        write_config(run.folder.config, run.given | {name: getattr(run.args, name) for name in settings.RECORDED})
    return trainer.state.log_history


def _trainer(job: Job, learner: Loaded, teacher: Loaded | None, args: Any, description: str) -> DistillationTrainer:
    limit = length_limit(learner.model, learner.tokenizer, args.max_length)
    if all(row.label is None for row in job.splits.validation):  # nothing to choose an epoch by
        args.eval_strategy, args.load_best_model_at_end, args.metric_for_best_model = "no", False, None
    trainer = DistillationTrainer(
        learner.model,
        args,
        train_dataset=tokenize(job.train, learner.tokenizer, limit),
        eval_dataset=tokenize(job.validation, learner.tokenizer, limit).sort("length"),
        processing_class=learner.tokenizer,
        teacher_model=teacher.model if teacher else None,
        teacher_processing_class=teacher.tokenizer if teacher else None,
        compute_metrics=lambda scored: DEFAULT_TASK.metrics(scored.predictions, scored.label_ids),
    )
    trainer.provenance["data"] = job.data
    ProgressBar(description, DEFAULT_TASK.main_metric).install(trainer)
    return trainer


def _train(trainer: DistillationTrainer, target: Path, resume: str | bool, keep_checkpoints: bool = False) -> None:
    checkpoints = trainer.args.output_dir
    if not resume and is_main_process():
        shutil.rmtree(checkpoints, ignore_errors=True)
    trainer.train(get_last_checkpoint(checkpoints) if resume is True else resume)
    with replacing(target, writes=is_main_process()) as partial:
        trainer.save_model(partial)
    trainer.accelerator.wait_for_everyone()
    if is_main_process() and not keep_checkpoints:
        shutil.rmtree(checkpoints, ignore_errors=True)
