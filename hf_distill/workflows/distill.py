"""`distill()`: data in; a trained, exported, measured and documented student out."""

import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from hf_distill.console import is_main_process, say
from hf_distill.deploy.export import export_onnx, is_exported
from hf_distill.deploy.validation import Examples
from hf_distill.errors import DistillError
from hf_distill.hardware import usable_cores
from hf_distill.hub.fetch import stored_record
from hf_distill.hub.push import create_repository, push_student
from hf_distill.models import ModelSource, with_saved_weights
from hf_distill.report.contenders import ASSISTANT
from hf_distill.report.files import record_results, weighted_terms
from hf_distill.results import COSTS, OTHER_TOKENIZER
from hf_distill.serving.manifest import read_manifest
from hf_distill.teachers.placing import check_movable, device_for_scoring
from hf_distill.workflows import stages
from hf_distill.workflows.budget import Budget
from hf_distill.workflows.loading import Loaded, load
from hf_distill.workflows.preparation import Job, prepared
from hf_distill.workflows.report import Comparison, enforce_gates, make_report
from hf_distill.workflows.run import Run
from hf_distill.workflows.starts import build_student


@dataclass(frozen=True)
class DistillResult:
    student_dir: Path
    """What `Predictor.from_pretrained` and `AutoModel....from_pretrained` load."""
    teacher_dir: Path | None
    """Set if the teacher had to be fine-tuned."""
    report_path: Path
    metrics: dict[str, dict[str, float]]
    """The table's figures by each model's key, such as "teacher" and "int8". Empty on all but the first process."""
    repo_id: str | None = None


def distill(
    teacher: ModelSource | list[ModelSource] | None = None,
    student: ModelSource | None = None,
    data: Any = None,
    output_dir: str | os.PathLike[str] | None = None,
    *,
    teacher_tokenizer: Any = None,
    student_tokenizer: Any = None,
    **options: Any,
) -> DistillResult:
    """Fine-tune the teacher if it needs it, distil it, export the student as int8 ONNX and write the report.

    After an interruption, the same call goes on from the last finished step. A missed `max_drop`, `max_latency_ms` or
    `max_size_mb` raises `GateError`, with every file kept and nothing pushed.

    Args:
        teacher: A Hub id, a folder or a loaded model, which is left as it is; a list of them; or none.
        student: The same, a plain `nn.Module`, or "ngrams". Without it, `student_layers` cuts one from the teacher,
            or those three limits choose one.
        data: A file, a folder of train, validation and test files, a Hub id, a `Dataset`, a `DataFrame`, or a
            mapping of splits to either.
        output_dir: The run's folder.
        teacher_tokenizer: For a loaded model that was not stored with one. For images, its processor.
        student_tokenizer: The same, or the Hub id or folder of one. Without any, the student uses the teacher's.
        **options: Any field of `RunSettings` or `DistillationArguments`.
    """
    given = {"teacher": teacher, "student": student, "data": data, "output_dir": output_dir, **options}
    with prepared(given | {"student_tokenizer": student_tokenizer}, teacher_tokenizer) as (run, job):
        check_movable(job.teacher.model if job.teacher else None)
        budget = Budget(run, job) if run.settings.is_budget else None
        run.recall(job.contents() | (budget.contents() if budget else {}))
        if budget is not None:
            budget.plan()
        repo_id = _create_repository(run)
        run.begin()
        _train(run, job, budget)
        metrics = _deliver(run, job, repo_id) if is_main_process() else {}
    teacher_dir = run.folder.teacher if job.teacher and not job.teacher.trained else None
    return DistillResult(run.folder.student, teacher_dir, run.folder.report, metrics, repo_id)


def _train(run: Run, job: Job, budget: Budget | None) -> None:
    precision = "bf16" if run.args.bf16 else "fp16" if run.args.fp16 else "fp32"
    workers = f"{run.args.world_size} process(es) of {torch.get_num_threads()} thread(s)"
    alone = "" if stages.is_taught(run) else " There is no teacher, so the student learns from the labels alone."
    say(f"Training on {run.args.device.type} in {precision}: {workers}.{alone}")
    stages.fine_tune_teacher(run, job)
    if budget is None:
        last_step = stages.distil_assistants(run, job)
        stages.distil_student(run, last_step, untrained := build_student(run, last_step))
    else:
        untrained = budget.choose()
    stages.train_baseline(run, job, untrained)


