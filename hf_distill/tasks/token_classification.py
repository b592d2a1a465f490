"""A tag for each word. A gold label is an array with each word's first character, its end and its class."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from statistics import mode
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForTokenClassification, DataCollatorForTokenClassification

from hf_distill.calling import on_device
from hf_distill.classes import are_placeholders
from hf_distill.data.cells import as_class, has_no_label, is_list, unpacked
from hf_distill.data.columns import cells, find_label
from hf_distill.data.inputs import Columns
from hf_distill.data.table import Row, Table
from hf_distill.errors import DistillError, listed
from hf_distill.losses.logits import NO_LABEL
from hf_distill.serving.decoders.base import Array, Decoder
from hf_distill.serving.decoders.entities import OUTSIDE, group_tags, split_tag
from hf_distill.serving.windows import first_tokens, own_tokens
from hf_distill.tasks.base import Batch, Outputs, Task
from hf_distill.tasks.base.classifying import check_class_numbers
from hf_distill.tasks.base.groups import is_group
from hf_distill.tasks.base.judging import NOTHING, f1
from hf_distill.tasks.base.modelling import pipeline_call
from hf_distill.tasks.base.reading import Number, Reader, present, window_columns
from hf_distill.tasks.base.training import Example, label_of
from hf_distill.texts import Span, as_words, word_spans

TAG_NAMES = ("nertags", "tags", "labels", "ner", "entities", "spans", "label")
TAGS_FOR_EVIDENCE = 6
TYPE_KEYS = ("label", "entity_group", "type", "entity", "tag")


class TokenClassification(Task):
    name = pipeline_tag = exported_as = "token-classification"
    model_class, head = AutoModelForTokenClassification, "TokenClassification"
    has_classes = takes_class_weights = outputs_by_token = new_head_reads_first_layers = True
    soft_unit = "token"
    main_metric, metrics = "f1", ("f1", "precision", "recall")
    edits = ("case",)

    def example_call(self, location: str, record: Mapping[str, Any]) -> tuple[str, str]:
        return pipeline_call(self.pipeline_tag, location, '"text", aggregation_strategy="first"'), '"text"'

    def find_labels(self, tables: Sequence[Table], texts: Sequence[str], named: str | None) -> tuple[str, ...]:
        return present(find_label(tables, texts, named, TAG_NAMES, lambda cell: is_list(cell) or _are_tags(cell)))

    def suits(self, table: Table, labels: Sequence[str]) -> bool:
        """Lists of labels are multi-label too. These have offsets, or go with words, or with the tags of a scheme."""
        found = list(map(unpacked, cells(table, labels[0]))) if labels else []
        items = [item for cell in found if isinstance(cell, list) for item in cell]
        worded = self.columns.find(table).read(table.peek()[0])
        has_offsets = any(isinstance(item, dict | list) for item in items)
        return not labels or has_offsets or isinstance(worded, tuple) or any(map(_are_tags, found))

    def reader(self, table: Table, columns: Columns, labels: Sequence[str], number: Number) -> Reader:
        column = labels[0] if labels else ""

        first = list(map(unpacked, cells(table, column))) if column in table.columns else []
        by_word = any(
            each and not (isinstance(each, list) and isinstance(each[0], dict | list | tuple)) for each in first
        )

        def example(row: Row, value: Any) -> tuple[Any, Any]:
            value = tuple(value.split()) if by_word and isinstance(value, str) else value
            if has_no_label(cell := unpacked(row.get(column))):
                return value, None
            tags = cell if isinstance(cell, list) else str(cell).split()
            if isinstance(value, str):
                spans, spellings = _tags_from_offsets(value, tags)
            else:
                spans, spellings = as_words(value)[1], [as_class(tag, table.class_names.get(column)) for tag in tags]
                if len(spans) != len(spellings):
                    raise DistillError(f"{len(spans)} words have {len(tags)} tags. Give each word one.")
            words = [(*span, number(tag)) for span, tag in zip(spans, spellings) if tag is not None]
            return value, np.array(words, np.int32).reshape(-1, 3)

        return example

    def check_classes(self, classes: Sequence[str]) -> None:
        if are_placeholders(classes) or all(name.isdecimal() for name in classes):
            raise DistillError(
                f"The tags are {listed(classes, 5)}, which do not tell where an entity starts or what is none. "
                "List their names, in order, with --class_names, such as O B-PER I-PER."
            )

    def renumbered(self, label: Any, numbers: Sequence[int]) -> Any:
        return np.column_stack([label[:, :2], np.take(numbers, label[:, 2])]).astype(np.int32)

    def encode(self, inputs: list[Any], gold: list[Any], decoder: Any, processor: Any) -> dict[str, Any]:
        texts, rows = decoder.flattened(inputs), []
        for text, words, (windows, tokens) in zip(texts, gold, decoder.windows(texts)):
            labels = np.full(len(tokens), NO_LABEL)
            if words is not None and len(words):
                _label_tokens(labels, text, words, tokens, decoder.labels)
            for window in windows:
                padded = np.full(len(window), NO_LABEL)
                padded[window.body] = labels[window.part]
                rows.append(window_columns(window, (text,), decoder) | {"labels": padded.tolist()})
        return {name: [row[name] for row in rows] for name in rows[0]}

    def suits_example(self, example: Example) -> bool:
        label = label_of(example)
        return not is_group(example) and (
            label is None or (isinstance(label, list) and len(label) == len(example.get("input_ids", label)))
        )

    def collator(self, processor: Any) -> Any:
        return DataCollatorForTokenClassification(processor)

    def check_teacher(self, teacher: Outputs, batch: Batch, classes: Sequence[str]) -> None:
        """Tags that are numbered as in a data set, and not as in the model, show as the teacher's steady mistakes."""
        labelled = self.labelled(batch)
        gold, answers = self.labels(batch)[labelled].tolist(), teacher["logits"].argmax(-1)[labelled].tolist()
        meaning = {answer: label for (answer, label), _ in reversed(Counter(zip(answers, gold)).most_common())}
        commonest = mode(gold) if gold else None
        rare = [(answer, label) for answer, label in zip(answers, gold) if label != commonest]
        right, reordered = (sum(read(answer) == label for answer, label in rare) for read in (int, meaning.get))
        if len(rare) >= TAGS_FOR_EVIDENCE and right <= len(rare) / 2 and reordered >= 0.9 * len(rare):
            moved = [f"{classes[answer]} as {label}" for answer, label in sorted(meaning.items()) if answer != label]
            raise DistillError(
                f"The labels seem to number the tags otherwise than the student does: {', '.join(moved)}. "
                "Map each tag's name through the student's `label2id`."
            )

    def check_labels(self, labels: Tensor, model: Any) -> None:
        if labels.ndim != 2 or labels.is_floating_point():
            raise DistillError(
                f"The labels have shape {tuple(labels.shape)}. Give each token an integer, or {NO_LABEL}."
            )
        check_class_numbers(labels, model)

    def for_student(self, name: str, output: Tensor, batch: Batch, alignment: Any, classes: Sequence[str]) -> Tensor:
        """One of the teacher's tokens may hold several words, as in Chinese. Only the first then begins the entity."""
        if alignment is None:
            return output
        logits = alignment.picked(output)
        if not classes:
            return logits
        receivers = on_device(_pieces_of_every_tag(tuple(classes)), logits.device)[alignment.shared.unbind(-1)]
        peak = logits.amax(-1, True)
        chances = (logits - peak).exp()
        moved = torch.zeros_like(chances).scatter_add(-1, receivers, chances).log() + peak
        # A tag that is left with nothing stays possible, as the least likely one.
        return torch.where(alignment.shared.any(-1, True), moved.maximum(logits.amin(-1, True)), logits)

    def decide(self, decoder: Decoder, outputs: Sequence[Any]) -> list[Any]:
        return [np.column_stack([words, logits.argmax(-1)]) for _, words, logits in outputs]

    def tally(self, answers: Sequence[Any], gold: Sequence[Any], classes: Sequence[str]) -> Array:
        """The entities that are right in both span and type, those predicted, and the gold ones."""
        found = ([_entities(words, classes).items() for words in each] for each in (answers, gold))
        return np.array([(len(ours & theirs), len(ours), len(theirs)) for ours, theirs in zip(*found)])

    def scores(self, tallies: Array, weights: Array) -> dict[str, float]:
        correct, predicted, gold = (weights @ tallies).tolist()
        shares = {"precision": correct / max(predicted, 1), "recall": correct / max(gold, 1)}
        return {"f1": float(f1(correct, np.array(predicted + gold)))} | shares

    def errors(self, tallies: Array) -> Array:
        return tallies @ np.array([-2, 1, 1])

    def right_and_wrong(self, tallies: Array) -> tuple[Array, Array] | None:
        return np.array([1, 1, 1]), np.array([0, 1, 1])

    def quoted(self, value: Any) -> Any:
        return as_words(value)[0]

    def show(self, label: Any, value: Any, decoder: Decoder) -> str:
        text, _ = as_words(value)
        return (
            "; ".join(f"{text[slice(*span)]} ({kind})" for span, kind in _entities(label, decoder.labels).items())
            or NOTHING
        )

    def matched(self, answer: Any, gold: Any) -> list[tuple[int, int]]:
        answered = {start: number for start, _, number in answer.tolist()}
        return [(answered[start], number) for start, _, number in gold.tolist() if start in answered]

    def confusions(self, answer: Any, gold: Any, classes: Sequence[str]) -> list[tuple[str, str]]:
        ours, theirs = _entities(answer, classes), _entities(gold, classes)
        return [(theirs.get(span, NOTHING), ours.get(span, NOTHING)) for span in theirs | ours]


