"""The contenders of the training benchmark. Each goes from a teacher's folder and raw texts to a trained student."""

import csv
import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from torch.utils.data import DataLoader
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    get_linear_schedule_with_warmup,
)

from benchmarks.measuring import Sample
from hf_distill import make_student
from hf_distill.calling import autocast, without_cudnn_attention
from hf_distill.data.sampler import SimilarLengthSampler
from hf_distill.hardware import best_device, fast_arguments, tuned_process
from hf_distill.texts import parts
from hf_distill.workflows.preparation import prepare
from hf_distill.workflows.run import Run
from hf_distill.workflows.stages import distil_student
from hf_distill.workflows.starts import build_student

LAYERS, BATCH_SIZE, TEMPERATURE, ALPHA, PEER_LEARNING_RATE = 3, 32, 4.0, 0.7, 1e-4


@dataclass(frozen=True)
class Trial:
    teacher: str
    train: Sample
    validation: Sample
    epochs: int
    learning_rate: float | None = None
    """Default: the side's own."""

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.train.texts) / BATCH_SIZE)


def fast_dtype() -> torch.dtype:
    return torch.bfloat16 if fast_arguments()["bf16"] else torch.float32


def ours(trial: Trial, folder: Path, **options: Any) -> Any:
    """The stages of `distill()` up to the saved student. As for the peers, no epoch is evaluated or saved."""
    classes = AutoConfig.from_pretrained(trial.teacher).id2label
    (folder / "data").mkdir()
    for split, sample in (("train", trial.train), ("test", trial.validation), ("validation", trial.validation)):
        with (folder / "data" / f"{split}.csv").open("w", newline="", encoding="utf-8") as file:
            header = [*("text", "text_pair")[: len(parts(sample.texts[0]))], "label"]
            rows = [[*parts(text), classes[label]] for text, label in zip(sample.texts, sample.labels)]
            csv.writer(file).writerows([header, *rows])
    given = {"teacher": trial.teacher, "data": folder / "data", "output_dir": folder / "run", "student_layers": LAYERS}
    given |= {"num_train_epochs": trial.epochs, "eval_strategy": "no", "save_strategy": "no", **options}
    with tuned_process():
        run = Run(given | ({"learning_rate": trial.learning_rate} if trial.learning_rate else {}))
        with run.folder.occupied() as scratch:
            job = prepare(run, scratch)
            run.recall(job.contents())
            run.begin()
            distil_student(run, job, build_student(run, job))
    return AutoModelForSequenceClassification.from_pretrained(run.folder.student)


@dataclass
class Peer:
    """The same cut student, schedule and clipping as ours, with the teacher's dropout."""

    trial: Trial
    tuned: bool = False
    """Length groups, bf16 and fused AdamW. On a GPU every side has the autocast."""
    lean: bool = False
    """Our own choices too: no dropout, and frozen embeddings."""

    def __post_init__(self) -> None:
        trial, self.device = self.trial, best_device()
        self.dtype = fast_dtype() if self.tuned or self.device.type != "cpu" else torch.float32
        self.teacher = AutoModelForSequenceClassification.from_pretrained(trial.teacher).eval()
        self.student = make_student(self.teacher, LAYERS, dropout=0.0 if self.lean else None).train().to(self.device)
        self.student.base_model.embeddings.requires_grad_(not self.lean)
        self.teacher.to(self.device)

        tokenizer = AutoTokenizer.from_pretrained(trial.teacher)
        encoded = tokenizer(trial.train.texts, truncation=True)
        rows = [dict(zip((*encoded, "labels"), row)) for row in zip(*encoded.values(), trial.train.labels)]
        epochs = iter(range(trial.epochs + 1))
        groups = SimilarLengthSampler(list(map(len, encoded["input_ids"])), BATCH_SIZE, 0, lambda: next(epochs))
        order: dict[str, Any] = {"sampler": groups} if self.tuned else {"shuffle": True}
        pad = DataCollatorWithPadding(tokenizer)
        self.loader: Any = DataLoader(rows, BATCH_SIZE, collate_fn=lambda batch: dict(pad(batch)), **order)  # type: ignore[arg-type]

        learned = [each for each in self.student.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(learned, trial.learning_rate or PEER_LEARNING_RATE, fused=self.tuned or None)
        steps = trial.epochs * trial.steps_per_epoch
        self.schedule = {"num_warmup_steps": steps // 10, "num_training_steps": steps}


def textbook(trial: Trial, folder: Path) -> Any:
    peer = Peer(trial)
    scheduler = get_linear_schedule_with_warmup(peer.optimizer, **peer.schedule)
    for _ in range(trial.epochs):
        for on_host in peer.loader:
            batch = {name: value.to(peer.device) for name, value in on_host.items()}
            with autocast(peer.device, peer.dtype):
                with torch.no_grad():
                    target = peer.teacher(**batch).logits
                outputs = peer.student(**batch)
            softened = [(logits.float() / TEMPERATURE).log_softmax(-1) for logits in (outputs.logits, target)]
            soft = functional.kl_div(softened[0], softened[1], reduction="batchmean", log_target=True) * TEMPERATURE**2
            (ALPHA * soft + (1 - ALPHA) * outputs.loss).backward()
            torch.nn.utils.clip_grad_norm_(peer.student.parameters(), 1.0)
            peer.optimizer.step()
            scheduler.step()
            peer.optimizer.zero_grad()
    return peer.student


def textbrewer(
    trial: Trial, folder: Path, tuned: bool, matches: Mapping[tuple[int, int], float], lean: bool = False
) -> Any:
    """`matches` weighs pairs of hidden states. Only without them can it cache, in its `BasicDistiller`."""
    import textbrewer as library

    with tuned_process() if lean else without_cudnn_attention() if tuned else nullcontext():
        peer = Peer(trial, tuned, lean)
        for model in (peer.teacher, peer.student):  # its own mixed precision needs Apex
            model.forward = autocast(peer.device, peer.dtype)(model.forward)
        hidden = [
            {"layer_S": student, "layer_T": teacher, "feature": "hidden", "loss": "hidden_mse", "weight": weight}
            for (student, teacher), weight in matches.items()
        ]
        cached = tuned and not hidden
        loss = library.DistillationConfig(
            temperature=TEMPERATURE,
            kd_loss_weight=ALPHA * TEMPERATURE**2,  # it leaves T² to the user
            hard_label_weight=1 - ALPHA,
            intermediate_matches=hidden,
            is_caching_logits=cached,
        )
        run = library.TrainingConfig(output_dir=str(folder), device=peer.device, ckpt_epoch_frequency=trial.epochs)
        kind = library.BasicDistiller if cached else library.GeneralDistiller
        distiller = kind(run, loss, peer.teacher, peer.student, _adaptor, _adaptor)
        with distiller:
            distiller.train(
                peer.optimizer,
                peer.loader,
                num_epochs=trial.epochs,
                scheduler_class=get_linear_schedule_with_warmup,
                scheduler_args=peer.schedule,
                max_grad_norm=1.0,
                output_hidden_states=bool(hidden),
            )
    del peer.student.forward
    return peer.student


def _adaptor(batch: dict[str, Any], outputs: Any) -> dict[str, Any]:
    named = {"logits": outputs.logits.float(), "losses": outputs.loss, "inputs_mask": batch["attention_mask"]}
    return named | {"hidden": outputs.hidden_states or []}
