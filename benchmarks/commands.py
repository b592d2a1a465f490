"""The time and peak memory of every command, as a user types it, for any teacher and data.

    python -m benchmarks.commands --teacher FacebookAI/roberta-base --data mrpc.csv --output_dir runs/mrpc

The run is a short one, and leaves a teacher and a student that the other two benchmarks can take.
"""

import argparse
import csv
import os
import subprocess
import sys
import time
from itertools import cycle, islice
from pathlib import Path

from benchmarks.measuring import machine, show
from hf_distill.data.columns import find_texts
from hf_distill.data.readers import read_table
from hf_distill.data.table import ReadOptions


def measure(*words: object) -> list[str]:
    """Seconds and megabytes. This process is still small, so what its child inherits does not show."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "hf_distill", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(command)}")
    return [f"{time.perf_counter() - start:.2f}", f"{usage.ru_maxrss / 1000:.0f}"]


def repeated(source: Path, target: Path, rows: int) -> Path:
    table = read_table(source, ReadOptions())
    columns = find_texts(table, None, None)
    with target.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(islice(cycle(table.rows), rows))
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", required=True)
    parser.add_argument("--data", type=Path, required=True, help="A CSV file of texts and labels.")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--file_rows", type=int, default=5000, help="Rows of the large file that `predict` reads.")
    flags = parser.parse_args()

    folder, short = flags.output_dir, ["--teacher_epochs", 1, "--num_train_epochs", 3, "--no_baseline"]
    folder.mkdir(parents=True)
    student = folder / "student"
    small, large = (repeated(flags.data, folder / f"{rows}.csv", rows) for rows in (1, flags.file_rows))
    sample = repeated(flags.data, folder / "sample.csv", 32)
    commands: dict[str, list[object]] = {
        "--help": ["--help"],
        "run --help": ["run", "--help"],
        "run": ["run", "--teacher", flags.teacher, "--student_layers", 3, "--data", flags.data, *short],
        "export": ["export", student, "--output_dir", folder / "exported"],
        "predict, 1 row": ["predict", student, "--data", small],
        f"predict, {flags.file_rows:,} rows": ["predict", student, "--data", large],
        "bench": ["bench", student, "--data", sample, "--files", "int8", "--batch_sizes", 1],
        "report, 32 rows": ["report", "--student", student, "--data", sample, "--output_dir", folder / "report"],
    }
    commands["run"] += ["--output_dir", folder]
    rows = [["Command", "Seconds", "Peak MB"]]
    for name, words in commands.items():
        if name.startswith("report"):
            words += ["--teacher", folder / "teacher" if (folder / "teacher").exists() else flags.teacher]
        rows.append([name, *measure(*words)])
    show(machine(), rows)


if __name__ == "__main__":
    main()