def _entities(words: Array, classes: Sequence[str]) -> dict[Span, str]:
    rows = words.tolist()
    return {(rows[first][0], rows[last][1]): kind for kind, first, last in group_tags([classes[r[2]] for r in rows])}


def _are_tags(cell: Any) -> bool:
    tags = cell.split() if isinstance(cell, str) else cell
    return (
        isinstance(tags, list)
        and OUTSIDE in tags
        and all(tag == OUTSIDE or str(tag)[1:2] in ("-", "_") for tag in tags)
    )


def _tags_from_offsets(text: str, entities: Sequence[Any]) -> tuple[list[Span], list[Any]]:
    """From dicts of start, end and label, or lists of the three."""
    spans = word_spans(text)
    tags, words = [OUTSIDE] * len(spans), np.array(spans).reshape(-1, 2)
    for entity in entities:
        if isinstance(entity, dict):
            entity = [entity.get("start"), entity.get("end"), next(filter(None, map(entity.get, TYPE_KEYS)), None)]
        if (
            not isinstance(entity, list | tuple)
            or [type(each) for each in entity] != [int, int, str]
            or not 0 <= entity[0] < entity[1] <= len(text)
        ):
            raise DistillError(f"The entity {entity!r:.60} is not in its text. Give its start, its end and its label.")
        inside = range(np.searchsorted(words[:, 1], entity[0], "right"), np.searchsorted(words[:, 0], entity[1]))
        if any(tags[index] != OUTSIDE for index in inside):
            raise DistillError(f"The entity {entity!r:.60} shares a word with another. A word takes one tag: drop one.")
        tags[inside.start : inside.stop] = [f"{'I' if index > inside.start else 'B'}-{entity[2]}" for index in inside]
    return spans, tags


