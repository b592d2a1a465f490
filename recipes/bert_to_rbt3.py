"""Distil Chinese BERT into the three layers of RBT3, to sort news headlines into ten classes.

accelerate launch recipes/bert_to_rbt3.py
accelerate launch recipes/bert_to_rbt3.py --data my_news.csv --temperature 2 --output_dir runs/mine
"""

from pathlib import Path
from typing import Any

from hf_distill import distill
from hf_distill.cli import errors_as_messages
from hf_distill.models import can_download
from hf_distill.workflows.flags import read_flags

DEFAULTS: dict[str, Any] = {
    "teacher": "google-bert/bert-base-chinese",
    "teacher_epochs": 3,  # fewer than a small data set gets by default, to keep the demo short
    "temperature": 4.0,
    "alpha": 0.7,
    "hidden_weight": 0.5,
    "output_dir": "runs/bert_to_rbt3",
}
STUDENT = "hfl/rbt3"
HEADLINES = Path(__file__).parent / "data" / "headlines_zh.csv"


def main() -> None:
    settings = DEFAULTS | read_flags(description=__doc__)
    notes = list(settings.pop("notes", None) or [])
    if "data" not in settings:
        settings["data"] = HEADLINES
        notes.append(
            "The data is 1,000 model-written, model-labelled headlines: these scores are a demonstration only."
        )
    if "student" not in settings and "student_layers" not in settings:
        if can_download(STUDENT):
            settings["student"] = STUDENT
        else:
            settings["student_layers"] = 3
            notes.append(f"{STUDENT} could not be downloaded, so the student is three layers cut from the teacher.")
    distill(**settings, notes=notes)


if __name__ == "__main__":
    with errors_as_messages():
        main()
