"""The table of results, laid out once for the terminal and for the model card."""

from collections.abc import Mapping, Sequence
from typing import Any

HEADINGS = {"accuracy": "Accuracy", "macro_f1": "Macro-F1", "agreement": "Agreement"}


def result_rows(models: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """The heading row, then one row for each model. Our scores are in percent; a user's metric is left as it is."""
    metrics = list(dict.fromkeys(name for model in models for name in model["metrics"]))
    rows = [["Model", *(HEADINGS.get(name, name) for name in metrics), "Size (MB)", "Latency (ms)", "Speed-up"]]
    for model in models:
        scores = [_score(name, model["metrics"].get(name)) for name in metrics]
        speed_up = models[0]["latency_ms"] / model["latency_ms"]
        rows.append(
            [model["name"], *scores, f"{model['size_mb']:.1f}", f"{model['latency_ms']:.2f}", f"{speed_up:.1f}x"]
        )
    return rows


def as_text(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(row[1:], widths[1:]))])
        for row in rows
    )


def _score(name: str, value: float | None) -> str:
    if value is None:
        return "-"
    return f"{100 * value:.2f}" if name in HEADINGS else f"{value:.4f}"
