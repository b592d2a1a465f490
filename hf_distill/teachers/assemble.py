"""From the trainer's arguments to its teacher: load each model, and put its cache and its view in front of it."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from hf_distill.arguments import DistillationArguments
from hf_distill.calling import input_names, length_limit
from hf_distill.classes import are_placeholders, class_order
from hf_distill.errors import DistillError, listed
from hf_distill.heads import Head
from hf_distill.images import pixel_settings
from hf_distill.models import adapter_state, fingerprint
from hf_distill.serving.pixels import Pixels
from hf_distill.tasks import check_fit
from hf_distill.tasks.base import Task
from hf_distill.tasks.base.training import Example
from hf_distill.teachers.adapted import AdaptedTeacher
from hf_distill.teachers.base import Teacher
from hf_distill.teachers.cache import CachedTeacher
from hf_distill.teachers.ensemble import Ensemble
from hf_distill.teachers.live import LiveTeacher
from hf_distill.teachers.placing import check_in_memory
from hf_distill.teachers.retokenizing import find_text_columns, same_tokens
from hf_distill.teachers.store import store_opener
from hf_distill.teachers.views import TEACHER_PREFIX, OtherColumn, OwnPixels, OwnTokens, View, WithSegments


class Teachers(Ensemble):
    """The trainer's teachers, which may be one, several or none."""

    def __init__(
        self,
        models: Sequence[Any],
        processors: Any,
        student: tuple[Any, Any],
        examples: Sequence[Example],
        task: Task,
        plan: Any,
        shortcuts: bool,
        cached: bool,
        stored: Any = None,
    ) -> None:
        """`student` is the model and its processor. `plan` has the `args`, and the `temperature` at each step."""
        args = plan.args
        processors = processors_of(models, processors)
        weights = [1.0] if stored else shares(args.teacher_weights, len(models))
        for model in models:
            check_in_memory(model)
        self.models, self.fingerprints = list(models), list(map(fingerprint, models))
        self.own_views: list[View] = [stored] if stored else []
        self.caches: list[CachedTeacher] = []
        open_store = store_opener(args)

        # A student that does not name its classes has those of the first teacher that does.
        named = (names for names in map(task.classes, (student[0], *models)) if names and not are_placeholders(names))
        classes = next(named, None)
        members: list[Teacher] = [stored] if stored else []
        for index, teacher in enumerate(zip(models, processors)):
            model = teacher[0]
            check_fit(task, Head.of(model), "teacher")
            if not set(model.parameters()).isdisjoint(student[0].parameters()):
                raise DistillError(
                    "The student shares parameters with the teacher, which is frozen. "
                    "Build the student with `make_student` or `copy.deepcopy`."
                )
            live = LiveTeacher(model, task, args, shortcuts)
            self.models[index] = live.model
            source: Teacher = live
            if cached:
                content = self.fingerprints[index] + (args.teacher_dtype or "") + adapter_state(model)
                source = CachedTeacher(live, content, open_store, auto=args.teacher_cache == "auto")
                self.caches.append(source)
            sides = [
                (each, task.load_processor(each) if given is None else given) for each, given in (student, teacher)
            ]
            choose_view: Any = _view_of_another_column if args.teacher_text_column else VIEWS[task.main_input]
            view = choose_view(f"{TEACHER_PREFIX}{index}.", *sides, examples, task, args)
            if view.columns:
                self.own_views.append(view)
            class_order(task.classes(student[0]), task.classes(model))
            order, expand = class_order(classes, task.classes(model)), task.expander(live.model, live.dtype)
            members.append(AdaptedTeacher(source, task, view, input_names(model), order, classes or (), expand))
        super().__init__(members, weights, lambda outputs, each: task.mix(outputs, each, plan.temperature))

    def columns(self) -> list[str]:
        """The columns of the data set that a teacher reads."""
        texts = [column for view in self.own_views for column in view.columns]
        return texts + [name for model in self.models for name in sorted(input_names(model) or ())]


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def processors_of(models: Sequence[Any], given: Any) -> list[Any]:
    processors = as_list(given) if isinstance(given, list | tuple) else [given] * len(models)
    if len(processors) != len(models):
        raise DistillError(
            f"teacher_processing_class has {len(processors)} entries for {len(models)} teachers. "
            "Give one for each, with None for a teacher that is stored with its tokenizer."
        )
    return processors


