"""Training a teacher into three layers: hf_distill beside the textbook loop and TextBrewer, on a CPU or with CUDA.

    python -m benchmarks.training --teacher runs/sst2/teacher --data data/sst2

Each side runs in a fresh process on the same rows. Its time runs from loading the teacher to the trained student.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoConfig, AutoTokenizer, set_seed

from benchmarks.measuring import TASK_NAME, machine, peak_megabytes, read_samples, show
from benchmarks.training_sides import BATCH_SIZE, LAYERS, Trial, fast_dtype, ours, textbook, textbrewer
from hf_distill.calling import autocast
from hf_distill.console import quiet_libraries
from hf_distill.hardware import best_device
from hf_distill.inference import TorchPredictor
from hf_distill.tasks import TASKS

HIDDEN_WEIGHT, HIDDEN_PAIRS = 12.0, [(1, 4), (2, 8), (3, 12)]
SIDES: dict[str, Callable[[Trial, Path], Any]] = {
    "ours": ours,
    "textbook": textbook,
    "textbrewer-readme": partial(textbrewer, tuned=False, matches={(0, 0): 1, (2, 8): 1}),
    "textbrewer-best": partial(textbrewer, tuned=True, matches={}),
    "textbrewer-lean": partial(textbrewer, tuned=True, matches={}, lean=True),
    "ours-hidden": partial(ours, layer_map=HIDDEN_PAIRS, hidden_weight=HIDDEN_WEIGHT),
    "textbrewer-hidden": partial(textbrewer, tuned=True, matches=dict.fromkeys(HIDDEN_PAIRS, HIDDEN_WEIGHT / LAYERS)),
}
SLOW = ("textbook", "textbrewer-readme")
"""Their epochs all cost the same, so fewer may be run."""
LEARNING_RATES, EPOCHS_TRIED = (5e-5, 1e-4, 3e-4), (1, 2, 5)


@dataclass(frozen=True)
class Outcome:
    trial: Trial
    seconds: float
    epoch_seconds: float
    """The median of those after the first, which fills any cache."""
    accuracy: float
    megabytes: float

    def seconds_for(self, epochs: int) -> float:
        return self.seconds + (epochs - self.trial.epochs) * self.epoch_seconds


def measure(side: str, trial: Trial) -> Outcome:
    steps, marks = itertools.count(1), dict[int, float]()

    def mark(*_: Any) -> None:
        if (step := next(steps)) == 1 or step % trial.steps_per_epoch == 0:
            marks[step] = _now()

    set_seed(42)
    register_optimizer_step_post_hook(mark)
    with TemporaryDirectory() as folder, quiet_libraries(), open(os.devnull, "w") as nowhere:
        with redirect_stdout(nowhere), redirect_stderr(nowhere):
            start = _now()
            student = SIDES[side](trial, Path(folder))
            seconds = _now() - start
        megabytes = torch.cuda.max_memory_allocated() / 1e6 if torch.cuda.is_available() else peak_megabytes()
        predictor = TorchPredictor(
            TASKS[TASK_NAME], student.to(best_device()), AutoTokenizer.from_pretrained(trial.teacher)
        )
        with autocast(best_device(), fast_dtype()):
            answers = predictor.outputs(trial.validation.texts).argmax(-1)
    rates = [(marks[end] - marks[begin]) / (end - begin) for begin, end in itertools.pairwise(marks)]
    epoch_seconds = statistics.median(rates[1:] or rates) * trial.steps_per_epoch
    return Outcome(trial, seconds, epoch_seconds, 100 * float(np.mean(answers == trial.validation.labels)), megabytes)


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def compare(outcomes: dict[str, Outcome], epochs: int) -> None:
    rows = [["Side", "Epochs run", "Accuracy", "Peak MB", "Epoch (s)", "Ratio", f"{epochs} epochs (s)", "Ratio"]]
    for side, each in outcomes.items():
        base = outcomes.get("ours-hidden" if side.endswith("hidden") else "ours", each)
        epoch, whole = each.epoch_seconds, each.seconds_for(epochs)
        times = [f"{epoch:.1f}", f"{epoch / base.epoch_seconds:.2f}x", f"{whole:.0f}", f"{whole / base.seconds:.2f}x"]
        rows.append([side, str(each.trial.epochs), f"{each.accuracy:.2f}", f"{each.megabytes:.0f}", *times])
    show("Each ratio is the side's time over ours. Accuracy is on validation data.", rows)


def share_of_the_machine(outcome: Outcome) -> None:
    """The FLOPs are counted for BERT's layers."""
    config, texts = AutoConfig.from_pretrained(outcome.trial.teacher), outcome.trial.train.texts
    lengths = np.array(
        list(map(len, AutoTokenizer.from_pretrained(outcome.trial.teacher)(texts, truncation=True)["input_ids"]))
    )
    width, inner = config.hidden_size, config.intermediate_size
    # A multiplication and an addition for each weight and token, once forward and twice backward.
    whole_layer = 6 * lengths.sum() * (4 * width**2 + 2 * width * inner) + 12 * np.square(lengths).sum() * width
    skipped = 6 * (lengths - 1).sum() * (2 * width**2 + 2 * width * inner)

    tokens, calls = 4 * BATCH_SIZE * (8 if best_device().type == "cpu" else 128), 20
    left, right = (torch.randn(rows, width).to(best_device(), fast_dtype()) for rows in (tokens, inner))
    rate = 0.0
    for _ in range(5):
        start = _now()
        for _ in range(calls):
            left @ right.T
        rate = max(rate, calls * 2 * tokens * width * inner / (_now() - start))
    plain, done = (
        100 * flops / rate / outcome.epoch_seconds for flops in (LAYERS * whole_layer, LAYERS * whole_layer - skipped)
    )
    print(f"\nThe machine multiplies at {rate / 1e9:.0f} GFLOPS. Our cached epoch reaches {plain:.0f}% of that by the")
    print(f"student's FLOPs, and {done:.0f}% without those that a first-token last layer skips.")


