"""Distil T5 into half its decoder, for English to German. The encoder runs once for a text, so it stays whole.

    accelerate launch recipes/translation.py
    accelerate launch recipes/translation.py --data my_pairs --output_dir runs/mine

T5 is told its task by the start of the prompt. Data of your own has the columns `prompt` and `completion`, and each
prompt starts with `PREFIX`, as does each that you send to the student.
"""

from typing import Any

from datasets import load_dataset

from hf_distill import distill
from hf_distill.cli import errors_as_messages
from hf_distill.workflows.flags import read_flags

DEFAULTS: dict[str, Any] = {"teacher": "google-t5/t5-small", "student_layers": 3, "output_dir": "runs/translation"}
PREFIX = "translate English to German: "


def as_exchange(row: dict[str, str]) -> dict[str, str]:
    return {"prompt": PREFIX + row["en"], "completion": row["de"]}


if __name__ == "__main__":
    with errors_as_messages():
        settings = DEFAULTS | read_flags(description=__doc__)
        if "data" not in settings:
            settings["data"] = load_dataset("bentrevett/multi30k").map(as_exchange, remove_columns=["en", "de"])
        distill(**settings)
