"""Teach a CNN the space of a text embedder: it sees an image, and the teacher reads its caption.

    python recipes/across_modalities.py --data my_images

The data has train and test splits with `img` and `label`. An image's class is then that of the nearest caption.
"""

import argparse
import runpy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import load_dataset
from torch import nn

from hf_distill import DistillationArguments, DistillationTrainer
from hf_distill.compat import GROUP_BY_LENGTH, warmup
from hf_distill.hardware import fast_arguments, tuned_process

CAPTION = "a photo of a {}"
student = runpy.run_path(str(Path(__file__).with_name("images.py")))["student"]


def collate(examples: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    pixels = torch.from_numpy(np.stack([each["img"].convert("RGB") for each in examples])).permute(0, 3, 1, 2)
    return {"pixel_values": pixels / 127.5 - 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--width", type=int, default=384, help="Of the teacher's embeddings.")
    parser.add_argument("--data", default="uoft-cs/cifar10")
    parser.add_argument("--output_dir", default="runs/across_modalities")
    parser.add_argument("--epochs", type=float, default=10)
    parser.add_argument("--labels_alone", action="store_true", help="Train the same CNN as a classifier, to compare.")
    flags = parser.parse_args()

    data = load_dataset(flags.data)
    captions = [CAPTION.format(name) for name in data["train"].features["label"].names]
    train, network = data["train"].add_column("caption", [captions[each] for each in data["train"]["label"]]), student()
    common = {"learning_rate": 2e-3, "num_train_epochs": flags.epochs, "per_device_train_batch_size": 64}
    common |= {"save_strategy": "no", "report_to": "none", "remove_unused_columns": False, **warmup(0.1)}
    common |= {name: value for name, value in fast_arguments().items() if name not in GROUP_BY_LENGTH}
    network[-1] = nn.Linear(256, len(captions) if flags.labels_alone else flags.width)
    if flags.labels_alone:
        trainer = DistillationTrainer(
            network,
            DistillationArguments(flags.output_dir, task="image-classification", **common),
            lambda rows: collate(rows) | {"labels": torch.tensor([each["label"] for each in rows])},
            train,
            teacher_model=None,
        )
        directions = torch.eye(len(captions))
    else:
        args = DistillationArguments(
            flags.output_dir, task="embeddings", teacher_text_column="caption", alpha=1.0, **common
        )
        trainer = DistillationTrainer(
            network, args, collate, train.remove_columns("label"), teacher_model=flags.teacher
        )
        one_of_each = [train[0] | {"caption": caption} for caption in captions]
        directions = trainer.teacher_outputs(trainer.data_collator(one_of_each))["sentence_embedding"]
    trainer.train()
    trainer.save_model(f"{flags.output_dir}/student")

    with torch.no_grad():
        batches = (collate([{"img": each} for each in rows["img"]])["pixel_values"] for rows in data["test"].iter(256))
        vectors = torch.cat([network.eval()(batch.to(trainer.args.device)) for batch in batches]).float().cpu()
    nearest = (vectors @ nn.functional.normalize(directions.cpu()).T).argmax(1)
    right = (nearest == torch.tensor(list(data["test"]["label"]))).float().mean()
    print(f"Accuracy on {len(nearest):,} test images: {right:.2%}.")


if __name__ == "__main__":
    with tuned_process():
        main()
