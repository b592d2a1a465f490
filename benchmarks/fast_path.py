"""What each of `distill()`'s speed settings gains, added one at a time to the bare trainer.

    python -m benchmarks.fast_path --teacher runs/sst2/teacher --data data/sst2

Each row times one epoch; those with a cache time the second, when it is full.
"""

import argparse
import time
from contextlib import nullcontext
from tempfile import TemporaryDirectory
from typing import Any

from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PrinterCallback

from benchmarks.measuring import machine, read_samples, show
from hf_distill import DistillationArguments, DistillationTrainer, make_student
from hf_distill.classes import class_names
from hf_distill.compat import GROUP_BY_LENGTH
from hf_distill.console import quiet_libraries
from hf_distill.hardware import fast_arguments, tuned_process

PLAIN = {"optim": "adamw_torch", "teacher_cache": "off", "per_device_train_batch_size": 32, "use_cpu": True}
STEPS: dict[str, dict[str, Any]] = {
    "Plain": {},
    "+ fused AdamW": {"optim": "adamw_torch_fused"},
    "+ batches grouped by length": GROUP_BY_LENGTH,
    "+ bf16, if the CPU has it": {"bf16": fast_arguments(use_cpu=True)["bf16"]},
    "+ teacher outputs cached": {"teacher_cache": "on"},
    "+ freed memory kept": {},
}


def examples_per_second(teacher: Any, tokenizer: Any, dataset: Any, options: dict[str, Any]) -> float:
    with TemporaryDirectory() as folder:
        args = DistillationArguments(
            folder, num_train_epochs=1, save_strategy="no", report_to="none", disable_tqdm=True, **options
        )
        student = make_student(teacher, num_layers=3)
        trainer = DistillationTrainer(student, args, None, dataset, None, tokenizer, teacher_model=teacher)
        trainer.remove_callback(PrinterCallback)
        if options["teacher_cache"] == "on":
            trainer.train()
        start = time.perf_counter()
        trainer.train()
        return len(dataset) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", required=True, help="A fine-tuned classifier.")
    parser.add_argument("--data", required=True)
    parser.add_argument("--rows", type=int, default=640)
    flags = parser.parse_args()

    teacher = AutoModelForSequenceClassification.from_pretrained(flags.teacher)
    tokenizer = AutoTokenizer.from_pretrained(flags.teacher)
    train = read_samples(flags.data, class_names(teacher) or [], train=flags.rows)["train"]
    dataset = Dataset.from_dict({**tokenizer(train.texts, truncation=True), "labels": train.labels})

    options, rates = dict(PLAIN), {}
    for name, change in STEPS.items():
        options |= change
        with tuned_process() if "memory" in name else nullcontext():
            rates[name] = examples_per_second(teacher, tokenizer, dataset, options)
    rows = [[name, f"{rate:.1f}", f"{rate / rates['Plain']:.1f}x"] for name, rate in rates.items()]
    show(f"{len(dataset)} rows on {machine()}", [["Setting", "Examples/s", "Ratio"], *rows])


if __name__ == "__main__":
    with quiet_libraries():
        main()
