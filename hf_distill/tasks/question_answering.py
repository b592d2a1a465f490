"""The span of a context that answers a question. A gold label has each accepted answer's start and text, or none."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForQuestionAnswering

from hf_distill.calling import on_device
from hf_distill.data.cells import has_no_label, unpacked
from hf_distill.data.columns import first_named, named_column
from hf_distill.data.inputs import Columns
from hf_distill.data.table import Row, Table
from hf_distill.errors import DistillError
from hf_distill.losses.logits import IMPOSSIBLE, NO_LABEL, cross_entropy
from hf_distill.losses.registry import Loss
from hf_distill.serving.decoders.answers import null_lead
from hf_distill.serving.decoders.base import Array, Decoder
from hf_distill.serving.windows import first_tokens, last_tokens
from hf_distill.tasks.base import Batch, Outputs, Task, real_tokens
from hf_distill.tasks.base.groups import is_group
from hf_distill.tasks.base.judging import NOTHING
from hf_distill.tasks.base.reading import Number, Reader, present, window_columns
from hf_distill.tasks.base.training import Example, label_of
from hf_distill.texts import UNSPACED


class QuestionAnswering(Task):
    name = pipeline_tag = exported_as = "question-answering"
    model_class, head = AutoModelForQuestionAnswering, "QuestionAnswering"
    usual_length = 384
    label_names = telling_keys = ("start_positions", "end_positions")
    outputs_by_token = has_confidence = True
    soft_losses = ("kl", "reverse_kl", "jsd", "dkd")
    main_metric, metrics = "f1", ("f1", "exact_match")
    identity, edited = slice(1, 2), slice(1)
    edits = ("typos", "case")
    defaults = {"per_device_train_batch_size": 8}  # noqa: RUF012

    def named(self, outputs: Any) -> Any:
        """A bare tensor has the start and the end on its last axis, as has a pair of tensors by now."""
        if self.output_names[0] in outputs:
            return outputs
        return {**outputs, **dict(zip(self.output_names, outputs["logits"].unbind(-1)))}

    def example_call(self, location: str, record: Mapping[str, Any]) -> tuple[str, str]:
        kind = self.model_class.__name__
        code = f'from transformers import {kind}\n\n{kind}.from_pretrained("{location}")'
        return code, '{"question": "Who?", "context": "text"}'

    def find_labels(self, tables: Sequence[Table], texts: Sequence[str], named: str | None) -> tuple[str, ...]:
        widest = max(tables, key=lambda table: len(table.columns))
        return present(
            named_column(widest, named, "label_column") if named else first_named(widest.columns, ("answers", "answer"))
        )

    def suits(self, table: Table, labels: Sequence[str]) -> bool:
        return True

    def reader(self, table: Table, columns: Columns, labels: Sequence[str], number: Number) -> Reader:
        starts = first_named(table.columns, ("answerstart", "start"))

        def example(row: Row, texts: Any) -> tuple[Any, Any]:
            if not labels or has_no_label(cell := row.get(labels[0])):
                return texts, None
            is_text = isinstance(cell, str) and cell.strip() in texts[1] and cell.strip() != "[]"
            answers = _listed(cell if is_text else unpacked(cell), row.get(starts or ""))
            return texts, tuple(
                _located(str(text).strip(), start, texts[1]) for text, start in answers if str(text).strip()
            )

        return example

    def encode(self, inputs: list[Any], gold: list[Any], decoder: Any, processor: Any) -> dict[str, Any]:
        """A window without the whole answer points at its first token, as does one of a question that has none."""
        rows = []
        for texts, answers, (windows, tokens) in zip(inputs, gold, decoder.windows(inputs)):
            span = np.array([(start, start + len(text)) for start, text in (answers or ())[:1]] or [(0, 0)])
            first, last = int(first_tokens(span, tokens)[0]), int(last_tokens(span, tokens)[0])
            for window in windows:
                shift = window.body.start - window.part.start
                inside = answers and window.part.start <= first <= last < window.part.stop
                positions = (first + shift, last + shift) if inside else (NO_LABEL,) * 2 if answers is None else (0, 0)
                rows.append(window_columns(window, texts, decoder) | dict(zip(self.label_names, positions)))
        return {name: [row[name] for row in rows] for name in rows[0]}

    def suits_example(self, example: Example) -> bool:
        return label_of(example) is None and not is_group(example)

    def collator(self, processor: Any) -> Any:
        if processor.padding_side != "right":
            raise DistillError("Padding on the left would move the answers' positions. Set padding_side='right'.")
        return super().collator(processor)

    def check_labels(self, labels: Tensor, model: Any) -> None:
        if labels.is_floating_point() or ((labels < 0) & (labels != NO_LABEL)).any():
            raise DistillError(
                f"An answer's positions count tokens from 0. Use 0 for no answer, and {NO_LABEL} for no label."
            )

    def labels(self, batch: Batch) -> Tensor:
        """As in transformers, an answer that was cut off has no label."""
        positions, real = torch.stack([batch[name].view(-1) for name in self.label_names], 1), real_tokens(batch)
        is_real = (positions < real.shape[1]) & real.gather(1, positions.clamp(0, real.shape[1] - 1))
        return positions.masked_fill(~is_real, NO_LABEL)

    def for_student(self, name: str, output: Tensor, batch: Batch, alignment: Any, classes: Sequence[str]) -> Tensor:
        """Each of the teacher's tokens hands its probability to the token that holds its first or last character."""
        real = on_device(real_tokens(batch), output.device)
        if alignment is not None:
            output = alignment.collected(output, by_last=name == self.output_names[1])
        return output.masked_fill(~real, IMPOSSIBLE)

    def _logits(self, outputs: Outputs, batch: Batch) -> Tensor:
        """Axes: example, start or end, and token."""
        both = torch.stack([outputs[name].float() for name in self.output_names], 1)
        return both.masked_fill(~real_tokens(batch)[:, None], IMPOSSIBLE)

    def soft_loss(self, loss: Loss, student: Outputs, teacher: Outputs, batch: Batch, **known: Any) -> Tensor:
        labels = self.labels(batch) if self.label_names[0] in batch else None
        return loss(self._logits(student, batch), self._logits(teacher, batch), labels=labels, **known).mean(1)

    def hard_loss(self, student: Outputs, batch: Batch, smoothing: float, class_weights: Tensor | None) -> Tensor:
        logits, real = self._logits(student, batch), real_tokens(batch)[:, None]
        uniform = -(logits.log_softmax(-1) * real).sum(-1) / real.sum(-1)
        return (1 - smoothing) * cross_entropy(logits, self.labels(batch)) + smoothing * uniform

    def needs_calibration(self, gold: Sequence[Any]) -> bool:
        return () in gold

    def calibrate(self, decoder: Any, outputs: Sequence[Any], gold: Sequence[Any]) -> dict[str, Any]:
        """Where some questions have no answer: the margin for saying so that gives the best F1."""
        found = [
            (reading, spans[0], label) for reading, label in zip(outputs, gold) if (spans := decoder.spans(reading, 1))
        ]
        if not found:
            return {}
        leads = np.array([null_lead(reading, span) for reading, span, _ in found])
        gains = np.array([_matches(span["answer"], label)[0] - (not label) for _, span, label in found])
        order = np.argsort(leads)
        answered = int(np.append(0, gains[order].cumsum()).argmax())
        bounds = np.concatenate([[leads.min() - 1], leads[order], [leads.max() + 1]])
        return {"null_margin": float(bounds[answered : answered + 2].mean())}

    def decide(self, decoder: Decoder, outputs: Sequence[Any]) -> list[Any]:
        return [
            ((each["start"], each["answer"]),) if each["answer"] else ()
            for each in decoder.answers((), outputs, "best")
        ]

    def confidence(self, decoder: Decoder, outputs: Sequence[Any]) -> Array:
        return np.array([min(each["score"], 1) for each in decoder.answers((), outputs, "best")])

    def tally(self, answers: Sequence[Any], gold: Sequence[Any], classes: Sequence[str]) -> Array:
        return np.array([_matches(answer[0][1] if answer else "", label) for answer, label in zip(answers, gold)])

    def scores(self, tallies: Array, weights: Array) -> dict[str, float]:
        return dict(zip(self.metrics, np.average(tallies, 0, weights).tolist()))

    def errors(self, tallies: Array) -> Array:
        return 1 - tallies[:, 0]

    def right_and_wrong(self, tallies: Array) -> tuple[Array, Array] | None:
        return np.ones(2), np.zeros(2)

    def show(self, label: Any, value: Any, decoder: Decoder) -> str:
        return label[0][1] if label else NOTHING


