"""Distilling a chat model into half its layers on fixed data: hf_distill beside TRL's `GKDTrainer`.

    python -m benchmarks.language_models --data subsets/chat

Each side runs in a fresh process, with the same rows, student, batch size, schedule and forward KL. Its time runs from
loading the teacher to the saved student.
"""

import argparse
import os
import time
from collections.abc import Callable
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.measuring import in_a_fresh_process, machine, peak_megabytes, show
from hf_distill import make_student
from hf_distill.compat import warmup
from hf_distill.console import quiet_libraries
from hf_distill.data.token_labels import TOP_K
from hf_distill.hardware import fast_arguments, tuned_process
from hf_distill.losses.chunked import TopTokens
from hf_distill.losses.logits import forward_kl
from hf_distill.workflows.label import label
from hf_distill.workflows.preparation import prepared
from hf_distill.workflows.settings import LabelSettings
from hf_distill.workflows.stages import distil_student
from hf_distill.workflows.starts import build_student

ROWS_SCORED, MAX_LENGTH = 12, 512
SHARED = {"per_device_train_batch_size": 8, "learning_rate": 3e-4, "weight_decay": 0.01, "save_strategy": "no"}


@dataclass(frozen=True)
class Trial:
    teacher: str
    data: Path
    rows: int
    epochs: int
    layers: int

    def split(self, name: str, rows: int) -> Dataset:
        return Dataset.from_parquet(str(self.data / f"{name}.parquet")).take(rows)


def ours(trial: Trial, folder: Path, stored: bool) -> Path:
    """The stages of `distill()` up to the saved student. With `stored`, `label` comes first, and no teacher after."""
    trial.split("train", trial.rows).to_json(train := folder / "chats.jsonl")
    given: dict[str, Any] = {"teacher": trial.teacher}
    if stored:
        train = label(LabelSettings(teacher=trial.teacher, data=str(train), output=str(folder / "labelled.jsonl")))
        given = {"student": trial.teacher}
    held_out = {name: trial.split(name, ROWS_SCORED) for name in ("validation", "test")}
    given |= {"data": {"train": train, **held_out}, "output_dir": folder / "run", "student_layers": trial.layers}
    with prepared(given | SHARED | {"alpha": 1, "num_train_epochs": trial.epochs, "eval_strategy": "no"}) as (run, job):
        run.recall(job.contents())
        run.begin()
        distil_student(run, job, build_student(run, job))
    return run.folder.student


def trl(trial: Trial, folder: Path, tuned: bool) -> Path:
    """`tuned` gives it our speed settings, a teacher in the precision that ours runs in, and no checkpointing."""
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    tokenizer, rows = AutoTokenizer.from_pretrained(trial.teacher), trial.split("train", trial.rows)
    fast = fast_arguments()
    teacher = AutoModelForCausalLM.from_pretrained(trial.teacher, dtype=torch.float32)
    student = make_student(teacher, trial.layers)
    options = {"use_cpu": fast["use_cpu"], "bf16": fast["bf16"]}
    if tuned:
        options = fast | {"gradient_checkpointing": False}
        teacher.to(torch.bfloat16 if fast["bf16"] else torch.float32)
        student.get_input_embeddings().requires_grad_(False)
        rows = rows.add_column(
            "length", [len(tokenizer.apply_chat_template(each)["input_ids"]) for each in rows["messages"]]
        )
    options |= SHARED | warmup(0.1) | {"num_train_epochs": trial.epochs, "max_length": MAX_LENGTH, "report_to": "none"}
    args = GKDConfig(str(folder), lmbda=0.0, beta=0.0, **options)
    with tuned_process() if tuned else nullcontext():
        GKDTrainer(student, teacher, args, train_dataset=rows, processing_class=tokenizer).train()
    student.save_pretrained(folder / "student")
    return folder / "student"


SIDES: dict[str, Callable[[Trial, Path], Path]] = {
    "ours": partial(ours, stored=False),
    "ours-stored": partial(ours, stored=True),
    "trl-docs": partial(trl, tuned=False),
    "trl-tuned": partial(trl, tuned=True),
}


@torch.no_grad()
def divergences(trial: Trial, folder: Path) -> tuple[float, float]:
    """From the teacher, on the validation answers: over the whole vocabulary, and as `label` stores it."""
    tokenizer = AutoTokenizer.from_pretrained(trial.teacher)
    models = [AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32) for each in (folder, trial.teacher)]
    whole, stored = [], []
    for chat in trial.split("validation", ROWS_SCORED)["messages"]:
        start = len(tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True, return_dict=True)["input_ids"])
        ids = tokenizer.apply_chat_template(chat, return_dict=True, return_tensors="pt")["input_ids"]
        student, teacher = (each(ids).logits[0, start - 1 : -1] for each in models)
        top, log_probabilities = TopTokens.of(teacher, TOP_K)
        targets = TopTokens(top, log_probabilities.half().float(), top.shape[:1])
        whole.append(forward_kl(student, teacher, temperature=1.0))
        stored.append(forward_kl(*targets.beside(student, slice(None)), temperature=1.0))
    return torch.cat(whole).mean().item(), torch.cat(stored).mean().item()


def measure(side: str, trial: Trial) -> tuple[float, ...]:
    with TemporaryDirectory() as folder, quiet_libraries(), open(os.devnull, "w") as nowhere:
        with redirect_stdout(nowhere), redirect_stderr(nowhere):
            start = time.perf_counter()
            student = SIDES[side](trial, Path(folder))
            seconds = time.perf_counter() - start
        megabytes = torch.cuda.max_memory_allocated() / 1e6 if torch.cuda.is_available() else peak_megabytes()
        return seconds, megabytes, *divergences(trial, student)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, required=True, help="Parquet files of chats, one for each split.")
    for name, default in (("rows", 64), ("epochs", 3), ("layers", 15)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    flags = vars(parser.parse_args())
    sides = flags.pop("sides")
    trial = Trial(**flags)
    found = {side: in_a_fresh_process(measure, side, trial) for side in sides}
    rows = [
        [side, f"{seconds:.0f}", f"{seconds / found[sides[0]][0]:.2f}x", f"{size:,.0f}", f"{whole:.3f}", f"{top:.3f}"]
        for side, (seconds, size, whole, top) in found.items()
    ]
    show(machine(), [["Side", "Seconds", "Ratio", "Peak MB", "Validation KL", f"By the top {TOP_K}"], *rows])


if __name__ == "__main__":
    main()
