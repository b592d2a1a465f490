"""`distill()`: data in; a trained, exported, measured and documented student out."""

import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.trainer_utils import get_last_checkpoint

from hf_distill.classes import label_maps
from hf_distill.console import is_main_process, quiet_libraries, say
from hf_distill.data.encoding import as_dataset, tokenize
from hf_distill.deploy.export import export_backend, export_onnx
from hf_distill.errors import DistillError
from hf_distill.hardware import training_threads, tuned_process, usable_cores
from hf_distill.hub.card import write_card
from hf_distill.hub.lineage import describe_data
from hf_distill.hub.push import create_repository, push_student
from hf_distill.inference import TorchPredictor
from hf_distill.models import ModelSource, fingerprint, length_limit, load_model
from hf_distill.report.compare import compare, verdict
from hf_distill.results import as_text, result_rows
from hf_distill.serving.manifest import read_manifest, write_manifest
from hf_distill.students.cut import make_student
from hf_distill.tasks import DEFAULT_TASK as TASK
from hf_distill.trainer import DistillationTrainer
from hf_distill.training.progress import ProgressBar
from hf_distill.workflows import settings
from hf_distill.workflows.flags import write_config
from hf_distill.workflows.folder import RunFolder, replacing
from hf_distill.workflows.preparation import Job, Loaded, hidden_mean_square, load_metric, prepare

REPORT_FORMAT_VERSION = 1


@dataclass(frozen=True)
class DistillResult:
    student_dir: Path
    """What `Predictor.from_pretrained` and `AutoModel....from_pretrained` load."""
    teacher_dir: Path | None
    """Set if the teacher had to be fine-tuned."""
    report_path: Path
    metrics: dict[str, dict[str, float]]
    """The table's figures for "teacher", "student" and "int8". Empty on all processes but the first."""
    repo_id: str | None = None


def distill(
    teacher: ModelSource | None = None,
    student: ModelSource | None = None,
    data: Any = None,
    output_dir: str | os.PathLike[str] | None = None,
    *,
    teacher_tokenizer: Any = None,
    student_tokenizer: Any = None,
    **options: Any,
) -> DistillResult:
    """Fine-tune the teacher if it needs it, distil it, export the student as int8 ONNX and measure all three.

    Args:
        teacher: A Hub id, a folder or a loaded model, which is left as it is.
        student: The same. Without it, `student_layers` cuts one from the teacher.
        data: A file, a folder of train, validation and test files, a Hub id, a `Dataset`, a `DataFrame`, or a
            mapping of splits to either.
        output_dir: The run's folder.
        teacher_tokenizer: For a loaded model that was not stored with one.
        student_tokenizer: The same. Without any, the student uses the teacher's.
        **options: Any field of `RunSettings` or `DistillationArguments`.
    """
    given = {"teacher": teacher, "student": student, "data": data, "output_dir": output_dir, **options}
    with quiet_libraries(), tuned_process():
        return _Run(given).execute({"teacher": teacher_tokenizer, "student": student_tokenizer})