def shares(given: Sequence[float] | None, count: int) -> list[float]:
    weights = [1.0] * count if given is None else given
    if len(weights) != count or (count and not sum(weights)):
        raise DistillError(f"teacher_weights is {given} for {count} teacher(s). Give one for each, not all zero.")
    return [weight / sum(weights) for weight in weights]


def _view_of_images(prefix: str, student: tuple[Any, Any], teacher: tuple[Any, Any], *_: Any) -> View:
    if student[1] is None or teacher[1] is None or student[1].to_dict() == teacher[1].to_dict():
        return View()
    ours, theirs = pixel_settings(student[1]), pixel_settings(teacher[1])
    return View() if ours == theirs else OwnPixels(prefix, Pixels(ours), Pixels(theirs))


def _view_of_texts(
    prefix: str,
    student: tuple[Any, Any],
    teacher: tuple[Any, Any],
    examples: Sequence[Example],
    task: Task,
    args: DistillationArguments,
) -> View:
    (model, tokenizer), student_tokenizer = teacher, student[1]
    if tokenizer is None or student_tokenizer is None or (task.shares_tokens and not task.generates):
        _check_vocabulary_sizes(student[0], model)
    if student_tokenizer is None or task.generates:
        return View()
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
        may_be_pairs = len(columns) != 1 and not task.shares_tokens
        return WithSegments(student_tokenizer.sep_token_id) if reads_segments and may_be_pairs else View()
    if task.shares_tokens:
        raise DistillError(f"The task {task.name} compares guesses over the vocabulary. Use the teacher's tokenizer.")

    if examples and not (columns and {*columns} <= examples[0].keys()):
        raise DistillError(
            "The teacher's tokenizer differs from the student's, so it must read the text itself, but the training "
            f"data (columns {', '.join(examples[0])}) lacks the text that `input_ids` was made from. Keep the text "
            "columns when you tokenize, and name them in text_column and text_pair_column if you changed the text "
            "or tokenize it in the collator."
        )
    # Where each of the student's tokens needs a target, the teacher must not stop short of them.
    limit = length_limit(model, tokenizer, None if task.outputs_by_token else args.max_length)
    return OwnTokens(prefix, (student_tokenizer, tokenizer), columns or ("text",), limit, task.outputs_by_token)


def _view_of_another_column(
    prefix: str, _student: Any, teacher: tuple[Any, Any], examples: Sequence[Example], _task: Task, args: Any
) -> View:
    (model, tokenizer), column = teacher, args.teacher_text_column
    if examples and column not in examples[0]:
        raise DistillError(f"teacher_text_column is {column!r}, but the data has {listed(examples[0])}. Name one.")
    if not hasattr(tokenizer, "pad_token_id"):
        raise DistillError("teacher_text_column needs the teacher's tokenizer. Pass it as teacher_processing_class.")
    return OtherColumn(prefix, column, copy.deepcopy(tokenizer), length_limit(model, tokenizer, args.max_length))


VIEWS: dict[str, Callable[..., View]] = {"input_ids": _view_of_texts, "pixel_values": _view_of_images}


def _check_vocabulary_sizes(student: Any, teacher: Any) -> None:
    """With a tokenizer unknown, the sizes are the only sign that the teacher would misread the student's ids."""
    sizes = [getattr(getattr(model, "config", None), "vocab_size", None) for model in (student, teacher)]
    if all(sizes) and sizes[0] != sizes[1]:
        raise DistillError(
            f"The student's vocabulary has {sizes[0]} tokens and the teacher's {sizes[1]}, so they cannot share ids. "
            "Pass both tokenizers, as processing_class and teacher_processing_class."
        )
