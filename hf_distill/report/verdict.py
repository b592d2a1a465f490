"""The report in a sentence, the notes that qualify it, and the gates for CI."""

from collections.abc import Mapping
from typing import Any

from hf_distill.results import measure_name

Report = Mapping[str, Any]


def model(report: Report, key: str) -> Report:
    return next(each for each in report["models"] if each["key"] == key)


def difference(report: Report, key: str, reference: str) -> Report | None:
    """The difference in the report's main measure, if both models took part."""
    wanted = (key, reference, report["measure"])
    return next((d for d in report["differences"] if (d["model"], d["reference"], d["metric"]) == wanted), None)


def in_points(change: Report) -> str:
    middle, low, high = (f"{100 * change[key]:+.2f}" for key in ("difference", "low", "high"))
    return f"{middle} points (95% interval {low} to {high})"


def verdict(report: Report) -> str:
    teacher, int8 = model(report, "teacher"), model(report, "int8")
    costs = (
        f"The int8 student is {teacher['p50_ms'] / int8['p50_ms']:.1f} times as fast as the teacher "
        f"at {int8['size_mb'] / teacher['size_mb']:.0%} of its size"
    )
    change, measure = difference(report, "int8", "teacher"), report["measure"]
    if measure == "agreement" or change is None:
        return f"{costs}, and agrees with it on {int8['metrics']['agreement']:.1%} of the test rows."
    outcome = {"gain": "and gains", "loss": "and loses", "no clear difference": "with no clear difference in"}
    return f"{costs}, {outcome[change['outcome']]} {measure_name(measure)}: {in_points(change)}."


def notes(report: Report, teacher_may_know_test: bool) -> list[str]:
    """They hold figures only, since the model card shows them too."""
    sentences = []
    if teacher_may_know_test and report["measure"] != "agreement":
        sentences.append(
            "Take that as an upper bound on the loss: the test rows were split from the data, and the teacher may have "
            "been trained on them. To settle it, give a folder that holds train.csv and a test.csv of rows that the "
            "teacher has never seen."
        )
    change = difference(report, "student", "baseline")
    if change and report["measure"] != "agreement":  # a distilled student would win at agreement by construction
        outcome = {"gain": "helped", "loss": "hurt", "no clear difference": "made no clear difference"}
        sentences.append(f"Against labels alone, distillation {outcome[change['outcome']]}: {in_points(change)}.")
    sentences.append(
        f"Scores are in percent, on {report['scored_rows']:,} test rows; agreement is with the teacher. Latency is for "
        f"one row, preprocessing included, on {report['threads']} thread(s) of {report['cpu']}: the int8 student in "
        "ONNX Runtime, and the others in PyTorch."
    )
    return sentences


def gates(report: Report, max_drop: float | None, max_latency_ms: float | None) -> list[dict[str, Any]]:
    """Each limit that was set, with what the int8 student reached."""
    change = difference(report, "int8", "teacher") or {}
    reached = [
        ("max_drop", max_drop, -100 * change["difference"], f"points of {measure_name(report['measure'])} lost"),
        ("max_latency_ms", max_latency_ms, model(report, "int8")["p95_ms"], "ms at p95"),
    ]
    return [
        # Rounded, or a drop of exactly the limit could miss it by an error in the last bit.
        {"name": name, "limit": limit, "value": value + 0.0, "unit": unit, "passed": round(value, 9) <= limit}
        for name, limit, value, unit in reached
        if limit is not None
    ]


def gate_sentence(gate: Report) -> str:
    outcome = "met" if gate["passed"] else "missed"
    return f"--{gate['name']} {gate['limit']:g} is {outcome}: {gate['value']:.2f} {gate['unit']}."
