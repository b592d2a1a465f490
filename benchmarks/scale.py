"""How the time and memory of reading, caching and `predict` grow with the number of rows.

    python -m benchmarks.scale --rows 100000 1000000

The model is tiny, so that the figures show our own handling of the rows. Each job runs in a fresh process.
"""

import argparse
import multiprocessing
import random
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from string import ascii_lowercase
from tempfile import TemporaryDirectory

import torch
from transformers import BertConfig, BertForSequenceClassification, BertTokenizerFast

from benchmarks.measuring import TASK_NAME, read_classified
from hf_distill import export_onnx
from hf_distill.arguments import DistillationArguments
from hf_distill.cli import main as command
from hf_distill.console import quiet_libraries
from hf_distill.data.splits import complete_splits
from hf_distill.hardware import added_memory, cpu_name
from hf_distill.results import as_text
from hf_distill.tasks import TASKS
from hf_distill.teachers.cache import CachedTeacher
from hf_distill.teachers.live import LiveTeacher
from hf_distill.teachers.store import RowStore

WORDS = [first + second + "o" for first in ascii_lowercase for second in ascii_lowercase]
TOKENS, BATCH_SIZE = 12, 256


def reading(folder: Path, rows: int) -> None:
    complete_splits(read_classified(folder / f"{rows}.csv", folder).splits)


def caching(folder: Path, rows: int) -> None:
    """Two epochs: one that fills the cache, and one that reads it."""
    args = DistillationArguments(str(folder), use_cpu=True)
    live = LiveTeacher(BertForSequenceClassification.from_pretrained(folder), TASKS[TASK_NAME], args)
    teacher = CachedTeacher(live, str(rows), lambda name: RowStore(folder, name, 10**10, set()), auto=False)
    for _ in range(2):
        torch.manual_seed(0)
        for _ in range(rows // BATCH_SIZE):
            teacher({"input_ids": torch.randint(5, len(WORDS), (BATCH_SIZE, TOKENS))}, frozenset({"logits"}))


def predict(folder: Path, rows: int) -> None:
    command(["predict", str(folder), "--data", f"{folder}/{rows}.csv", "--output", f"{folder}/answers{rows}.csv"])


def measure(job: Callable[[Path, int], None], folder: Path, rows: int) -> tuple[float, float]:
    with quiet_libraries(), added_memory() as peak:
        start = time.perf_counter()
        job(folder, rows)
        seconds = time.perf_counter() - start
    return seconds, peak() / 1e6


def set_up(folder: Path, sizes: list[int]) -> None:
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]))
    BertTokenizerFast.from_pretrained(folder).save_pretrained(folder)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    BertForSequenceClassification(BertConfig(vocab_size=len(WORDS) + 5, **shape)).save_pretrained(folder)
    export_onnx(folder)
    generator = random.Random(0)
    lines = iter(lambda: f"{' '.join(generator.choices(WORDS, k=TOKENS))},{generator.randrange(10)}\n", "")
    for rows in sizes:
        with (folder / f"{rows}.csv").open("w") as file:
            file.write("text,label\n")
            file.writelines(islice(lines, rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs=2, default=[100_000, 1_000_000])
    sizes = parser.parse_args().rows
    table = [["Job", *(f"{unit}, {rows:,} rows" for unit in ("Seconds", "MB added") for rows in sizes), "Time ratio"]]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["hf_distill.deploy.export", "transformers.models.bert.modeling_bert"])
    with TemporaryDirectory() as folder, quiet_libraries(), context.Pool(1, maxtasksperchild=1) as pool:
        set_up(Path(folder), sizes)
        for job in (reading, caching, predict):
            seconds, megabytes = zip(*(pool.apply(measure, (job, Path(folder), rows)) for rows in sizes))
            figures = [*(f"{each:.1f}" for each in seconds), *(f"{each:.0f}" for each in megabytes)]
            table.append([job.__name__, *figures, f"{seconds[1] / seconds[0]:.1f}x"])
    print(as_text(table), cpu_name(), sep="\n")


if __name__ == "__main__":
    main()