class _Run:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = dict(given)
        self.run, self.training = settings.split_settings(given)
        self.folder = RunFolder(Path(given["output_dir"]))
        self.args = settings.student_arguments(self.training, self.folder.student_checkpoints, self.folder.cache)
        self.resume = settings.checkpoint_to_resume(self.args.resume_from_checkpoint)
        self.notes = list(self.run.notes or ())

    def execute(self, tokenizers: Mapping[str, Any]) -> DistillResult:
        folder, args = self.folder, self.args
        self._check_free(
            folder.student, folder.config, folder.report, *[folder.student_checkpoints] * (not self.resume)
        )
        torch.set_num_threads(self.run.threads or training_threads())
        for note in self.notes:
            say(note)
        export_backend()  # so that a missing library is found now, and not after training
        job = prepare(self.run, self.training, args, tokenizers)
        metric = load_metric(self.run.metric, len(job.classes.names), args.metric_for_best_model)
        self.datasets = as_dataset(job.splits.train, job.classes), as_dataset(job.splits.validation, job.classes)
        self.data = describe_data(self.datasets[0]) | {"pairs": "text_pair" in self.datasets[0].column_names}
        folder.create()
        repo_id = self._create_repository()  # before training, so that a bad token costs seconds
        precision = "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32"
        workers = f"{args.world_size} process(es) of {torch.get_num_threads()} thread(s)"
        say(f"Training on {args.device.type} in {precision}: {workers}.")

        if not job.teacher.trained:
            self._fine_tune(job.teacher)
        student = self._distil(job)
        teacher_dir = None if job.teacher.trained else folder.teacher
        if not is_main_process():
            return DistillResult(folder.student, teacher_dir, folder.report, {})

        torch.set_num_threads(self.run.threads or (usable_cores() if args.world_size > 1 else training_threads()))
        say("Exporting to ONNX, quantizing, and checking against PyTorch.")
        export_onnx(folder.student)
        metrics = self._report(job, student, metric)
        if repo_id is not None:
            self._push(repo_id)
        return DistillResult(folder.student, teacher_dir, folder.report, metrics, repo_id)

    def _fine_tune(self, teacher: Loaded) -> None:
        folder = self.folder
        args = settings.teacher_arguments(self.run, self.training, folder.teacher_checkpoints)
        args.num_train_epochs = self.run.teacher_epochs or settings.teacher_epochs(args, self.data["rows"])
        self.given["teacher_epochs"] = args.num_train_epochs
        trainer = self._trainer(teacher, None, args, "Fine-tuning the teacher")
        trainer.provenance["started_from"] = fingerprint(teacher.model)
        planned, saved = trainer.lineage(), read_manifest(folder.teacher)
        if all(saved.get(key) == planned[key] for key in ("started_from", "data", "settings", "seed")):
            say(f"Reusing {folder.teacher}, which was fine-tuned from the same model, data and settings.")
        else:
            self._check_free(folder.teacher, *[folder.teacher_checkpoints] * (not self.resume))
            self._train(trainer, folder.teacher)
        teacher.model = load_model(folder.teacher, TASK.model_class)

    def _distil(self, job: Job) -> Loaded:
        student = job.student or Loaded(job.teacher.model, job.teacher.tokenizer, trained=True)
        defaults: dict[str, float] = {"num_train_epochs": settings.student_epochs(self.args, self.data["rows"])}
        if (layers := self.run.student_layers) is not None:
            student.model = make_student(student.model, layers, dropout=self.run.student_dropout)
            student.model.get_input_embeddings().requires_grad_(not self.run.freeze_embeddings)
            student.model.config.update(label_maps(job.classes.names))
            if job.student is None:
                defaults |= settings.cut_student_defaults(layers, hidden_mean_square(job, layers, self.args))
        for name in defaults.keys() - self.training.keys():
            setattr(self.args, name, defaults[name])
        trainer = self._trainer(student, job.teacher, self.args, "Distilling")
        trainer.provenance["notes"] = self.notes
        self._train(trainer, self.folder.student)
        self.history = trainer.state.log_history
        if is_main_process():
            self.folder.report.unlink(missing_ok=True)  # it describes the student that was just replaced
            chosen = {name: getattr(self.args, name) for name in settings.RECORDED}
            write_config(self.folder.config, self.given | chosen)
        return student

    def _trainer(self, learner: Loaded, teacher: Loaded | None, args: Any, description: str) -> DistillationTrainer:
        limit = length_limit(learner.model, learner.tokenizer, args.max_length)
        train, validation = (tokenize(dataset, learner.tokenizer, limit) for dataset in self.datasets)
        if max(validation["labels"]) < 0:  # no labels to choose an epoch by
            args.eval_strategy, args.load_best_model_at_end, args.metric_for_best_model = "no", False, None
        trainer = DistillationTrainer(
            learner.model,
            args,
            train_dataset=train,
            eval_dataset=validation.sort("length"),
            processing_class=learner.tokenizer,
            teacher_model=teacher.model if teacher else None,
            teacher_processing_class=teacher.tokenizer if teacher else None,
            compute_metrics=lambda scored: TASK.metrics(scored.predictions, scored.label_ids),
        )
        trainer.provenance["data"] = self.data
        ProgressBar(description, TASK.main_metric).install(trainer)
        return trainer

    def _train(self, trainer: DistillationTrainer, target: Path) -> None:
        checkpoints = str(trainer.args.output_dir)
        named = trainer.args is self.args and isinstance(self.resume, str)
        if not self.resume and is_main_process():
            shutil.rmtree(checkpoints, ignore_errors=True)
        trainer.train(self.resume if named else get_last_checkpoint(checkpoints) if self.resume else None)
        with replacing(target, writes=is_main_process()) as partial:
            trainer.save_model(partial)
        trainer.accelerator.wait_for_everyone()
        if is_main_process() and not (trainer.args is self.args and "save_total_limit" in self.training):
            shutil.rmtree(checkpoints, ignore_errors=True)

    def _report(self, job: Job, student: Loaded, metric: Any) -> dict[str, dict[str, float]]:
        folder, test, limit = self.folder, job.splits.test, self.args.max_length
        results = compare(
            TASK,
            TorchPredictor(job.teacher.model.float(), job.teacher.tokenizer, limit),
            # Loaded afresh: the trained object still runs in mixed precision.
            TorchPredictor(load_model(folder.student, TASK.model_class), student.tokenizer, limit),
            folder.student,
            [row.text for row in test],
            np.array([job.classes.number(row.label) for row in test]),
            self.args.device,
            metric,
        )
        teacher_data = read_manifest(Path(job.teacher.model.name_or_path)).get("data")
        may_know_test = job.splits.test_is_automatic and teacher_data != self.data
        results["notes"] = [verdict(results, TASK.main_metric, may_know_test), *results["notes"], *job.splits.notes]
        write_manifest(folder.student, read_manifest(folder.student) | {"results": results})
        write_card(folder.student)
        notes = results["notes"] + self.notes
        report = {"format_version": REPORT_FORMAT_VERSION, **results, "notes": notes, "history": self.history}
        folder.report.write_text(json.dumps(report, indent=2, ensure_ascii=False), encoding="utf-8")
        say(
            "\n".join(["", as_text(result_rows(results["models"])), "", *notes, f"The student is in {folder.student}."])
        )
        return {
            model["key"]: {**model["metrics"], "size_mb": model["size_mb"], "latency_ms": model["latency_ms"]}
            for model in results["models"]
        }

    def _check_free(self, *paths: Path) -> None:
        if not self.run.overwrite:
            self.folder.check_free(*paths)

    def _create_repository(self) -> str | None:
        if not (self.training.get("push_to_hub") and is_main_process()):
            return None
        name = self.args.hub_model_id or self.folder.root.resolve().name
        return create_repository(name, self.args.hub_token, self.args.hub_private_repo)

    def _push(self, repo_id: str) -> None:
        try:
            commit = push_student(
                self.folder.student, repo_id, self.args.hub_token, self.args.hub_revision, onnx=self.run.onnx
            )
        except DistillError as error:
            raise DistillError(
                f"{error} The student is safe; retry with `hf-distill push {self.folder.student} {repo_id}`."
            ) from error
        say(f"Pushed to {commit.repo_url}.")
