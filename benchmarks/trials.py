"""Named trainings over several seeds, kept in a file so that they can be stopped and taken up again."""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks.measuring import machine, show


def trial_parser(description: str | None, names: Iterable[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    for name in ("teacher", "data", "output_dir"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--trials", nargs="+", default=list(names))
    return parser


def run_trials(flags: argparse.Namespace, score: Callable[[str, int], float], metric: str, suffix: str = "") -> None:
    record = Path(flags.output_dir, "trials.json")
    results: dict[str, dict[str, float]] = json.loads(record.read_bytes()) if record.exists() else {}
    for seed, name in ((seed, name) for seed in flags.seeds for name in flags.trials):
        if str(seed) not in (scores := results.setdefault(name + suffix, {})):
            start = time.perf_counter()
            scores[str(seed)] = score(name, seed)
            record.write_text(json.dumps(results))
            print(f"{name}, seed {seed}: {scores[str(seed)]:.2f} in {time.perf_counter() - start:.0f} s", flush=True)
    rows = [
        [name, f"{statistics.mean(scores.values()):.2f}", ", ".join(f"{each:.1f}" for each in scores.values())]
        for name, scores in results.items()
    ]
    show(f"Validation {metric} on {machine()}", [["Trial", "Mean", "Seeds"], *rows])
