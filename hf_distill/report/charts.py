"""The report's pictures, as inline SVG and tables."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import Any

from hf_distill.report.markup import Markup, joined, table, tag
from hf_distill.results import HEADINGS, measure_name

COLOURS = ("#0b6bcb", "#8a8f98", "#c2570c", "#16803c")
MORE_COLOURS = ("#7c3aed", "#be185d")
MODEL_COLOURS = dict(zip(("teacher", "baseline", "student", "int8", "rival"), COLOURS + MORE_COLOURS))
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 500, 290, 56, 16, 12, 44
CLASSES_SHOWN = 15
POINTS_DRAWN = 200

type Series = tuple[str, str, Sequence[tuple[float, float]]]
"""A name, a colour and points."""


def quality_against_latency(models: Sequence[Mapping[str, Any]], measure: str) -> Markup:
    series = [
        (m["name"], MODEL_COLOURS.get(m["key"], MORE_COLOURS[1]), [(m["p50_ms"], 100 * m["metrics"][measure])])
        for m in models
    ]
    return _plot(series, "Latency for one row (ms, log scale)", f"{HEADINGS[measure]} (%)", log_x=True)


def candidates(search: Mapping[str, Any]) -> Markup:
    """Each is numbered as in the table, and the winner is green."""
    points = [(each["p95_ms"], 100 * each["score"]) for each in search["candidates"]]
    series = [
        (each["name"], COLOURS[3 if each["name"] == search["winner"] else 1], [point])
        for each, point in zip(search["candidates"], points)
    ]
    score = f"Validation {measure_name(search['measure'])} (%)"
    return _plot(series, "p95 latency for one row (ms, log scale)", score, log_x=True, numbered=True)


def loss_terms(steps: Sequence[int], terms: Mapping[str, Sequence[float]]) -> Markup:
    size = math.ceil(len(steps) / POINTS_DRAWN)
    series = []
    for (name, values), colour in zip(terms.items(), cycle((COLOURS[0], *COLOURS[2:], *MORE_COLOURS, COLOURS[1]))):
        groups = [(steps[start], values[start : start + size]) for start in range(0, len(steps), size)]
        series.append((name, colour, [(step, sum(group) / len(group)) for step, group in groups if sum(group) > 0]))
    return _plot([each for each in series if each[2]], "Step", "Weighted term (log scale)", log_y=True)


def confusion_matrix(cells: Sequence[Mapping[str, Any]]) -> Markup:
    """With many classes, only those in the commonest confusions get a row and a column; the rest share one."""
    by_confusion = sorted(cells, key=lambda cell: (cell["target"] == cell["predicted"], -cell["rows"]))
    every = list(dict.fromkeys(cell[side] for cell in by_confusion for side in ("target", "predicted")))
    shown: list[str | None] = [*sorted(every[:CLASSES_SHOWN]), *([None] if len(every) > CLASSES_SHOWN else [])]
    counts: Counter[tuple[str | None, str | None]] = Counter()
    for cell in cells:
        target, predicted = (cell[side] if cell[side] in shown else None for side in ("target", "predicted"))
        counts[target, predicted] += cell["rows"]
    worst = max(
        (rows for (target, predicted), rows in counts.items() if target and predicted and target != predicted),
        default=1,
    )

    def square(target: str | None, predicted: str | None) -> Markup:
        rows = counts[target, predicted]
        shade = "#80808026" if target == predicted else f"rgba(220,38,38,{0.7 * min(1, rows / worst):.2f})"
        return tag("td", rows or "", style=f"background:{shade}")

    names = [f"{len(every) - CLASSES_SHOWN} other classes" if name is None else name for name in shown]
    numbers = tag(
        "tr",
        tag("th"),
        *(tag("th", n if each else "…", title=name) for n, (each, name) in enumerate(zip(shown, names), 1)),
    )
    lines = [
        tag(
            "tr",
            tag("th", f"{n}. {name}" if target else name, title=name, class_="name"),
            *(square(target, p) for p in shown),
        )
        for n, (target, name) in enumerate(zip(shown, names), 1)
    ]
    return tag("div", tag("table", numbers, *lines, class_="matrix"), class_="scroll")


def class_changes(classes: Sequence[Mapping[str, Any]], reference: str) -> Markup:
    """The classes that lose most from the reference to the int8 student, and all others behind a fold."""
    ranked = sorted(classes, key=lambda each: each["int8"] - each[reference])
    largest = max(abs(each["int8"] - each[reference]) for each in ranked) or 1

    def listing(chosen: Sequence[Mapping[str, Any]]) -> Markup:
        rows: list[list[object]] = [["Class", "", "Change", reference.capitalize(), "int8", "Rows"]]
        for each in chosen:
            change = each["int8"] - each[reference]
            bar = tag(
                "div", class_="bar loss" if change < 0 else "bar", style=f"width:{140 * abs(change) / largest:.0f}px"
            )
            rows.append(
                [each["name"], bar, f"{100 * change:+.1f}", 100 * each[reference], 100 * each["int8"], each["rows"]]
            )
        return table(rows, text_columns=2)

    rest = ranked[CLASSES_SHOWN:]
    fold = tag("details", tag("summary", f"The other {len(rest)} classes"), listing(rest)) if rest else ""
    return joined([listing(ranked[:CLASSES_SHOWN]), fold])


def _plot(
    series: Sequence[Series],
    x_title: str,
    y_title: str,
    log_x: bool = False,
    log_y: bool = False,
    numbered: bool = False,
) -> Markup:
    points = [point for _, _, each in series for point in each]
    place_x, x_ticks = _axis([x for x, _ in points], log_x, LEFT, WIDTH - RIGHT)
    place_y, y_ticks = _axis([y for _, y in points], log_y, HEIGHT - BOTTOM, TOP)
    parts = [
        tag("text", x_title, x=(LEFT + WIDTH) / 2, y=HEIGHT - 6, text_anchor="middle"),
        tag("text", y_title, transform=f"translate(12 {(HEIGHT - BOTTOM) / 2}) rotate(-90)", text_anchor="middle"),
    ]
    for x in x_ticks:
        parts.append(tag("line", x1=place_x(x), x2=place_x(x), y1=TOP, y2=HEIGHT - BOTTOM))
        parts.append(tag("text", f"{x:g}", x=place_x(x), y=HEIGHT - BOTTOM + 16, text_anchor="middle"))
    for y in y_ticks:
        parts.append(tag("line", x1=LEFT, x2=WIDTH - RIGHT, y1=place_y(y), y2=place_y(y)))
        parts.append(tag("text", f"{y:g}", x=LEFT - 6, y=place_y(y) + 4, text_anchor="end"))
    for number, (name, colour, each) in enumerate(series, 1):
        if numbered:
            parts.append(tag("text", number, x=place_x(each[0][0]) + 9, y=place_y(each[0][1]) + 4))
        if len(each) == 1:
            parts.append(
                tag("circle", tag("title", name), cx=place_x(each[0][0]), cy=place_y(each[0][1]), r=7, fill=colour)
            )
        else:
            path = " ".join(f"{place_x(x):.1f},{place_y(y):.1f}" for x, y in each)
            parts.append(tag("polyline", points=path, stroke=colour, stroke_width=2, fill="none"))
    legend = [tag("span", tag("i", style=f"background:{colour}"), name) for name, colour, _ in series if not numbered]
    picture = tag("svg", *parts, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=f"{y_title} against {x_title}")
    return joined([tag("div", *legend, class_="legend"), picture])


def _axis(values: Sequence[float], log: bool, start: float, end: float) -> tuple[Callable[[float], float], list[float]]:
    """From a value to its place in the picture, and the round values to mark."""
    scale: Callable[[float], float] = math.log10 if log else float
    low, high = scale(min(values)), scale(max(values))
    margin = max((high - low) * 0.08, 0.25)
    low, high = low - margin, high + margin
    if log:
        digits = (1, 2, 5) if high - low < 3 else (1,)
        ticks = [digit * 10.0**power for power in range(math.floor(low), math.ceil(high) + 1) for digit in digits]
    else:
        unit = 10.0 ** math.floor(math.log10((high - low) / 6))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= (high - low) / 6)
        ticks = [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]
    inside = [tick for tick in ticks if low <= scale(tick) <= high]
    return lambda value: start + (end - start) * (scale(value) - low) / (high - low), inside
