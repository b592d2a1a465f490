"""What the benchmarks share. It imports no heavy library, so that a side's memory is its own."""

import multiprocessing
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hf_distill.results import as_text
from hf_distill.texts import Text

TASK_NAME = "text-classification"


@dataclass(frozen=True)
class Sample:
    texts: list[Text]
    labels: list[int]
    """Numbered as the model's outputs are."""


def read_classified(data: str | Path, scratch: Path) -> Any:
    from hf_distill.data.corpus import Named, read_corpus
    from hf_distill.data.sources import find_tables
    from hf_distill.data.table import ReadOptions
    from hf_distill.tasks import TASKS

    return read_corpus(find_tables(data, None, ReadOptions(), "train")[0], TASKS[TASK_NAME], scratch, Named())


def read_samples(data: str, classes: Sequence[str], **rows: int) -> dict[str, Sample]:
    """So many random rows of each named split, read as a run reads them."""
    from hf_distill.data.labels import resolve_classes
    from hf_distill.data.splits import complete_splits

    with TemporaryDirectory() as scratch:
        corpus = read_classified(data, Path(scratch))
        found = resolve_classes(corpus.label_counts(), corpus.class_names, list(classes), None)
        numbers = [found.numbers[label] for label in corpus.spellings]
        splits = complete_splits({name: each.relabelled(numbers.__getitem__) for name, each in corpus.splits.items()})
        chosen = {name: getattr(splits, name).sample(count) for name, count in rows.items()}
        return {name: Sample(each.inputs(), each.labels.tolist()) for name, each in chosen.items()}


def peak_megabytes() -> float:
    """Of this process, on Linux. `getrusage` would count what its parent held when it was started."""
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def in_a_fresh_process[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def show(title: str, rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{title}\n{as_text(rows)}", flush=True)


def machine() -> str:
    import torch
    import transformers

    from hf_distill.hardware import cpu_name, usable_cores

    features = [name for name in ("avx512_bf16", "amx_bf16", "avx512_vnni") if torch.cpu.get_capabilities().get(name)]
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    return f"{usable_cores()} cores of {cpu_name()} ({', '.join(features) or 'no bf16, no VNNI'}){gpu}; {versions}"