def race(run: Callable[[str, Trial], Outcome], trial: Trial, known: dict[str, Outcome]) -> None:
    """Each side gets the same search: a learning rate by three epochs, then other numbers of epochs at that rate."""
    tried: dict[str, list[Outcome]] = {}
    for side in ("ours", "textbrewer-best"):
        by_rate = [run(side, replace(trial, epochs=3, learning_rate=rate)) for rate in LEARNING_RATES]
        best = max(by_rate, key=lambda each: each.accuracy).trial
        tried[side] = by_rate + [run(side, replace(best, epochs=epochs)) for epochs in EPOCHS_TRIED]
        tried[side] += [known[side]] if side in known else []
    target = max(each.accuracy for each in tried["textbrewer-best"])
    first = {
        side: min((each.seconds for each in outcomes if each.accuracy >= target), default=float("inf"))
        for side, outcomes in tried.items()
    }
    rows = [
        [
            side,
            str(each.trial.learning_rate or "default"),
            str(each.trial.epochs),
            f"{each.accuracy:.2f}",
            f"{each.seconds:.0f}",
        ]
        for side, outcomes in tried.items()
        for each in outcomes
    ]
    show("To the same accuracy", [["Side", "Learning rate", "Epochs", "Accuracy", "Seconds"], *rows])
    theirs, our = first["textbrewer-best"], first["ours"]
    print(f"TextBrewer's best, {target:.2f}, takes it {theirs:.0f} s and us {our:.0f} s: {theirs / our:.2f}x.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", required=True, help="A fine-tuned classifier.")
    parser.add_argument("--data", required=True)
    parser.add_argument("--rows", type=int, default=2048)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--slow_epochs", type=int, default=1, help=f"Epochs run by {' and '.join(SLOW)}.")
    parser.add_argument("--sides", nargs="*", choices=SIDES, default=list(SIDES))
    parser.add_argument("--race", action="store_true", help="Also tune both sides, and time them to one accuracy.")
    flags = parser.parse_args()
    if flags.rows <= BATCH_SIZE:
        parser.error(f"an epoch needs two steps to be timed: give over {BATCH_SIZE} rows")

    names = AutoConfig.from_pretrained(flags.teacher).id2label
    samples = read_samples(flags.data, [names[n] for n in range(len(names))], train=flags.rows, validation=2000)
    trial = Trial(flags.teacher, samples["train"], samples["validation"], flags.epochs)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.training_sides", "transformers.models.bert.modeling_bert"])

    def run(side: str, trial: Trial) -> Outcome:
        with ProcessPoolExecutor(1, context) as process:
            outcome = process.submit(measure, side, trial).result()
        print(f"{side}: {trial.epochs} epoch(s), {outcome.seconds:.0f} s, {outcome.accuracy:.2f}", file=sys.stderr)
        return outcome

    print(f"{len(trial.train.texts):,} rows on {machine()}", flush=True)
    slow = replace(trial, epochs=flags.slow_epochs)
    outcomes = {side: run(side, slow if side in SLOW else trial) for side in flags.sides}
    compare(outcomes, flags.epochs)
    if "ours" in outcomes and AutoConfig.from_pretrained(flags.teacher).model_type in ("bert", "roberta"):
        share_of_the_machine(outcomes["ours"])
    if flags.race:
        race(run, trial, outcomes)


if __name__ == "__main__":
    with quiet_libraries():
        main()
