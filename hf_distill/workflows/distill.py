"""`distill()`: data in; a trained, exported, measured and documented student out."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hf_distill.console import is_main_process, quiet_libraries, say
from hf_distill.deploy.export import export_backend, export_onnx
from hf_distill.errors import DistillError
from hf_distill.hardware import training_threads, tuned_process, usable_cores
from hf_distill.hub.push import create_repository, push_student
from hf_distill.inference import TorchPredictor
from hf_distill.models import ModelSource, load_model, load_tokenizer
from hf_distill.report.compare import compare, verdict
from hf_distill.report.files import write_results
from hf_distill.results import as_text, result_rows
from hf_distill.serving.manifest import read_manifest
from hf_distill.tasks import DEFAULT_TASK
from hf_distill.workflows.preparation import Job, load_metric, prepare
from hf_distill.workflows.run import Run
from hf_distill.workflows.stages import distil_student, fine_tune_teacher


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
        run = Run(given)
        torch.set_num_threads(run.settings.threads or training_threads())
        for note in run.notes:
            say(note)

        # Whatever can be refused is refused before the first training step.
        export_backend()
        job = prepare(run, teacher_tokenizer, student_tokenizer)
        metric = load_metric(run.settings.metric, len(job.classes.names), run.args.metric_for_best_model)
        run.folder.create()
        repo_id = _create_repository(run)

        precision = "bf16" if run.args.bf16 else "fp16" if run.args.fp16 else "fp32"
        workers = f"{run.args.world_size} process(es) of {torch.get_num_threads()} thread(s)"
        say(f"Training on {run.args.device.type} in {precision}: {workers}.")
        if not job.teacher.trained:
            fine_tune_teacher(run, job)
        history = distil_student(run, job)

        metrics = {}
        if is_main_process():
            if run.args.world_size > 1:  # the other processes have ended, and their cores are free
                torch.set_num_threads(run.settings.threads or usable_cores())
            _export(run)
            metrics = _measure(run, job, metric, history)
            if repo_id is not None:
                _push(run, repo_id)
        teacher_dir = None if job.teacher.trained else run.folder.teacher
        return DistillResult(run.folder.student, teacher_dir, run.folder.report, metrics, repo_id)


def _create_repository(run: Run) -> str | None:
    if not (run.training.get("push_to_hub") and is_main_process()):
        return None
    name = run.args.hub_model_id or run.folder.root.resolve().name
    return create_repository(name, run.args.hub_token, run.args.hub_private_repo)


def _export(run: Run) -> None:
    say("Exporting to ONNX, quantizing, and checking against PyTorch.")
    try:
        export_onnx(run.folder.student)
    except DistillError as error:
        raise DistillError(f"{error} The trained student is safe in {run.folder.student}.") from error


def _measure(run: Run, job: Job, metric: Any, history: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    student, limit = run.folder.student, run.args.max_length
    results = compare(
        DEFAULT_TASK,
        TorchPredictor(job.teacher.model.float(), job.teacher.tokenizer, limit),
        # Loaded afresh: the object that was trained still runs in mixed precision.
        TorchPredictor(load_model(student, DEFAULT_TASK.model_class), load_tokenizer(student), limit),
        student,
        [row.text for row in job.splits.test],
        np.array([job.classes.number(row.label) for row in job.splits.test]),
        run.args.device,
        metric,
    )
    trained_by_us = read_manifest(Path(job.teacher.model.name_or_path)).get("data") == job.data
    summary = verdict(results, DEFAULT_TASK.main_metric, job.splits.test_is_automatic and not trained_by_us)
    results["notes"] = [summary, *results["notes"], *job.splits.notes]
    write_results(results, student, run.folder.report, history)
    table = as_text(result_rows(results["models"]))
    say("\n".join(["", table, "", *results["notes"], *run.notes, f"The student is in {student}."]))
    return {
        model["key"]: {**model["metrics"], "size_mb": model["size_mb"], "latency_ms": model["latency_ms"]}
        for model in results["models"]
    }


def _push(run: Run, repo_id: str) -> None:
    student, args = run.folder.student, run.args
    try:
        commit = push_student(student, repo_id, args.hub_token, args.hub_revision, onnx=run.settings.onnx)
    except DistillError as error:
        retry = shlex.join(["hf-distill", "push", str(student), repo_id, *([] if run.settings.onnx else ["--no_onnx"])])
        raise DistillError(f"{error} The student is safe; retry with `{retry}`.") from error
    say(f"Pushed to {commit.repo_url}.")