def _listed(cell: Any, start: Any) -> list[tuple[Any, Any]]:
    """From SQuAD's dict of lists, a list of dicts or of texts, or one text."""
    if isinstance(cell, list):
        return [answer for each in cell for answer in _listed(each, None)]
    if not isinstance(cell, dict):
        return [(cell, start)]
    if "text" not in cell:
        raise DistillError(f"An answer is {cell!r:.60}. Give its 'text', and its 'answer_start' if you have it.")
    texts, starts = unpacked(cell["text"]), unpacked(cell.get("answer_start"))
    return list(zip(texts, starts or [None] * len(texts))) if isinstance(texts, list) else [(cell["text"], starts)]


def _located(text: str, start: Any, context: str) -> tuple[int, str]:
    """The occurrence nearest to the given start, which a changed line end or space may have moved."""
    found = [match.start() for match in re.finditer(re.escape(text), context)]
    if not found:
        raise DistillError(f"The answer {text!r:.60} is not in its context. Copy it from there, or give [] for none.")
    return min(found, key=lambda each: abs(each - (0 if has_no_label(start) else int(float(start))))), text


def _matches(text: str, gold: Sequence[tuple[int, str]]) -> tuple[float, float]:
    """SQuAD's F1 and exact match, against the best of the accepted answers."""
    ours, results = _normalised(text), []
    for theirs in [words for _, answer in gold if (words := _normalised(answer))] or [[]]:
        shared = (Counter(ours) & Counter(theirs)).total()
        results.append((2 * shared / (len(ours) + len(theirs)) if ours or theirs else 1.0, float(ours == theirs)))
    return max(each[0] for each in results), max(each[1] for each in results)


def _normalised(text: str) -> list[str]:
    """Without case, ASCII punctuation or articles. Each character of an unspaced script is a word, as in CMRC."""
    kept = (
        c
        for c in text.lower()
        if c not in string.punctuation and not (c >= "\u3000" and unicodedata.category(c)[0] == "P")
    )
    return re.sub(f"([{UNSPACED}])", r" \1 ", re.sub(r"\b(a|an|the)\b", " ", "".join(kept))).split()
