"""Finishing a report, and storing it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hf_distill.atomic import write_text
from hf_distill.hub.card import write_card
from hf_distill.report.page import render
from hf_distill.report.verdict import Report, gate_sentence
from hf_distill.results import as_text, candidate_rows, result_rows
from hf_distill.serving.manifest import read_manifest, write_manifest

FORMAT_VERSION = 1
JSON_FILE, HTML_FILE = "report.json", "report.html"


def weighted_terms(history: Sequence[Mapping[str, Any]], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The logged terms, each as its part of the loss."""
    entries = [entry for entry in history if "loss" in entry]
    if not entries:
        return {"steps": [], "terms": {}}
    weights = {"soft": settings["alpha"], "hard": 1 - settings["alpha"], "hidden": settings["hidden_weight"]}
    weights |= settings["losses"] or {}
    # A term that only a schedule names has its weight in the log.
    weights |= {name.removesuffix("_weight"): 0 for name in entries[0] if name.endswith("_weight")}
    terms = {
        name: [entry.get(f"{name}_weight", weight) * entry.get(f"{name}_loss", 0) for entry in entries]
        for name, weight in weights.items()
    }
    return {
        "steps": [entry["step"] for entry in entries],
        "terms": {name: each for name, each in terms.items() if any(each)},
    }


def write_report(report: Report, folder: Path) -> None:
    write_text(folder / HTML_FILE, render(report))
    write_text(
        folder / JSON_FILE, json.dumps({"format_version": FORMAT_VERSION, **report}, indent=2, ensure_ascii=False)
    )


def record_results(report: Report, student: Path) -> None:
    """The student's record and card get the figures, and none of the texts that the report quotes."""
    manifest = read_manifest(student)
    notes = [report["verdict"], *(note for note in report["notes"] if note not in manifest["notes"])]
    write_manifest(student, manifest | {"results": {"models": report["models"], "notes": notes}})
    write_card(student)


def for_terminal(report: Report) -> str:
    findings = [f"{each['name']}: {each['seen']} {each['try']}" for each in report["findings"]]
    met = [gate_sentence(gate) for gate in report["gates"] if gate["passed"]]
    tried = ["", as_text(candidate_rows(report["search"]))] if report["search"] else []
    return "\n".join(
        [*tried, "", as_text(result_rows(report["models"])), "", report["verdict"], *report["notes"], *findings, *met]
    )
