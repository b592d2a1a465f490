"""Storing a comparison: in `report.json`, and in the student's own record and card."""

import json
from pathlib import Path
from typing import Any

from hf_distill.hub.card import write_card
from hf_distill.serving.manifest import read_manifest, write_manifest

FORMAT_VERSION = 1


def write_results(results: dict[str, Any], student: Path, report_path: Path, history: list[dict[str, Any]]) -> None:
    manifest = read_manifest(student)
    write_manifest(student, manifest | {"results": results})
    write_card(student)
    notes = [*results["notes"], *manifest["notes"]]
    report = {"format_version": FORMAT_VERSION, **results, "notes": notes, "history": history}
    report_path.write_text(json.dumps(report, indent=2, ensure_ascii=False), encoding="utf-8")
