"""Serving one student: hf_distill beside Optimum and OpenVINO, each at its fastest setting that is accurate here.

    python -m benchmarks.serving --student runs/sst2/student --data data/sst2

Each side lives in a process of its own. They take turns, so that a busy moment of the machine falls on all alike.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stdout
from functools import lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks import serving_sides
from benchmarks.measuring import Sample, machine, peak_megabytes, read_samples, show
from benchmarks.serving_sides import Served
from hf_distill.serving.timing import time_calls
from hf_distill.texts import Text, parts

SHAPES = ((1, 22), (1, 128), (32, 22))
BATCH_SIZES = (1, 8, 32)
ROUNDS, SECONDS_FOR_A_TURN, TOKENS_FOR_A_TURN = 5, 0.4, 6000
SECONDS_TO_SETTLE = 0.2
"""The last side's idle threads spin for a while, and would take a core from the next."""
TEXTS_FOR_CHOOSING = 128
MOST_POINTS_LOST = 1.0
"""Against fp32, for a peer's file to count as accurate. It is twice what we allow ourselves."""

type Side = tuple[str, Path, int]
"""The function of `serving_sides` that loads it, its folder and its threads."""


@lru_cache(maxsize=1)
def load(side: Side) -> Served:
    return getattr(serving_sides, side[0])(*side[1:])


def graph_ms(shape: tuple[int, int], side: Side) -> float:
    ids = np.random.default_rng(0).integers(5, 30, shape)
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    graph = load(side).graph
    return time_calls(
        lambda _: graph(feed), [None], 1, max(25, TOKENS_FOR_A_TURN // ids.size), SECONDS_FOR_A_TURN
    ).p50_ms


def one_text_ms(texts: Sequence[Text], side: Side) -> float:
    classify = load(side).classify
    return time_calls(lambda batch: classify(batch, 1), texts, 1, 100).p50_ms


def file_ms(texts: Sequence[Text], side: Side, batch_size: int | None = None) -> float:
    """A peer gets the batch size that suits it best, and we get our default."""
    size = batch_size or (32 if side[0] == "ours" else _best_batch_size(tuple(texts), side))
    classify = load(side).classify
    start = time.perf_counter()
    classify(texts, size)
    return 1000 * (time.perf_counter() - start)


@lru_cache
def _best_batch_size(texts: Sequence[Text], side: Side) -> int:
    middle = texts[max(0, len(texts) - TEXTS_FOR_CHOOSING) // 2 :][:TEXTS_FOR_CHOOSING]
    return min(BATCH_SIZES, key=lambda size: file_ms(middle, side, size))


def accuracy(sample: Sample, classes: Sequence[str], side: Side) -> float:
    answers = load(side).classify(sample.texts, 1)
    return 100 * statistics.mean(each["label"] == classes[label] for each, label in zip(answers, sample.labels))


def fastest_accurate(kind: str, folders: dict[str, Path], score: Callable[[Side], float], least: float) -> str:
    """By the geometric mean over the shapes. The most accurate, if none is accurate enough."""
    speeds = {
        name: statistics.geometric_mean(graph_ms(shape, (kind, folder, 1)) for shape in SHAPES)
        for name, folder in folders.items()
    }
    print(*(f"{kind}, {name}: {speed:.1f} ms" for name, speed in speeds.items()), sep="\n", file=sys.stderr)
    scores = {}
    for name in sorted(speeds, key=speeds.__getitem__):
        scores[name] = score((kind, folders[name], 1))
        print(f"{kind}, {name}: accuracy {scores[name]:.2f}", file=sys.stderr)
        if scores[name] >= least:
            break
    return max(scores, key=scores.__getitem__)


def compare(
    sides: dict[str, Side], texts: list[Text], shapes: Sequence[tuple[int, int]], score: Callable[[Side], float]
) -> None:
    by_length = sorted(texts, key=lambda text: sum(map(len, parts(text))))
    cases: dict[str, Callable[[Side], float]] = {
        **{f"The graph, {rows}x{tokens}": partial(graph_ms, (rows, tokens)) for rows, tokens in shapes},
        "One text at a time": partial(one_text_ms, texts),
        f"A file of {len(texts):,} texts": partial(file_ms, texts),
        "The same, sorted beforehand": partial(file_ms, by_length),
    }
    rows = [["Milliseconds", *(heading for name in sides for heading in (name, "Ratio"))]]
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {side: stack.enter_context(spawn.Pool(1, _quieten)) for side in sides.values()}

        def take_turns(case: Callable[..., float]) -> list[float]:
            results = []
            for side, process in processes.items():
                time.sleep(SECONDS_TO_SETTLE)
                results.append(process.apply(case, (side,)))
            return results

        for name, case in cases.items():
            times = np.median([take_turns(case) for _ in range(ROUNDS)], axis=0)
            rows.append([name, *(cell for each in times for cell in (f"{each:.2f}", f"{each / times[0]:.2f}x"))])
        memory = [process.apply(peak_megabytes) for process in processes.values()]
        rows.append(["Peak memory (MB)", *(cell for each in memory for cell in (f"{each:.0f}", ""))])
        rows.append(["Validation accuracy", *(cell for each in take_turns(score) for cell in (f"{each:.2f}", ""))])
    show(f"On {next(iter(sides.values()))[2]} thread(s). Each ratio is the side's time over ours.", rows)


def _quieten() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--student", required=True, help="A transformers folder.")
    parser.add_argument("--data", required=True)
    parser.add_argument("--rows", type=int, default=872, help="Validation rows, which are scored and timed.")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--peers", nargs="*", choices=["optimum", "openvino"], default=["optimum", "openvino"])
    flags = parser.parse_args()

    from transformers import AutoConfig

    from hf_distill import Predictor, export_onnx
    from hf_distill.console import quiet_libraries

    names = AutoConfig.from_pretrained(flags.student).id2label
    classes = [names[number] for number in range(len(names))]
    with TemporaryDirectory() as scratch, quiet_libraries():
        root = Path(scratch)
        samples = read_samples(flags.data, classes, train=serving_sides.CALIBRATION_TEXTS, validation=flags.rows)
        held_out = samples["validation"]
        score = partial(accuracy, held_out, classes)
        checked: dict[str, Any] = {"validation_texts": held_out.texts, "validation_labels": held_out.labels}
        chosen = {"hf_distill": ("ours", export_onnx(flags.student, root / "ours", **checked))}
        fp32 = Predictor(root / "ours", quantized=False)
        exact = 100 * float(np.mean(fp32.outputs(held_out.texts).argmax(-1) == held_out.labels))
        shapes = [shape for shape in SHAPES if shape[1] <= fp32.settings["max_length"]]
        print(f"{machine()}\nValidation accuracy in fp32: {exact:.2f}", flush=True)
        preparations = {
            "optimum": partial(serving_sides.prepare_optimum, flags.student, root),
            "openvino": partial(serving_sides.prepare_openvino, flags.student, root, samples["train"].texts),
        }
        for peer in flags.peers:
            with redirect_stdout(sys.stderr):
                folders = preparations[peer]()
            name = fastest_accurate(peer, folders, score, exact - MOST_POINTS_LOST)
            chosen[peer] = (peer, folders[name])
            print(f"{peer}: {name}", flush=True)
        load.cache_clear()
        for threads in flags.threads:
            compare({name: (*side, threads) for name, side in chosen.items()}, held_out.texts, shapes, score)


if __name__ == "__main__":
    main()
