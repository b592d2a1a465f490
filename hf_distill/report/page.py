"""`report.html`, drawn from `report.json` alone: one file, with no script and nothing to fetch."""

from collections.abc import Iterator
from importlib.resources import files

from hf_distill.report import charts
from hf_distill.report.markup import Markup, joined, table, tag
from hf_distill.report.verdict import Report, gate_sentence, has_teacher
from hf_distill.results import ERRORS, HEADINGS, candidate_rows, measure_name, reference_model, result_rows

HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
PERTURBATIONS = {"typos": "One typo in 20 letters", "case": "Case changed", "truncation": "Last 30% cut off"}


def render(report: Report) -> str:
    style = Markup((files(__package__) / "page.css").read_text(encoding="utf-8"))
    head = tag("head", HEAD, tag("title", "Distillation report"), tag("style", style))
    return "<!doctype html>\n" + tag("html", head, tag("body", *_summary(report), *_details(report)), lang="en")


def _summary(report: Report) -> Iterator[Markup]:
    yield tag("div", "Distillation report", class_="faint")
    yield tag("h1", report["verdict"])
    for gate in report["gates"]:
        yield tag("div", gate_sentence(gate), class_="box met" if gate["passed"] else "box missed")
    yield tag("div", table(result_rows(report["models"], in_full=True)), class_="models")
    yield from (tag("p", note, class_="faint") for note in report["notes"])
    if report["findings"]:
        yield tag("h2", "What to look at")
    for finding in report["findings"]:
        yield tag(
            "div", tag("b", f"{finding['name']}. "), f"{finding['seen']} ", tag("i", finding["try"]), class_="box"
        )
    pictures = [
        _section("Quality against latency", "", charts.quality_against_latency(report["models"], report["measure"]))
    ]
    if any(map(any, report["loss"]["terms"].values())):
        pictures.append(_section("The loss over time", "", charts.loss_terms(**report["loss"])))
    yield tag("div", *pictures, class_="pair")


def _details(report: Report) -> Iterator[Markup]:
    names = {model["key"]: model["name"] for model in report["models"]}
    labelled = report["measure"] != "agreement"
    target = "gold" if labelled else "teacher's"

    if search := report.get("search"):
        rows = [[number or "", *row] for number, row in enumerate(candidate_rows(search))]
        yield _section(
            "The candidates",
            f"Each as its int8 file, on {search['rows']:,} validation rows, where the teacher scores "
            f"{100 * search['teacher']:.2f}. The margin allows for the luck of picking among several.",
            joined([tag("div", tag("div", charts.candidates(search)), class_="pair"), table(rows, text_columns=3)]),
        )
    differences = [
        [names[each["model"]], names[each["reference"]], HEADINGS[each["metric"]], each["outcome"], _interval(each)]
        for each in report["differences"]
    ]
    yield _section(
        "Differences",
        "In points, with paired 95% intervals. A difference counts only if its interval leaves out zero.",
        table([["Model", "Against", "Score", "Outcome", "Difference"], *differences], text_columns=4),
    )
    if report["classes"]:
        yield _section(
            "Changes by class",
            f"Of the cases of each {target} class, the percent that the model gets right, the largest loss first.",
            charts.class_changes(report["classes"], reference_model(report["models"])["key"]),
        )
        yield _section(
            "What the int8 student confuses",
            f"A row is the {target} class, and a column the class of that number as the student's answer.",
            charts.confusion_matrix(report["confusion"]),
        )
    mistakes = [
        [
            "\n".join(m["text"]),
            m["target"],
            m["predicted"],
            m["row"],
            "" if m["confidence"] is None else 100 * m["confidence"],
        ]
        for m in report["mistakes"]
    ]
    against = "Where the student does worse than the teacher" if labelled else "Disagreements with the teacher"
    yield _section(
        against if has_teacher(report) else "The student's mistakes",
        "The int8 student's answers, the worst and the most confident first." if mistakes else "There are none.",
        table(
            [["Input", f"{target.capitalize()} answer", "Student", "Test row", "Confidence"], *mistakes], text_columns=3
        )
        if mistakes
        else "",
    )
    robustness = [
        [PERTURBATIONS[each["perturbation"]], each["rows"], *(_interval(each["changes"].get(key)) for key in names)]
        for each in report["robustness"]
    ]
    if robustness:
        yield _section(
            "Robustness",
            f"The change in {measure_name(report['measure'])}, in points, on the sampled rows that an edit alters.",
            table([["Edit", "Rows", *names.values()], *robustness]),
        )
    if unfamiliar := report["out_of_distribution"]:
        rows = [[names[key], *(100 * value for value in each.values())] for key, each in unfamiliar["models"].items()]
        yield _section(
            "Out-of-distribution texts",
            f"Mean confidence in percent, on the test rows and on {unfamiliar['rows']:,} of your other texts. "
            "AUROC is how well confidence tells them apart: 50 is chance.",
            table([["Model", "Test rows", "Other texts", "AUROC"], *rows]),
        )


def _section(title: str, explanation: str, content: object) -> Markup:
    return tag("section", tag("h2", title), tag("p", explanation, class_="faint"), content)


def _interval(change: Report | None) -> object:
    if change is None:
        return "-"
    scale, form = (1, "+.3g") if change["metric"] in ERRORS else (100, "+.2f")
    middle, low, high = (format(scale * change[key], form) for key in ("difference", "low", "high"))
    return joined([middle, tag("span", f" ({low} to {high})", class_="faint")])
