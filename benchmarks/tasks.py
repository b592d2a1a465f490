"""Each task's training beside TextBrewer or sentence-transformers, and its serving beside Optimum.

    python -m benchmarks.tasks subsets

The peers are used as their documentation uses them. It needs the Optimum stack, with the `peers` extra.
"""

import argparse
import os
import runpy
import statistics
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks import tasks_sides as peers
from benchmarks.measuring import machine, show
from hf_distill import Predictor, export_onnx
from hf_distill.console import quiet_libraries
from hf_distill.hardware import tuned_process, usable_cores
from hf_distill.serving.timing import time_calls
from hf_distill.workflows.preparation import Job, prepare
from hf_distill.workflows.run import Run
from hf_distill.workflows.stages import make_trainer
from hf_distill.workflows.starts import build_student

EPOCHS, SERVED, TURNS = 3, 64, 5
# recipe: (training rows, the peer that documents the task)
RECIPES: dict[str, tuple[int, Callable[..., None] | None]] = {
    "entities": (256, peers.textbrewer),
    "question_answering": (32, peers.textbrewer),
    "regression": (256, peers.textbrewer),
    "embeddings": (512, peers.sentence_transformers),
    "reranking": (32, peers.cross_encoder),
    "multi_label": (32, None),
    "masked_lm": (32, None),
    "images": (32, None),
}
# Optimum cannot export the plain CNN of the images' recipe.
IN_PLACE_OF_A_RECIPE = {"images": {"teacher": "google/vit-base-patch16-224", "student_layers": 3}}


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def rate(side: Callable[[list[Any]], object], inputs: list[Any], size: int, calls: int) -> float:
    time.sleep(0.3)  # the other side's threads spin for a while after its last call
    return time_calls(side, inputs, size, calls, seconds=1).texts_per_second


def train(run: Run, job: Job, folder: Path) -> None:
    with tuned_process():
        student = build_student(run, job)
        trainer = make_trainer(job, job.splits.train, student, job.teacher, run.args, "")
        trainer.train()
        trainer.save_model(folder)


def compare(name: str, given: dict[str, Any], folder: Path) -> list[str]:
    """From the loaded teacher to the saved student, and then from the input to the answer."""
    (rows, peer), student = RECIPES[name], folder / "student"
    run = Run(given | {"output_dir": folder, "num_train_epochs": EPOCHS, "eval_strategy": "no", "save_strategy": "no"})
    with run.folder.occupied() as scratch:
        job = prepare(run, scratch)
        job.splits = replace(job.splits, train=job.splits.train.sample(rows))
        if peer:
            theirs = seconds(partial(peer, job, run.settings.student_layers, run.args.train_batch_size, EPOCHS, folder))
            ours = seconds(partial(train, run, job, student))
            training = [peer.__name__, f"{ours:.1f}", f"{theirs / ours:.2f}x"]
        else:  # only its serving is timed, for which it need not have learnt anything
            training, cut = ["-"] * 3, build_student(run, job)
            for part in (cut.model, cut.processor):
                part.save_pretrained(student)
        inputs = job.splits.test.sample(SERVED, characters=20_000).inputs()

    predictor = Predictor.from_pretrained(export_onnx(student), threads=usable_cores())
    inputs = list(predictor.decoder.flattened(inputs))[:SERVED]
    serving = []
    sides = predictor, peers.optimum(student, job.task, folder / "optimum")
    for size, calls in ((1, 20), (len(inputs), 1)):
        turns = [[rate(side, inputs, size, calls) for side in sides] for _ in range(TURNS)]
        first, second = map(statistics.median, zip(*turns))
        serving += [f"{first:.0f}", f"{first / second:.2f}x"]
    return [job.task.name, *training, *serving]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subsets", type=Path, help="What `benchmarks.subsets` wrote.")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    flags = parser.parse_args()

    rows = [["Task", "Peer", "Our training (s)", "Ratio", "One at a time (/s)", "Ratio", "In bulk (/s)", "Ratio"]]
    for name in flags.recipes:
        given = IN_PLACE_OF_A_RECIPE.get(name) or runpy.run_path(f"recipes/{name}.py")["DEFAULTS"]
        with (
            TemporaryDirectory() as folder,
            open(os.devnull, "w") as nowhere,
            redirect_stdout(nowhere),
            redirect_stderr(nowhere),
        ):
            rows.append(compare(name, given | {"data": flags.subsets / name}, Path(folder)))
        print(*rows[-1], flush=True)
    show(f"Each ratio is our speed over the peer's, on {machine()}", rows)


if __name__ == "__main__":
    with quiet_libraries():
        main()
