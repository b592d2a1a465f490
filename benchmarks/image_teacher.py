"""Fine-tuning ResNet-18 on CIFAR-10 with the stock Trainer, as the teacher of docs/benchmarks.md.

python -m benchmarks.image_teacher data/cifar10 teachers/cifar10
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("output_dir")
    flags = parser.parse_args()

    transformers.set_seed(42)
    model, processor, rows, settings = cifar10(datasets.Dataset.from_parquet(f"{flags.data}/train.parquet"))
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
