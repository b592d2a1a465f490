"""What went wrong, read from the report's own figures, and the setting to try."""

import math
import statistics
from collections.abc import Callable

from hf_distill.report.verdict import Report, agreeing, difference, has_teacher, in_points, model

type Finding = tuple[str, str] | None
"""What was seen, and what to try."""


def weak_teacher(report: Report) -> Finding:
    if report["measure"] == "agreement" or not has_teacher(report):
        return None
    accuracy = model(report, "teacher")["metrics"].get("accuracy")
    commonest = max((each["rows"] for each in report["classes"]), default=0) / report["scored_rows"]
    advice = "Fine-tune it longer (--teacher_epochs, --teacher_learning_rate), or choose another --teacher."
    if accuracy is not None and 0 < commonest < 1 and accuracy - commonest < (1 - commonest) / 4:
        return (
            f"The teacher gets {accuracy:.1%} right, and always naming the commonest class gets {commonest:.1%}.",
            advice,
        )
    for key, name in (("baseline", "the student"), ("rival", "a bag of n-grams")):
        if (change := difference(report, "teacher", key)) and change["outcome"] == "loss":
            return f"The teacher is behind {name} trained on labels alone: {in_points(change)}.", advice
    return None


def overfitted_teacher(report: Report) -> Finding:
    fit = report["training_rows"]
    if report["measure"] == "agreement" or not fit or fit["teacher_accuracy"] is None:
        return None
    seen, unseen = (
        max(0, each) for each in (fit["teacher_accuracy"], model(report, "teacher")["metrics"][report["measure"]])
    )
    # Pooled, since a few labelled rows that are all right would seem to have no noise.
    sizes = fit["labelled"], report["scored_rows"]
    pooled = statistics.fmean((seen, unseen), sizes)
    noise = 2 * math.sqrt(pooled * (1 - pooled) * sum(1 / size for size in sizes))
    if seen - unseen <= max(0.10, noise):
        return None
    return (
        f"The teacher scores {seen:.1%} on its training rows, and {unseen:.1%} on the test rows.",
        "Lower --teacher_epochs, or add texts without labels, on which its soft labels still carry information.",
    )


def student_too_small(report: Report) -> Finding:
    fit = report["training_rows"]
    writes = "tokens_per_second" in model(report, "int8")  # a text can go on in many good ways
    if not fit or fit["student_agreement"] is None or fit["student_agreement"] >= (0.5 if writes else 0.9):
        return None
    if (change := difference(report, "int8", "teacher")) and change["outcome"] == "gain":
        return None
    larger = "Raise --student_layers, or name a larger --student. If the loss still fell, raise --num_train_epochs."
    return (
        f"The student only {agreeing(report, fit['student_agreement'], 'the teacher', 'its own training rows')}.",
        "Try a transformer, by --student_layers or --transformers_only." if report["student_is_ngrams"] else larger,
    )


def poor_calibration(report: Report) -> Finding:
    error = model(report, "int8")["metrics"].get("calibration_error", 0)
    if error < 0.15 + 1 / math.sqrt(report["scored_rows"]):  # on few rows, even a perfect model shows some
        return None
    return (
        f"The int8 student's scores are {100 * error:.0f} points from its chance of being right, on average.",
        "Choose any threshold on validation data. If the teacher's are as far off, change its --teacher_epochs.",
    )


def one_term_dominates(report: Report) -> Finding:
    totals = {name: sum(values) for name, values in report["loss"]["terms"].items()}
    if len(totals) < 2 or sum(totals.values()) <= 0:
        return None
    largest = max(totals, key=lambda name: totals[name])
    # A cut student's default weight gives the hidden term most of the loss, on purpose.
    if (share := totals[largest] / sum(totals.values())) < (0.999 if largest == "hidden" else 0.99):
        return None
    advice = {"hidden": "Lower --hidden_weight.", "soft": "Lower --alpha or --temperature.", "hard": "Raise --alpha."}
    return f"The {largest} term makes up {share:.1%} of the loss, so the others hardly count.", advice.get(
        largest, "Lower its weight, or use --balance_losses."
    )


def no_better_than_labels(report: Report) -> Finding:
    change = difference(report, "student", "baseline")
    if change is None or change["outcome"] == "gain" or report["measure"] == "agreement":
        return None
    return (
        f"The distilled student is not clearly ahead of the one trained on labels alone: {in_points(change)}.",
        "Add --unlabeled_data, tune the loss with `hf-distill search`, or use more test rows to tell.",
    )


def no_better_than_ngrams(report: Report) -> Finding:
    change = difference(report, "int8", "rival")
    if change is None or change["outcome"] == "gain" or report["student_is_ngrams"]:
        return None
    return (
        f"The int8 student is not clearly ahead of a bag of n-grams trained on labels alone: {in_points(change)}.",
        "Try --student ngrams, which is many times faster, or add texts with --unlabeled_data.",
    )


def int8_damage(report: Report) -> Finding:
    change = difference(report, "int8", "student")
    if change is None or change["outcome"] != "loss" or change["difference"] > -0.005:
        return None
    return (
        f"Quantization costs {report['measure']}: {in_points(change)}.",
        "Serve the fp32 file, with quantized=False or --fp32.",
    )


def test_rows_in_training(report: Report) -> Finding:
    repeated = (report["training_rows"] or {}).get("in_test", 0)
    if repeated < 0.01 * report["test_rows"]:
        return None
    return (
        f"{repeated:,} of the {report['test_rows']:,} test texts are training texts too, which flatters the scores.",
        "Remove them from one of the files, or give --data one file, whose automatic split keeps duplicates together.",
    )


def truncated_texts(report: Report) -> Finding:
    truncated = report["truncated"]
    if truncated["share"] < 0.1:
        return None
    return (
        f"{truncated['share']:.0%} of the test texts are cut at {truncated['max_length']} tokens.",
        "Raise --max_length if the model allows it, or shorten the texts to the part that matters.",
    )


CHECKS: dict[str, Callable[[Report], Finding]] = {
    "Weak teacher": weak_teacher,
    "Overfitted teacher": overfitted_teacher,
    "Student too small": student_too_small,
    "Poor calibration": poor_calibration,
    "One loss term dominates": one_term_dominates,
    "No better than labels alone": no_better_than_labels,
    "No better than n-grams": no_better_than_ngrams,
    "int8 damage": int8_damage,
    "Test rows in training": test_rows_in_training,
    "Truncated texts": truncated_texts,
}


def diagnose(report: Report) -> list[dict[str, str]]:
    findings = {name: check(report) for name, check in CHECKS.items()}
    return [{"name": name, "seen": found[0], "try": found[1]} for name, found in findings.items() if found]
