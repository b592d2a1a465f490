"""The table of results, laid out once for the terminal, the report and the model card."""

from collections.abc import Mapping, Sequence
from typing import Any

HEADINGS = {
    "accuracy": "Accuracy",
    "macro_f1": "Macro-F1",
    "micro_f1": "Micro-F1",
    "f1": "F1",
    "precision": "Precision",
    "recall": "Recall",
    "exact_match": "Exact match",
    "spearman": "Spearman",
    "pearson": "Pearson",
    "mrr": "MRR@10",
    "ndcg": "NDCG@10",
    "rmse": "RMSE",
    "perplexity": "Perplexity",
    "bits_per_byte": "Bits per byte",
    "bleu": "BLEU",
    "agreement": "Agreement",
    "calibration_error": "Calibration error",
}
# key: (heading, format, whether the short table has it)
COSTS = {
    "parameters": ("Parameters", ",d", False),
    "size_mb": ("Size (MB)", ".1f", True),
    "peak_memory_mb": ("Peak memory (MB)", ".0f", False),
    "p50_ms": ("p50 (ms)", ".2f", True),
    "p95_ms": ("p95 (ms)", ".2f", True),
    "texts_per_second": ("Texts/s", ",.0f", False),
    "first_token_ms": ("First token (ms)", ".1f", True),
    "tokens_per_second": ("Tokens/s", ",.0f", True),
}
ERRORS = ("rmse", "perplexity", "bits_per_byte")
"""The scores that are no percentages, and better when lower."""
OTHER_TOKENIZER = (
    "The teacher has another tokenizer, so the student learns from the text that it writes, in place of its logits "
    "and of the data's own completions."
)


def result_rows(models: Sequence[Mapping[str, Any]], in_full: bool = False) -> list[list[str]]:
    """The heading row, then one row for each model. Our scores are in percent; a user's metric is left as it is."""
    metrics = [name for name in models[0]["metrics"] if in_full or name != "calibration_error"]
    costs = {
        key: (heading, form)
        for key, (heading, form, in_short) in COSTS.items()
        if key in models[0] and (in_full or in_short)
    }
    rows = [
        ["Model", *(HEADINGS.get(name, name) for name in metrics), *(each for each, _ in costs.values()), "Speed-up"]
    ]
    reference = reference_model(models)
    for model in models:
        scores = [_score(name, model["metrics"][name]) for name in metrics]
        figures = [format(model[key], form) for key, (_, form) in costs.items()]
        rows.append([model["name"], *scores, *figures, f"{reference['p50_ms'] / model['p50_ms']:.1f}x"])
    return rows


def candidate_rows(search: Mapping[str, Any]) -> list[list[str]]:
    """The same for the students that a budget tried."""
    heading = [
        "Candidate",
        "Outcome",
        HEADINGS[search["measure"]],
        "Drop",
        "Margin",
        "p95 (ms)",
        "Size (MB)",
        "Minutes",
    ]
    return [heading] + [
        [
            *(
                each["name"],
                "chosen, " * (each["name"] == search["winner"]) + each["outcome"],
                f"{100 * each['score']:.2f}",
            ),
            *(f"{each[key]:.2f}" for key in ("drop", "margin", "p95_ms")),
            *(f"{each[key]:.1f}" for key in ("size_mb", "minutes")),
        ]
        for each in search["candidates"]
    ]


def reference_model(models: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    """What speed and agreement are measured against: the teacher, or without one the student in PyTorch."""
    return next(model for key in ("teacher", "student") for model in models if model["key"] == key)


def measure_name(metric: str) -> str:
    """In a sentence."""
    return metric if metric in ("accuracy", "agreement") else HEADINGS[metric]


def as_text(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(row[1:], widths[1:]))])
        for row in rows
    )


def _score(name: str, value: float) -> str:
    return f"{value:.4g}" if name in ERRORS else f"{100 * value:.2f}" if name in HEADINGS else f"{value:.4f}"
