"""How a teacher sees a batch that was tokenized for the student."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import torch
from torch import Tensor

from hf_distill.errors import DistillError
from hf_distill.features.alignment import UNALIGNED, align_tokens
from hf_distill.tasks.base import Batch, real_tokens

Example = Mapping[str, Any]

TEACHER_PREFIX = "teacher_view"
PROBES = ("Hello, WORLD! It's  12.5% naïve Café.", "NBA总决赛：第3场 😀", "Привет\tмир ﬁn")


def same_tokens(student: Any, teacher: Any) -> bool:
    """Whether two tokenizers give the same ids. An equal vocabulary is not enough: one of them may lower-case."""
    if student is teacher:
        return True
    if student.get_vocab() != teacher.get_vocab():
        return False
    texts = list(PROBES)
    return bool(student(texts, texts[::-1])["input_ids"] == teacher(texts, texts[::-1])["input_ids"])


def find_text_columns(examples: Sequence[Example], tokenizer: Any) -> tuple[str, ...]:
    """The column, or pair of columns, that these examples were tokenized from; empty if it is gone."""
    if not examples or "input_ids" not in examples[0]:
        return ()
    candidates = [name for name, value in examples[0].items() if isinstance(value, str)]
    ids = [_real_ids(example) for example in examples]
    for columns in (*permutations(candidates, 1), *permutations(candidates, 2)):
        if all(_encode(row, columns, tokenizer, len(own))["input_ids"] == own for row, own in zip(examples, ids)):
            return columns
    return ()


def _real_ids(example: Example) -> list[int]:
    ids = torch.as_tensor(example["input_ids"])
    return (ids[torch.as_tensor(example["attention_mask"]).bool()] if "attention_mask" in example else ids).tolist()


def _encode(example: Example, columns: Sequence[str], tokenizer: Any, length: int) -> Any:
    texts = [example[column] or "" for column in columns]
    return tokenizer(*texts, truncation=True, max_length=length)


@dataclass
class SharedTokens:
    """The teacher reads the student's ids."""

    separator_id: int | None = None
    """Set for a teacher that needs the segment ids of pairs, which DistilBERT's tokenizer does not make."""

    def inputs(self, batch: Batch) -> dict[str, Tensor]:
        inputs = dict(batch)
        if self.separator_id is not None and "token_type_ids" not in batch:
            separators = (batch["input_ids"] == self.separator_id).long()
            in_second_text = separators.cumsum(-1) - separators > 0
            inputs["token_type_ids"] = in_second_text.long() * batch.get("attention_mask", 1)
        return inputs

    def alignment(self, batch: Batch) -> Tensor | None:
        return None


@dataclass
class OwnTokens:
    """The teacher reads the text through its own tokenizer. `TeacherCollator` adds the result to each batch."""

    prefix: str
    tokenizer: Any
    student_tokenizer: Any
    columns: tuple[str, ...]
    max_length: int

    def collate(self, examples: Sequence[Example], batch: Batch) -> dict[str, Tensor]:
        texts = [[example[column] or "" for example in examples] for column in self.columns]
        encoded = self.tokenizer(*texts, padding=True, truncation=True, max_length=self.max_length, return_tensors="pt")
        tensors = dict(encoded)
        if self.tokenizer.is_fast and self.student_tokenizer.is_fast:
            tensors["alignment"] = torch.full_like(batch["input_ids"], UNALIGNED)
            real = real_tokens(batch)
            for row, example in enumerate(examples):
                student = _encode(example, self.columns, self.student_tokenizer, int(real[row].sum())).encodings[0]
                if len(student) == real[row].sum():  # a collator that adds tokens leaves nothing to align by
                    tensors["alignment"][row, real[row]] = torch.tensor(align_tokens(student, encoded.encodings[row]))
        return {self.prefix + name: tensor for name, tensor in tensors.items()}

    def inputs(self, batch: Batch) -> dict[str, Tensor]:
        if self.prefix + "input_ids" not in batch:
            raise DistillError(
                f"The teacher has its own tokenizer, but this batch was not made from the column {self.columns[0]!r} "
                "by the trainer's collator. Keep that column in every data set that the teacher reads."
            )
        names = [name for name in batch if name.startswith(self.prefix) and name != self.prefix + "alignment"]
        return {name.removeprefix(self.prefix): batch[name] for name in names}

    def alignment(self, batch: Batch) -> Tensor:
        """For each of the student's tokens, the position of the teacher's token for the same text."""
        if self.prefix + "alignment" not in batch:
            raise DistillError(
                "Hidden states of two tokenizers are aligned by character offsets, which only fast tokenizers give. "
                "Load both with use_fast=True, or set hidden_weight=0."
            )
        alignment: Tensor = batch[self.prefix + "alignment"]
        return alignment


@dataclass
class TeacherCollator:
    """Wraps the user's collator, which sees the texts only if it has to tokenize them."""

    collator: Callable[[list[Example]], Batch]
    views: Sequence[OwnTokens]

    def __call__(self, examples: list[Example]) -> dict[str, Any]:
        columns = {column for view in self.views for column in view.columns}
        hidden = columns if "input_ids" in examples[0] else ()
        batch = dict(self.collator([{k: v for k, v in example.items() if k not in hidden} for example in examples]))
        if columns <= examples[0].keys():  # data for evaluation needs no text, as the teacher does not read it
            for view in self.views:
                batch |= view.collate(examples, batch)
        return batch
