"""How a teacher sees a batch that was made for the student."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hf_distill.calling import on_device
from hf_distill.errors import DistillError
from hf_distill.features.alignment import UNALIGNED, Alignment, Tokenized, align_tokens, shared_tokens
from hf_distill.images import IMAGE_COLUMNS, image_of
from hf_distill.serving.pixels import Pixels
from hf_distill.tasks.base import Batch, real_tokens
from hf_distill.tasks.base.groups import model_rows
from hf_distill.tasks.base.training import Example
from hf_distill.teachers.retokenizing import OFFSETS, as_tokenized, texts_of

TEACHER_PREFIX = "teacher_view"
ALIGNMENT = FORWARD, BACKWARD, SHARED = "teacher_tokens", "student_tokens", "shared"


class View:
    """The teacher reads the student's batch as it is."""

    columns: Sequence[str] = ()
    """What it needs of an example besides."""

    def collate(self, examples: Sequence[Example], batch: Batch) -> dict[str, Tensor]:
        """What `TeacherCollator` adds to each batch."""
        return {}

    def inputs(self, batch: Batch) -> dict[str, Tensor]:
        return {name: value for name, value in batch.items() if TEACHER_PREFIX not in name}

    def alignment(self, batch: Batch, device: torch.device) -> Alignment | None:
        return None


@dataclass
class WithSegments(View):
    """For a teacher that needs the segment ids of pairs, which DistilBERT's tokenizer does not make."""

    separator_id: int

    def inputs(self, batch: Batch) -> dict[str, Tensor]:
        inputs = super().inputs(batch)
        if "token_type_ids" not in batch:
            separators = (batch["input_ids"] == self.separator_id).long()
            in_second_text = separators.cumsum(-1) - separators > 0
            inputs["token_type_ids"] = in_second_text.long() * batch.get("attention_mask", 1)
        return inputs


class OwnTokens(View):
    """The teacher reads the text through its own tokenizer."""

    def __init__(
        self, prefix: str, tokenizers: tuple[Any, Any], texts: Sequence[str], max_length: int, must_align: bool
    ) -> None:
        """`tokenizers` are the student's and the teacher's, and `texts` the columns of the text."""
        self.prefix, self.texts, self.max_length, self.must_align = prefix, texts, max_length, must_align
        self.student_tokenizer, self.tokenizer = tokenizers
        self.columns = (*texts, OFFSETS)

    def collate(self, examples: Sequence[Example], batch: Batch) -> dict[str, Tensor]:
        rows, real = model_rows(examples), real_tokens(batch)
        if not {*self.texts} <= rows[0].keys():  # data for evaluation needs no text, as the teacher does not read it
            return {}
        can_align = self.tokenizer.is_fast and self.student_tokenizer.is_fast
        lengths = real.sum(-1).tolist()
        ours = [can_align and as_tokenized(row, self.texts, self.student_tokenizer, n) for row, n in zip(rows, lengths)]
        texts = [each.texts if each else texts_of(row, self.texts) for each, row in zip(ours, rows)]
        options = {"padding": True, "truncation": True, "max_length": self.max_length, "return_tensors": "pt"}
        encoded = self.tokenizer(*map(list, zip(*texts)), **options)
        tensors = dict(encoded)
        if can_align:
            forward = tensors[FORWARD] = torch.full_like(batch["input_ids"], UNALIGNED)
            backward = tensors[BACKWARD] = torch.full((len(rows), 2, encoded["input_ids"].shape[1]), UNALIGNED)
            shared = tensors[SHARED] = forward.new_zeros(*forward.shape, 2)
            for row, (student, encoding) in enumerate(zip(ours, encoded.encodings)):
                if student:
                    places, own = real[row].nonzero()[:, 0], torch.tensor(encoding.attention_mask).nonzero()[:, 0]
                    unpadded = slice(int(own[0]), int(own[-1]) + 1)
                    columns = encoding.offsets, encoding.sequence_ids, encoding.tokens
                    teacher = Tokenized(student.texts, *(each[unpadded] for each in columns))
                    aligned = align_tokens(student, teacher)[0]
                    forward[row, places] = _placed(aligned, own)
                    if self.must_align:  # hidden states need only the way forward
                        shared[row, places] = torch.from_numpy(shared_tokens(student, aligned))
                        backward[row][:, own] = _placed(align_tokens(teacher, student), places)
                elif self.must_align:
                    raise DistillError(
                        f"A row's tokens are not those of its text ({texts[row][-1][:40]!r}...), so the teacher's "
                        f"cannot be aligned with them. If it is a window of a longer text, keep its `{OFFSETS}`."
                    )
        return {self.prefix + name: tensor for name, tensor in tensors.items()}

    def inputs(self, batch: Batch) -> dict[str, Tensor]:
        own = _own(batch, self.prefix, self.texts[0])
        return {name: value for name, value in own.items() if name not in ALIGNMENT}

    def alignment(self, batch: Batch, device: torch.device) -> Alignment:
        if self.prefix + FORWARD not in batch:
            raise DistillError(
                "The tokens of two tokenizers are aligned by character offsets, which only fast tokenizers give. "
                "Load both with use_fast=True, or set hidden_weight=0."
            )
        if (tokens := batch[self.prefix + FORWARD]).is_cpu and len(tokens) > 1 and (tokens == UNALIGNED).all():
            raise DistillError(
                f"No row's tokens are those of its text in {self.texts[0]!r}, so no hidden state can be aligned. "
                "Keep the text as it was tokenized, or use no term on features."
            )
        return Alignment(*on_device([batch[self.prefix + name] for name in ALIGNMENT], device))


