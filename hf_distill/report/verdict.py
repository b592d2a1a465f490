"""The report in a sentence, the notes that qualify it, and the gates for CI."""

from collections.abc import Mapping
from typing import Any

from hf_distill.results import measure_name, reference_model
from hf_distill.serving.timing import TIMED_TOKENS
from hf_distill.tasks import task_named

type Report = Mapping[str, Any]

ACROSS_TOKENIZERS = "bits_per_byte"
"""The one score of a causal LM that compares with a teacher's of other tokens."""


def model(report: Report, key: str) -> Report:
    return next(each for each in report["models"] if each["key"] == key)


def difference(report: Report, key: str, reference: str) -> Report | None:
    """The difference in the report's main measure, if both models took part."""
    wanted = (key, reference, report["measure"])
    return next((d for d in report["differences"] if (d["model"], d["reference"], d["metric"]) == wanted), None)


def in_points(change: Report) -> str:
    middle, low, high = (f"{100 * change[key]:+.2f}" for key in ("difference", "low", "high"))
    return f"{middle} points (95% interval {low} to {high})"


def has_teacher(report: Report) -> bool:
    return reference_model(report["models"])["key"] == "teacher"


def verdict(report: Report) -> str:
    reference, int8 = reference_model(report["models"]), model(report, "int8")
    costs = (
        f"The int8 student is {reference['p50_ms'] / int8['p50_ms']:.1f} times as fast as "
        f"{_reference_name(report)} at {int8['size_mb'] / reference['size_mb']:.0%} of its size"
    )
    if not has_teacher(report):
        return (
            f"{costs}, and scores {100 * int8['metrics'][report['measure']]:.2f} in {measure_name(report['measure'])}."
        )
    change, measure = difference(report, "int8", "teacher"), report["measure"]
    if change is None and ACROSS_TOKENIZERS in int8["metrics"]:
        ours, theirs = (each["metrics"][ACROSS_TOKENIZERS] for each in (int8, reference))
        return f"{costs}, and needs {ours:.3f} bits per byte of the test rows, against its {theirs:.3f}."
    if measure == "agreement" or change is None:
        return f"{costs}, and {agreeing(report, int8['metrics']['agreement'], 'it', 'the test rows')}."
    outcome = {"gain": "and gains", "loss": "and loses", "no clear difference": "with no clear difference in"}
    return f"{costs}, {outcome[change['outcome']]} {measure_name(measure)}: {in_points(change)}."


def agreeing(report: Report, value: float, teacher: str, rows: str) -> str:
    """Agreement is the task's main metric against the teacher, which only for one class a row is a share of rows."""
    task = task_named(report["task"])
    if task.main_metric == "accuracy":
        return f"agrees with {teacher} on {value:.1%} of {'the tokens of ' * task.shares_tokens}{rows}"
    return f"scores {100 * value:.1f} in {measure_name(task.main_metric)} against {teacher} on {rows}"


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
    names = {each["key"]: each["name"] for each in report["models"]}
    sentences += [
        f"{names[key]} against the step before it: {in_points(change)}."
        for before, key in report["cascade"]
        if (change := difference(report, key, before))
    ]
    if "tokens_per_second" in (int8 := model(report, "int8")):
        reference = reference_model(report["models"])
        sentences.append(
            f"The int8 student writes {int8['tokens_per_second']:,.0f} tokens a second, and {_reference_name(report)} "
            f"{reference['tokens_per_second']:,.0f}. Each timed call writes {TIMED_TOKENS} tokens."
        )
    sentences.append(
        f"Scores are in percent, on {report['scored_rows']:,} test rows; agreement is with "
        f"{_reference_name(report)}. Latency is for one row, preprocessing included, on {report['threads']} "
        f"thread(s) of {report['cpu']}: int8 models in "
        "ONNX Runtime, and the others in PyTorch."
    )
    return sentences


def _reference_name(report: Report) -> str:
    return "the teacher" if has_teacher(report) else "the student in PyTorch"


def gates(report: Report, limits: Mapping[str, float]) -> list[dict[str, Any]]:
    """Each limit that was set, with what the int8 student reached."""
    change, int8 = difference(report, "int8", "teacher") or {"difference": 0}, model(report, "int8")
    return check_limits(limits, -100 * change["difference"], int8, report["measure"])


def check_limits(limits: Mapping[str, float], drop: float, costs: Report, measure: str) -> list[dict[str, Any]]:
    reached = {
        "max_drop": (drop + 0.0, f"points of {measure_name(measure)} lost"),
        "max_latency_ms": (costs["p95_ms"], "ms at p95"),
        "max_size_mb": (costs["size_mb"], "MB"),
    }
    return [
        # Rounded, or a drop of exactly the limit could miss it by an error in the last bit.
        {"name": name, "limit": limits[name], "value": value, "unit": unit, "passed": round(value, 9) <= limits[name]}
        for name, (value, unit) in reached.items()
        if name in limits
    ]


def gate_sentence(gate: Report) -> str:
    outcome = "met" if gate["passed"] else "missed"
    excess = "" if gate["passed"] else f", which is {gate['value'] - gate['limit']:.3g} too many"
    unit = gate["unit"].replace(" lost", " gained") if gate["value"] < 0 else gate["unit"]
    return f"--{gate['name']} {gate['limit']:g} is {outcome}: {abs(gate['value']):.2f} {unit}{excess}."