def _label_tokens(labels: Array, text: str, words: Array, tokens: Array, classes: Sequence[str]) -> None:
    """Label each token that the decoder reads. In a plain text it takes U.S. for four words, so all four get a tag."""
    starts = dict(word_spans(text)) | dict(words[:, :2].tolist())
    spans, first = own_tokens(sorted(starts.items()), tokens)
    spans[:, 1] = spans[:, 0] + 1
    owners = first_tokens(spans, words)
    for index, (token, owner) in enumerate(zip(first.tolist(), owners.tolist())):
        if owner >= 0:
            opens, closes = owner not in owners[max(index - 1, 0) : index], owner not in owners[index + 1 : index + 2]
            labels[token] = words[owner, 2] if opens and closes else _piece(words[owner, 2], opens, closes, classes)


@cache
def _pieces_of_every_tag(classes: tuple[str, ...]) -> Tensor:
    """Axes: whether a piece comes before, whether one comes after, and the tag."""
    numbers, cases = range(len(classes)), (True, False)
    return torch.tensor([[[_piece(n, opens, closes, classes) for n in numbers] for closes in cases] for opens in cases])


def _piece(number: int, opens: bool, closes: bool, classes: Sequence[str]) -> int:
    """The tag of one of the several pieces of a word."""
    prefix, kind = split_tag(classes[number])
    wanted = "B" if opens and prefix in "BSU" else "EL" if closes and prefix in "ESLU" else "I"
    tags = map(split_tag, classes)
    return next((index for index, (each, other) in enumerate(tags) if other == kind and each in wanted), number)
