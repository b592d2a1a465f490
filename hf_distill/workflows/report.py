"""The report: at the end of a run, or by itself for any teacher, student and test file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from hf_distill.arguments import DistillationArguments
from hf_distill.console import quiet_libraries, say
from hf_distill.data.rows import Rows
from hf_distill.data.splits import halved_again
from hf_distill.deploy.export import export_onnx, is_exported, recorded_length
from hf_distill.deploy.precision import float_notes
from hf_distill.deploy.validation import Examples
from hf_distill.errors import DistillError, GateError
from hf_distill.hardware import best_device, training_threads, tuned_process
from hf_distill.hub.fetch import stored_folder, stored_record
from hf_distill.models import trusting_remote_code
from hf_distill.report import verdict
from hf_distill.report.contenders import Contender, as_served, in_pytorch
from hf_distill.report.diagnosis import diagnose
from hf_distill.report.evidence import Evidence
from hf_distill.report.files import for_terminal, weighted_terms, write_report
from hf_distill.report.rival import ngram_rival
from hf_distill.serving.decoders import DECODERS
from hf_distill.serving.manifest import read_manifest
from hf_distill.workflows.folder import RunFolder
from hf_distill.workflows.loading import Loaded, in_one_direction, load, load_metric, load_teacher
from hf_distill.workflows.matching import (
    check_gates,
    count_other_tokens,
    describe_labels,
    match_labels,
    with_completions,
)
from hf_distill.workflows.reading import read_data, read_inputs
from hf_distill.workflows.settings import JobSettings, ReportSettings

BY_TOKENS = "Scores that count tokens, such as perplexity, do not compare across two tokenizers."
TUNED_ON_TEST = (
    "The student has tuned thresholds and there are no labelled validation rows, so the other models' were tuned on "
    "the test rows. That favours them: take the student's loss as an upper bound, or add a validation split."
)
HALF_LEFT_OUT = "A budget chose this student by half of the test rows, so only the other half is scored."


@dataclass
class Comparison:
    models: Mapping[str, tuple[Loaded, Mapping[str, Any]]]
    """Any "teacher", assistants and "baseline", and the "student", each with its `distillation.json`."""
    served: Path
    classes: list[str]
    test: Rows
    train: Rows | None
    repeated_share: float
    """Of the test rows that are training rows too, as both were read."""
    validation: Rows | None
    unfamiliar: Rows | None
    metric: Any
    scratch: Path
    max_length: int | None = None
    """For all the models. Otherwise each reads as much as it was trained or exported to."""
    loss: Mapping[str, Any] = field(default_factory=lambda: weighted_terms([], {}))
    is_distilled: bool = True
    teacher_may_know_test: bool = False
    notes: Sequence[str] = ()
    search: Mapping[str, Any] | None = None
    """What a budget tried."""
    teacher_device: torch.device | None = None


def make_report(
    comparison: Comparison, settings: JobSettings, device: torch.device, folder: RunFolder
) -> dict[str, Any]:
    classes, (student, students_record) = comparison.classes, comparison.models["student"]
    # A guess at a token is the better for more context, so there all read as much as the student.
    length = comparison.max_length or (recorded_length(students_record) if student.task.shares_tokens else None)
    predictors = {
        key: each.predictor(classes, length or recorded_length(record))
        for key, (each, record) in comparison.models.items()
    }
    served = read_manifest(comparison.served)["serving"]
    for key, (_, record) in comparison.models.items():
        predictors[key].decoder.keep_tuning(served if key == "student" else record.get("serving", {}))
    contenders = [
        in_pytorch(key, predictor, classes, (comparison.teacher_device or device) if key == "teacher" else device)
        for key, predictor in predictors.items()
    ]
    task = student.task
    # The student keeps its export's thresholds. The others get tuned ones only if those are tuned too.
    tuned_on_test = predictors["student"].decoder.is_tuned and _tune(contenders[:-1], comparison)
    contenders.append(as_served(comparison.served, task, classes, contenders[-1].parameters))
    if task.is_one_class_for_a_text and (train := comparison.train) is not None and train.labelled.any():
        rival = ngram_rival(predictors["student"], classes, train, comparison.validation, comparison.scratch / "rival")
        contenders.insert(-2 - ("baseline" in predictors), rival)
    if not comparison.is_distilled:
        contenders[-2].name = "Student"
    evidence = Evidence(task, contenders, classes, comparison.test)
    report = evidence.gather(
        predictors["student"], comparison.train, comparison.repeated_share, comparison.unfamiliar, comparison.metric
    )
    report |= {"loss": comparison.loss, "search": comparison.search}
    other_tokens = count_other_tokens({key: each for key, (each, _) in comparison.models.items()})
    if other_tokens and task.main_metric_counts_tokens:
        report["differences"] = [
            each
            for each in report["differences"]
            if "teacher" not in (each["model"], each["reference"]) or each["metric"] == verdict.ACROSS_TOKENIZERS
        ]
    report = {
        "verdict": verdict.verdict(report),
        "notes": [
            *verdict.notes(report, comparison.teacher_may_know_test),
            *comparison.notes,
            *[TUNED_ON_TEST] * tuned_on_test,
            *[BY_TOKENS] * other_tokens,
            *float_notes(comparison.served),
        ],
        "findings": diagnose(report),
        "gates": verdict.gates(report, settings.limits),
        **report,
    }
    write_report(report, folder.root)
    say(f"{for_terminal(report)}\nThe report is {folder.page}.")
    return report


def _tune(contenders: Sequence[Contender], comparison: Comparison) -> bool:
    """Returns whether any was tuned on the test rows. Left untuned, a teacher would let a weak student pass a gate."""
    validation = comparison.validation
    rows = validation if validation is not None and validation.labelled.any() else comparison.test
    if on_test := rows is comparison.test:
        contenders = [each for each in contenders if not each.judge.model.decoder.is_tuned]
    examples = Examples.sampled(rows)
    for each in contenders:
        with each.on_device():
            each.judge.calibrate_on(examples.inputs, examples.gold)
    return on_test and any(each.judge.model.decoder.is_tuned for each in contenders)


def enforce_gates(report: Mapping[str, Any], folder: RunFolder) -> None:
    if missed := [verdict.gate_sentence(gate) for gate in report["gates"] if not gate["passed"]]:
        advice = [report["search"]["advice"]] if report["search"] else []
        raise GateError(f"{' '.join([*missed, *advice])} Every file is kept; see {folder.page}.")


def report_on(settings: ReportSettings) -> dict[str, Any]:
    """Compare models that exist already. Nothing is written to their folders."""
    folder = RunFolder(Path(settings.output_dir or ""))
    with (
        quiet_libraries(),
        tuned_process(),
        trusting_remote_code(settings.trust_remote_code),
        folder.occupied() as scratch,
    ):
        if not settings.overwrite:
            folder.check_free(folder.report, folder.page)
        torch.set_num_threads(settings.threads or training_threads())
        device = best_device()
        student = str(settings.student)
        record = stored_record(student)
        task, corpus = read_data(
            settings, settings.teacher, vars(settings) | {"task": settings.task or record.get("task")}, scratch, "test"
        )
        sources = {"teacher": settings.teacher, "baseline": settings.baseline, "student": settings.student}
        models = {
            role: load_teacher(source, task, settings) if role == "teacher" else load(source, task, role)
            for role, source in sources.items()
            if source is not None
        }
        in_one_direction(models.values(), settings)
        if untrained := [role for role, each in models.items() if not each.trained]:
            raise DistillError(
                f"The {untrained[0]} has no trained head, so its answers are random. Use a fine-tuned one."
            )
        if count_other_tokens(models) and not task.generates:
            raise DistillError(
                "The student has other tokens than the teacher, so the two cannot fill the same masks. "
                "Compare models that share a tokenizer."
            )
        pairs = corpus.splits["test"].pairs
        if DECODERS[task.name].minds_pairs and record.get("data", {}).get("pairs", pairs) != pairs:
            raise DistillError(
                f"The data has {corpus.columns}, but the student was trained on another number of texts for each row. "
                "Name its columns with --text_column and --text_pair_column."
            )
        classes, splits = match_labels(settings, task, corpus, models, device, settings.max_length)
        halves = halved_again(splits["test"], record.get("chosen_by"))
        splits = {**splits, **halves}
        repeated_share = splits["test"].share_among(splits["train"]) if "train" in splits else 0
        teacher = models["teacher"]
        decoder = teacher.predictor(classes.names, settings.max_length).decoder
        splits = {
            name: task.arranged(rows, decoder, teacher.processor, name != "train") for name, rows in splits.items()
        }
        if task.generates and not splits["test"].labelled.any():
            args = DistillationArguments(str(scratch), max_length=settings.max_length, teacher_cache="off")
            splits["test"] = with_completions(splits["test"], teacher, args)
        say(describe_labels("Test", splits["test"], classes))
        check_gates(settings, splits["test"], models)
        unfamiliar = read_inputs("ood_data", settings, task, corpus, scratch)
        metric = load_metric(settings.metric, task, len(classes.names))

        served = stored_folder(student)
        languages = task.serving_settings(models["student"].model, models["student"].processor, None).get("languages")
        is_as_asked = not settings.max_length and record.get("serving", {}).get("languages") == languages
        if not (served and is_as_asked and is_exported(served)):
            say("Exporting the student to ONNX, for this report alone.")
            validation = Examples.sampled(splits["validation"]) if "validation" in splits else ()
            served = export_onnx(
                student,
                scratch / "served",
                task=task.name,
                max_length=settings.max_length,
                languages=languages,
                validation_texts=validation,
            )
        comparison = Comparison(
            {
                role: (each, record if role == "student" else stored_record(str(sources[role])))
                for role, each in models.items()
            },
            served,
            classes.names,
            splits["test"],
            splits.get("train"),
            repeated_share,
            splits.get("validation"),
            unfamiliar,
            metric,
            scratch,
            settings.max_length,
            notes=[HALF_LEFT_OUT] if halves else [],
        )
        report = make_report(comparison, settings, device, folder)
    enforce_gates(report, folder)
    return report
