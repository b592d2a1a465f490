"""Teach a student German from an English embedder: it reads a sentence, and the teacher its translation.

    python recipes/across_languages.py --data my_pairs

The data has train and test splits with the columns `en` and `de` (Reimers and Gurevych 2020, arXiv:2004.09813).
"""

import argparse

import torch
from datasets import load_dataset
from transformers import AutoTokenizer

from hf_distill import DistillationArguments, DistillationTrainer, Predictor, export_onnx, make_student
from hf_distill.compat import warmup
from hf_distill.hardware import fast_arguments, tuned_process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--data", default="bentrevett/multi30k")
    parser.add_argument("--output_dir", default="runs/across_languages")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--epochs", type=float, default=4)
    flags = parser.parse_args()

    data, tokenizer = load_dataset(flags.data), AutoTokenizer.from_pretrained(flags.teacher)
    args = DistillationArguments(
        flags.output_dir,
        teacher_text_column="en",
        alpha=1.0,
        learning_rate=1e-3,
        num_train_epochs=flags.epochs,
        per_device_train_batch_size=64,
        save_strategy="no",
        report_to="none",
        **warmup(0.1),
        **fast_arguments(),
    )
    trainer = DistillationTrainer(
        make_student(flags.teacher, flags.layers, dropout=0.0),
        args,
        train_dataset=data["train"].map(
            lambda rows: tokenizer(rows["de"], truncation=True), batched=True, keep_in_memory=True
        ),
        processing_class=tokenizer,
        teacher_model=flags.teacher,
    )
    trainer.train()
    trainer.save_model(f"{flags.output_dir}/student")

    student = Predictor.from_pretrained(export_onnx(f"{flags.output_dir}/student", overwrite=True))
    teacher = Predictor.from_pretrained(
        export_onnx(flags.teacher, f"{flags.output_dir}/teacher", overwrite=True), quantized=False
    )
    german, english = (
        torch.tensor(model(list(data["test"][column]))) for model, column in ((student, "de"), (teacher, "en"))
    )
    nearest = (german @ torch.nn.functional.normalize(english).T).argmax(1)
    found = (nearest == torch.arange(len(nearest))).float().mean()
    print(f"The int8 student finds the translation of {found:.1%} of {len(nearest):,} test rows.")


if __name__ == "__main__":
    with tuned_process():
        main()
