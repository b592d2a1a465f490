"""From the trainer's arguments to its teacher: load each model, and put its cache and its view in front of it."""

import copy
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hf_distill.arguments import DistillationArguments
from hf_distill.classes import class_names, class_order
from hf_distill.errors import DistillError, listed
from hf_distill.models import fingerprint, input_names, length_limit, load_model, load_tokenizer
from hf_distill.tasks import task_of
from hf_distill.tasks.base import Task
from hf_distill.teachers.adapted import AdaptedTeacher
from hf_distill.teachers.base import Teacher
from hf_distill.teachers.cache import CachedTeacher
from hf_distill.teachers.ensemble import Ensemble
from hf_distill.teachers.live import LiveTeacher
from hf_distill.teachers.store import RowStore
from hf_distill.teachers.views import TEACHER_PREFIX, Example, OwnTokens, SharedTokens, find_text_columns, same_tokens

CACHE_FOLDER = "teacher_cache"


class Teachers(Ensemble):
    """The trainer's teachers, which may be one, several or none."""

    def __init__(
        self,
        sources: Any,
        tokenizers: Any,
        student: Any,
        student_tokenizer: Any,
        examples: Sequence[Example],
        task: Task,
        args: DistillationArguments,
        dtype: torch.dtype,
        shortcuts: bool,
    ) -> None:
        sources = _as_list(sources)
        tokenizers = _as_list(tokenizers) if isinstance(tokenizers, list | tuple) else [tokenizers] * len(sources)
        if len(tokenizers) != len(sources):
            raise DistillError(
                f"teacher_processing_class has {len(tokenizers)} entries for {len(sources)} teachers. "
                "Give one for each, with None for a teacher that is stored with its tokenizer."
            )
        weights = _weights(args.teacher_weights, len(sources))
        self.models = [load_model(source, task.model_class) for source in sources]
        self.fingerprints = [fingerprint(model) for model in self.models]
        self.own_views: list[OwnTokens] = []
        self.caches: list[CachedTeacher] = []
        cache_folder = Path(args.teacher_cache_dir or Path(args.output_dir or ".", CACHE_FOLDER)).expanduser()
        open_store = partial(RowStore, cache_folder, max_bytes=int(args.teacher_cache_max_gb * 1e9), in_use=set())

        members = []
        for index, (model, tokenizer) in enumerate(zip(self.models, tokenizers)):
            task_of(model, "teacher")
            if not set(model.parameters()).isdisjoint(student.parameters()):
                raise DistillError(
                    "The student shares parameters with the teacher, which is frozen. "
                    "Build the student with `make_student` or `copy.deepcopy`."
                )
            live = LiveTeacher(model, args.device, dtype, shortcuts)
            source: Teacher = live
            if args.teacher_cache != "off":
                source = CachedTeacher(live, self.fingerprints[index], open_store, auto=args.teacher_cache == "auto")
                self.caches.append(source)
            if tokenizer is None:
                tokenizer = load_tokenizer(model)
            view = _view(index, model, tokenizer, student, student_tokenizer, examples, args)
            if isinstance(view, OwnTokens):
                self.own_views.append(view)
            order = class_order(class_names(student), class_names(model))
            members.append(AdaptedTeacher(source, view, input_names(model), order))
        # The temperature is read at each step, since a search or a callback may change it.
        super().__init__(members, weights, lambda outputs, shares: task.mix(outputs, shares, args.temperature))

    def columns(self) -> list[str]:
        """The columns of the data set that a teacher reads."""
        texts = [column for view in self.own_views for column in view.columns]
        return texts + [name for model in self.models for name in sorted(input_names(model) or ())]


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _weights(given: Sequence[float] | None, count: int) -> list[float]:
    weights = [1.0] * count if given is None else given
    if len(weights) != count or (count and not sum(weights)):
        raise DistillError(f"teacher_weights is {given} for {count} teacher(s). Give one for each, not all zero.")
    return [weight / sum(weights) for weight in weights]


def _view(
    index: int,
    model: Any,
    tokenizer: Any,
    student: Any,
    student_tokenizer: Any,
    examples: Sequence[Example],
    args: DistillationArguments,
) -> SharedTokens | OwnTokens:
    if student_tokenizer is None:
        student_tokenizer = load_tokenizer(student)
    if tokenizer is None or student_tokenizer is None:
        _check_vocabulary_sizes(student, model)
    if student_tokenizer is None:
        return SharedTokens()
    # A fast tokenizer remembers its last truncation and saves it, and the student's is saved with the student.
    tokenizer, student_tokenizer = copy.deepcopy((tokenizer, student_tokenizer))
    named = tuple(column for column in (args.text_column, args.text_pair_column) if column)
    found = find_text_columns(examples, student_tokenizer)
    if 0 < len(named) < len(found):
        raise DistillError(f"The training data holds pairs, made from {listed(found)}. Set text_pair_column too.")
    columns = named or found

    if tokenizer is None or same_tokens(student_tokenizer, tokenizer):
        reads_segments = getattr(getattr(model, "config", None), "type_vocab_size", 0) > 1 and (
            tokenizer is None or any(tokenizer("a", "b").get("token_type_ids", ()))
        )
        return SharedTokens(student_tokenizer.sep_token_id if reads_segments and len(columns) != 1 else None)

    if examples and not (columns and all(column in examples[0] for column in columns)):
        raise DistillError(
            "The teacher's tokenizer differs from the student's, so it must read the text itself, but the training "
            f"data (columns {', '.join(examples[0])}) lacks the text that `input_ids` was made from. Keep the text "
            "columns when you tokenize, and name them in text_column and text_pair_column if you changed the text "
            "or tokenize it in the collator."
        )
    limit = length_limit(model, tokenizer, args.max_length)
    return OwnTokens(f"{TEACHER_PREFIX}{index}.", tokenizer, student_tokenizer, columns or ("text",), limit)


def _check_vocabulary_sizes(student: Any, teacher: Any) -> None:
    """With a tokenizer unknown, the sizes are the only sign that the teacher would misread the student's ids."""
    sizes = [getattr(getattr(model, "config", None), "vocab_size", None) for model in (student, teacher)]
    if all(sizes) and sizes[0] != sizes[1]:
        raise DistillError(
            f"The student's vocabulary has {sizes[0]} tokens and the teacher's {sizes[1]}, so they cannot share ids. "
            "Pass both tokenizers, as processing_class and teacher_processing_class."
        )