def _deliver(run: Run, job: Job, repo_id: str | None) -> dict[str, dict[str, float]]:
    if run.args.world_size > 1:  # the other processes have ended, and their cores are free
        torch.set_num_threads(run.settings.threads or usable_cores())
    if not is_exported(run.folder.student):
        _export(run, job)
    report = make_report(_comparison(run, job), run.settings, run.args.device, run.folder)
    record_results(report, run.folder.student)
    say(f"The student is in {run.folder.student}.")
    if repo_id is not None and all(gate["passed"] for gate in report["gates"]):
        _push(run, repo_id)
    if report["search"] and report["search"]["out_of_time"]:  # so that a higher max_minutes goes on from here
        run.reopen("student", "baseline")
    else:
        run.finish()
    enforce_gates(report, run.folder)
    return {
        model["key"]: model["metrics"] | {cost: model[cost] for cost in COSTS if cost in model}
        for model in report["models"]
    }


def _create_repository(run: Run) -> str | None:
    if not (run.training.get("push_to_hub") and is_main_process()):
        return None
    name = run.args.hub_model_id or run.folder.root.resolve().name
    return create_repository(name, run.args.hub_token, run.args.hub_private_repo, run.args.hub_revision)


def _export(run: Run, job: Job) -> None:
    say("Exporting to ONNX, quantizing, and checking against PyTorch.")
    try:
        # Over whatever an interrupted export left.
        module = job.student.model if job.student and job.student.is_plain else None
        export_onnx(
            run.folder.student, module=module, validation_texts=Examples.sampled(job.splits.validation), overwrite=True
        )
    except DistillError as error:
        raise DistillError(f"{error} The trained student is safe in {run.folder.student}.") from error


def _comparison(run: Run, job: Job) -> Comparison:
    # The students are loaded afresh: the objects that were trained still run in mixed precision.
    assistants = map(run.folder.assistant, run.settings.assistant_layers or ())
    folders = [at for at in (*assistants, run.folder.baseline, run.folder.student) if at.name in run.done]
    models = {at.name: (_trained(job, at), read_manifest(at)) for at in folders}
    search = run.done["student"].get("search")
    by_text = models["student"][1].get("other_tokenizer", False)
    if job.teacher is not None:
        models = {"teacher": (job.teacher, stored_record(job.teacher.model.name_or_path)), **models}
    return Comparison(
        models=models,
        served=run.folder.student,
        classes=job.classes.names,
        test=job.splits.test,
        train=job.splits.train,
        repeated_share=job.repeated_share,
        validation=job.splits.validation,
        unfamiliar=job.unfamiliar,
        metric=job.metric,
        scratch=job.scratch,
        loss=weighted_terms(
            run.done["student"]["history"],
            vars(run.args) | ({} if stages.is_taught(run) and not by_text else {"alpha": 0}),
        ),
        is_distilled=stages.is_taught(run),
        teacher_may_know_test=job.splits.test_is_automatic and job.teacher_may_know_the_data(),
        notes=[
            *(search["notes"] if search else ()),
            *job.splits.notes,
            *run.notes,
            *[OTHER_TOKENIZER] * by_text,
        ],
        search=search,
        teacher_device=device_for_scoring(run.args),
    )


def _trained(job: Job, folder: Path) -> Loaded:
    if job.student and job.student.is_plain and not folder.name.startswith(ASSISTANT):
        return replace(job.student, model=with_saved_weights(job.student.model, folder))
    return load(folder, job.task, folder.name)


def _push(run: Run, repo_id: str) -> None:
    student, args = run.folder.student, run.args
    try:
        commit = push_student(student, repo_id, args.hub_token, args.hub_revision, onnx=run.settings.onnx)
    except DistillError as error:
        retry = ["hf-distill", "push", str(student), repo_id]
        retry += ["--revision", args.hub_revision] if args.hub_revision else []
        retry += [] if run.settings.onnx else ["--no_onnx"]
        raise DistillError(f"{error} The student is safe; retry with `{shlex.join(retry)}`.") from error
    say(f"Pushed to {commit.repo_url}.")
