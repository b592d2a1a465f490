"""A vector for each text. Pairs with a score of their similarity are only needed to measure it."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForTextEncoding

from hf_distill import sentences
from hf_distill.calling import call, input_names, position_limit, within_peft
from hf_distill.console import say
from hf_distill.data.columns import find_label, find_texts, first_named, has_fractions
from hf_distill.data.inputs import Columns
from hf_distill.data.rows import Rows
from hf_distill.data.table import Table
from hf_distill.errors import DistillError
from hf_distill.heads import BARE, Head
from hf_distill.losses.logits import NO_LABEL
from hf_distill.losses.registry import Loss
from hf_distill.models import load_model
from hf_distill.serving.decoders.base import Array, Decoder
from hf_distill.tasks.base import Batch, Outputs
from hf_distill.tasks.base.groups import Grouped, is_group, mean_over_members, members, regrouped
from hf_distill.tasks.base.judging import correlations
from hf_distill.tasks.base.reading import Number, Reader, Teacher, present
from hf_distill.tasks.base.scoring import SCORE_NAMES, Scoring, is_number, read_number, without_hidden_labels
from hf_distill.tasks.base.training import Example, label_of, weighted_mean
from hf_distill.texts import parts

EMBEDDING = "sentence_embedding"


class Embeddings(Grouped, Scoring):
    name, pipeline_tag = "embeddings", "sentence-similarity"
    library = "sentence-transformers"
    model_class, head = AutoModel, BARE
    learns_without_labels = takes_any_texts = is_scored_otherwise = True
    soft_losses = ("distance", "similarity", "mse")
    metrics = ("spearman", "pearson")
    edits = ("typos", "case")
    defaults = {"alpha": 1.0}  # noqa: RUF012

    def load(self, source: Any, **options: Any) -> Any:
        if type(source).__name__ == "SentenceTransformer":
            with TemporaryDirectory() as folder:
                source.save(folder, create_model_card=False)
                return sentences.load_head(copy.deepcopy(source[0].auto_model), folder)
        is_half = Head.of(source).name.endswith("EncoderModel")  # `AutoModel` would give T5's a random decoder
        model = load_model(source, AutoModelForTextEncoding if is_half else self.model_class, **options)
        if hasattr(model, sentences.HEAD) or not hasattr(model, "config"):
            return model
        if sentences.stored_modules(model.name_or_path, surely=True):
            sentences.load_head(within_peft(model), model.name_or_path)
            return model
        say(
            f"{model.name_or_path or 'The model'} has no {sentences.MODULES}, so it starts from the mean of its tokens."
        )
        sentences.attach_head(within_peft(model), sentences.SentenceHead(sentences.MEAN))
        return model

    def untrained(self, model: Any) -> list[str]:
        return [name for name in super().untrained(model) if not name.startswith(("pooler.", sentences.HEAD))]

    def rebuild(self, model: Any, config: Any) -> Any:
        layout = getattr(config, sentences.HEAD)
        if config.hidden_size != model.config.hidden_size:  # `adopt` gives it a layer back to the teacher's width
            layout = {**layout, "dense": []}
        return sentences.attach_head(type(model)(config), sentences.SentenceHead(layout))

    def adopt(self, student: Any, teachers: Sequence[Any]) -> None:
        """The teacher's pooling and norm, and a last linear layer if that is needed to reach its width."""
        teacher = next((each for each in teachers if hasattr(each, sentences.HEAD)), None)
        if teacher is None or not hasattr(student, "config"):
            return
        width, wanted = sentences.output_width(teacher), getattr(teacher.config, sentences.HEAD)
        if {sentences.output_width(each) for each in teachers if hasattr(each, sentences.HEAD)} != {width}:
            raise DistillError("The teachers' embeddings have different widths, and cannot be mixed. Use one of them.")
        own = getattr(student, sentences.HEAD, None)
        keeps = (
            own is not None and own.layout["pooling"] == wanted["pooling"] and sentences.output_width(student) == width
        )
        pooled = student.config.hidden_size * len(wanted["pooling"])
        linear = {"in_features": pooled, "out_features": width, "bias": True, "activation_function": sentences.IDENTITY}
        dense = own.layout["dense"] if own and keeps else [] if pooled == width else [linear]
        head = sentences.SentenceHead({**wanted, "dense": dense})
        if own and keeps:
            head.dense = own.dense
        if own is None or own.layout != head.layout:  # one that fits may be wrapped by PEFT
            sentences.attach_head(within_peft(student), head)
        if limit := getattr(teacher.config, "max_seq_length", None):
            student.config.max_seq_length = min(limit, position_limit(student) or limit)

    def save(self, model: Any, weights: dict[str, Tensor], folder: Path, is_checkpoint: bool) -> None:
        own = {name: value for name, value in weights.items() if is_checkpoint or not name.startswith(sentences.HEAD)}
        super().save(model, own, folder, is_checkpoint)
        if hasattr(model, sentences.HEAD):
            sentences.save_head(model, weights, folder)

    def named(self, outputs: Any) -> Any:
        return outputs if EMBEDDING in outputs else {**outputs, EMBEDDING: outputs["logits"]}

    def served(self, model: Any, inputs: Mapping[str, Tensor], settings: Mapping[str, Any]) -> dict[str, Tensor]:
        """With the tokens' states too, which the ONNX back end of sentence-transformers pools by itself."""
        outputs = self.named(call(model, inputs, input_names(model)))
        return {name: outputs[name] for name in ("last_hidden_state", EMBEDDING) if name in outputs}

    def example_call(self, location: str, record: Mapping[str, Any]) -> tuple[str, str]:
        code = f'SentenceTransformer("{location}").encode(["text"])'
        code = f"from sentence_transformers import SentenceTransformer\n\n{code}"
        return code, '"text"'

    def columns_in(self, table: Table, columns: Columns) -> Columns:
        """Any texts can be trained on, while the other splits hold pairs."""
        return columns.in_table(table) if columns.are_in(table) else Columns(find_texts(table, None, None))

    def find_labels(self, tables: Sequence[Table], texts: Sequence[str], named: str | None) -> tuple[str, ...]:
        paired = [table for table in tables if len(self.columns_in(table, Columns(tuple(texts))).texts) == 2]
        return present(find_label(paired or tables, texts, named, SCORE_NAMES, is_number)) if paired or named else ()

    def suits(self, table: Table, labels: Sequence[str]) -> bool:
        return not labels or has_fractions(table, labels[0]) or bool(first_named(labels, ("score", "similarity")))

    def reader(self, table: Table, columns: Columns, labels: Sequence[str], number: Number) -> Reader:
        def example(row: Any, text: Any) -> tuple[Any, Any]:
            texts = tuple(filter(None, parts(text)))
            return texts, read_number(row, labels) if len(texts) == 2 else None

        return example

    def in_teachers_units(self, splits: Mapping[str, Rows], teacher: Teacher | None) -> Mapping[str, Rows]:
        """The highest score stands for a cosine of 1."""
        splits = without_hidden_labels(splits)
        top = max([1.0, *(abs(label) for rows in splits.values() for label in rows.gold() if label is not None)])
        return {name: rows.relabelled(lambda label: label / top) for name, rows in splits.items()}

    def as_scored(self, rows: Sequence[tuple[Any, Any]], decoder: Decoder, processor: Any) -> Iterable[tuple[Any, Any]]:
        """A lone text is scored by its similarity with the next."""
        return (((*texts, after[0])[:2], label) for (texts, label), (after, _) in pairwise([*rows, *rows[:1]]))

    def encode(self, inputs: list[Any], gold: list[Any], decoder: Decoder, processor: Any) -> dict[str, Any]:
        texts = [text for each in inputs for text in each]
        encoded = processor(texts, truncation=True, max_length=decoder.settings["max_length"])
        labels = [float(NO_LABEL if label is None else label) for label in gold]
        return {"labels": labels} | regrouped({"text": texts, **encoded}, list(map(len, inputs)))

    def suits_example(self, example: Example) -> bool:
        return label_of(example) is None or is_group(example) or label_of(example) == NO_LABEL

    def check_example(self, example: Example) -> None:
        if not is_group(example) and isinstance(label := label_of(example), float) and label != NO_LABEL:
            raise DistillError(
                "A similarity labels two texts, and this example is one row of tokens. Tokenize them as a list, "
                "`tokenizer([first, second])`, or drop the labels."
            )

    def check_labels(self, labels: Tensor, model: Any) -> None:
        if labels.ndim != 1 or ((labels != NO_LABEL) & (labels.abs() > 1)).any():
            raise DistillError(
                "The label of a pair of texts is the cosine that their embeddings should have. Divide the scores by "
                f"the highest, use {NO_LABEL} for none, or drop the column and set alpha=1."
            )

    def labelled(self, batch: Batch) -> Tensor:
        return (batch["labels"] != NO_LABEL) & ((members(batch) >= 0).sum(-1) == 2)

    def soft_loss(self, loss: Loss, student: Outputs, teacher: Outputs, batch: Batch, **known: Any) -> Tensor:
        rows = members(batch)
        each = loss(student[EMBEDDING][rows], teacher[EMBEDDING][rows], mask=(rows >= 0) & known["mask"][:, None])
        return mean_over_members(each, rows)

    def hard_loss(self, student: Outputs, batch: Batch, smoothing: float, class_weights: Tensor | None) -> Tensor:
        """The squared error of a pair's cosine (Reimers and Gurevych 2019, arXiv:1908.10084)."""
        vectors = student[EMBEDDING].float()[members(batch)]
        return (torch.cosine_similarity(vectors[:, 0], vectors[:, :2][:, -1]) - batch["labels"]).square()

    def mix(self, outputs: Sequence[Tensor], weights: Sequence[float], temperature: float) -> Tensor:
        """The mean direction, at the mean length."""
        length = weighted_mean([each.norm(dim=-1, keepdim=True) for each in outputs], weights)
        return length * nn.functional.normalize(weighted_mean(outputs, weights), dim=-1)

    def decide(self, decoder: Decoder, outputs: Sequence[Any]) -> list[Any]:
        return [float(pair[0] @ pair[-1] / np.linalg.norm(pair[[0, -1]], axis=1).prod()) for pair in outputs]

    def scores(self, tallies: Array, weights: Array) -> dict[str, float]:
        return correlations(tallies[:, 0], tallies[:, 1], weights)

    def show(self, label: Any, value: Any, decoder: Decoder) -> str:
        return f"{label:.2f}"
