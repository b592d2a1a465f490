"""Fine-tuning the two teachers of docs/benchmarks.md that do not come ready-made, with the stock Trainer.

python -m benchmarks.teachers go_emotions data/go_emotions teachers/go_emotions
python -m benchmarks.teachers cifar10 data/cifar10 teachers/cifar10
"""

import argparse
from typing import Any

import datasets
import numpy as np
import torch
import transformers
from PIL import ImageOps

from hf_distill.classes import label_maps
from hf_distill.compat import GROUP_BY_LENGTH, warmup
from hf_distill.hardware import fast_arguments, tuned_process


def go_emotions(rows: Any) -> tuple[Any, Any, Any, dict[str, Any]]:
    name, classes = "sentence-transformers/all-MiniLM-L12-v2", rows.features["labels"].feature.names
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, problem_type="multi_label_classification", **label_maps(classes)
    )
    model.get_input_embeddings().requires_grad_(False)

    def encode(row: dict[str, Any]) -> dict[str, Any]:
        label = [float(number in row["labels"]) for number in range(len(classes))]
        return {**tokenizer(row["text"], truncation=True), "label": label}

    rows = rows.map(encode, remove_columns=rows.column_names)
    return model, tokenizer, rows, {"learning_rate": 3e-4, "num_train_epochs": 3, **GROUP_BY_LENGTH}


def cifar10(rows: Any) -> tuple[Any, Any, Any, dict[str, Any]]:
    name, random = "microsoft/resnet-18", np.random.default_rng(0)
    processor = transformers.AutoImageProcessor.from_pretrained(name, size={"shortest_edge": 64}, crop_pct=1.0)
    model = transformers.AutoModelForImageClassification.from_pretrained(
        name, ignore_mismatched_sizes=True, **label_maps(rows.features["label"].names)
    ).to(memory_format=torch.channels_last)

    def augmented(image: Any) -> Any:
        left, top = random.integers(9, size=2).tolist()
        image = ImageOps.expand(image, 4).crop((left, top, left + 32, top + 32))
        return ImageOps.mirror(image) if random.random() < 0.5 else image

    def encode(batch: dict[str, Any]) -> dict[str, Any]:
        return {**processor(list(map(augmented, batch["img"])), return_tensors="pt"), "labels": batch["label"]}

    settings = {"learning_rate": 5e-4, "num_train_epochs": 5, "remove_unused_columns": False}
    return model, processor, rows.with_transform(encode), settings


def main() -> None:
    teachers = {each.__name__: each for each in (go_emotions, cifar10)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=teachers)
    parser.add_argument("data")
    parser.add_argument("output_dir")
    flags = parser.parse_args()

    transformers.set_seed(42)
    model, processor, rows, settings = teachers[flags.name](
        datasets.Dataset.from_parquet(f"{flags.data}/train.parquet")
    )
    machine = {name: value for name, value in fast_arguments().items() if name not in GROUP_BY_LENGTH}
    args = transformers.TrainingArguments(
        flags.output_dir, per_device_train_batch_size=64, save_strategy="no", **warmup(0.1), **machine, **settings
    )
    trainer = transformers.Trainer(model, args, train_dataset=rows, processing_class=processor)
    with tuned_process():
        trainer.train()
    trainer.model.to(memory_format=torch.contiguous_format)
    trainer.save_model()


if __name__ == "__main__":
    main()