class OtherColumn(View):
    """The teacher reads a text that goes with the student's input, such as its translation or its caption."""

    def __init__(self, prefix: str, column: str, tokenizer: Any, max_length: int) -> None:
        self.prefix, self.columns, self.tokenizer, self.max_length = prefix, (column,), tokenizer, max_length

    def collate(self, examples: Sequence[Example], batch: Batch) -> dict[str, Tensor]:
        if self.columns[0] not in examples[0]:
            return {}
        texts = [texts_of(row, self.columns)[0] for row in model_rows(examples)]
        encoded = self.tokenizer(texts, padding=True, truncation=True, max_length=self.max_length, return_tensors="pt")
        return {self.prefix + name: tensor for name, tensor in encoded.items()}

    def inputs(self, batch: Batch) -> dict[str, Tensor]:
        return _own(batch, self.prefix, self.columns[0])

    def alignment(self, batch: Batch, device: torch.device) -> Alignment:
        raise DistillError(
            "With teacher_text_column, the two models read different inputs, whose tokens cannot be compared. "
            "Use a task with one answer for each row, and no term on the tokens' states."
        )


def _own(batch: Batch, prefix: str, column: str) -> dict[str, Tensor]:
    if prefix + "input_ids" not in batch:
        raise DistillError(
            f"The teacher reads its own tokens, but this batch was not made from the column {column!r} "
            "by the trainer's collator. Keep that column in every data set that the teacher reads."
        )
    return {name.removeprefix(prefix): value for name, value in batch.items() if name.startswith(prefix)}


def _placed(aligned: Any, places: Tensor) -> Tensor:
    """From the numbers of real tokens to their positions in a padded row."""
    return functional.pad(places, (0, 1), value=UNALIGNED)[torch.from_numpy(aligned)]


class OwnPixels(View):
    """The teacher sees the student's crop at its own size and in its own units."""

    columns = IMAGE_COLUMNS

    def __init__(self, prefix: str, student: Pixels, teacher: Pixels) -> None:
        self.key, self.student, self.teacher = f"{prefix}pixel_values", student, teacher

    def collate(self, examples: Sequence[Example], batch: Batch) -> dict[str, Tensor]:
        if "pixel_values" not in examples[0]:
            feed = self.teacher.feed(self.teacher.encode(list(map(image_of, examples))))
            return {self.key: torch.from_numpy(feed["pixel_values"])}
        # The user's own transform has cropped the image, and only its result shows how.
        (shift, gain), (own_shift, own_gain) = (
            (torch.from_numpy(each.shift), torch.from_numpy(each.gain)) for each in (self.student, self.teacher)
        )
        plain = (batch["pixel_values"] - shift) / gain
        resized = functional.interpolate(plain, self.teacher.settings["size"], mode="bicubic", antialias=True)
        return {self.key: resized * own_gain + own_shift}

    def inputs(self, batch: Batch) -> dict[str, Tensor]:
        return {"pixel_values": batch[self.key]}


@dataclass
class TeacherCollator:
    """Wraps the user's collator, which sees the texts only if it has to tokenize them."""

    collator: Callable[[list[Example]], Batch]
    views: Sequence[View]

    def __call__(self, examples: list[Example]) -> dict[str, Any]:
        is_prepared = "input_ids" in examples[0] or "pixel_values" in examples[0]
        hidden = {column for view in self.views for column in view.columns} if is_prepared else ()
        batch = dict(self.collator([{k: v for k, v in example.items() if k not in hidden} for example in examples]))
        for view in self.views:
            batch |= view.collate(examples, batch)
        return batch
