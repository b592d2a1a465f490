"""A run's data and models, checked, so that what cannot work is refused before anything is trained."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hf_distill.console import quiet_libraries, say
from hf_distill.data.labels import Classes
from hf_distill.data.lessons import HeldOut, new_rows, with_unlabelled, with_variants
from hf_distill.data.rows import Rows
from hf_distill.data.splits import Splits, complete_splits
from hf_distill.deploy.convert import export_backend
from hf_distill.errors import DistillError
from hf_distill.hardware import training_threads, tuned_process
from hf_distill.models import fingerprint, trusting_remote_code
from hf_distill.ngrams import NGRAMS
from hf_distill.serving.decoders import DECODERS
from hf_distill.serving.manifest import read_manifest
from hf_distill.tasks.base import Task
from hf_distill.teachers.placing import device_for_scoring
from hf_distill.workflows import lineup
from hf_distill.workflows.defaults import variants_of_each
from hf_distill.workflows.loading import Loaded, bag_of_ngrams, load_metric, with_new_head
from hf_distill.workflows.matching import (
    check_gates,
    describe_labels,
    first_labelled,
    match_labels,
    match_other_teacher,
    with_completions,
)
from hf_distill.workflows.reading import read_data, read_inputs
from hf_distill.workflows.run import Run

SOFT_LABELS_AS_GOLD = "The test rows have no gold labels, so their likeliest soft label stands in for them."


@dataclass
class Job:
    task: Task
    teacher: Loaded | None
    other_teachers: list[Loaded]
    student: Loaded | None
    """None for a student that is cut from the teacher, once that is trained, or that a budget chooses."""
    classes: Classes
    splits: Splits
    lessons: Rows
    """The training rows, with the texts that were added for the teacher to label."""
    variants: int
    first_variant: int
    """Its place among the lessons. All from there on are variants."""
    unfamiliar: Rows | None
    metric: Any
    scratch: Path
    repeated_share: float
    """Of the test rows that are training rows too, as both were read."""
    earlier_teachers: Sequence[Loaded] = ()
    """In a cascade, the models before the one that teaches now."""

    def __post_init__(self) -> None:
        train = self.splits.train
        pairs = train.pairs and DECODERS[self.task.name].minds_pairs
        self.data = {"rows": len(train), "fingerprint": train.fingerprint(), "pairs": pairs}
        """The training data, as `distillation.json` describes it."""

    @property
    def trained_teacher(self) -> Loaded:
        """For the stages that the settings allow only with one."""
        assert self.teacher is not None
        return self.teacher

    def by_priority(self) -> np.ndarray:
        """The lessons' places: labelled rows, other real texts, then variants. Shuffled, as a file may be sorted."""
        shuffled = np.random.default_rng(0).permutation(len(self.lessons))
        return shuffled[np.lexsort((~self.lessons.labelled[shuffled], shuffled >= self.first_variant))]

    def count_encoded(self, rows: Rows, model: Loaded, max_length: int | None) -> int:
        """About as many rows as this model's trainer will make of them. A long text may make several."""
        sample, decoder = rows.glimpse(), model.predictor(self.classes.names, max_length).decoder
        made = self.task.count_encoded(sample.inputs(), sample.gold(), decoder, model.processor)
        return round(len(rows) * made / len(sample))

    def teacher_may_know_the_data(self) -> bool:
        """Whether it may have been trained on rows that were held out here."""
        if self.teacher is None or self.teacher.is_plain:
            return False
        return read_manifest(Path(self.teacher.model.name_or_path)).get("data") != self.data

    def contents(self) -> dict[str, Any]:
        """What a resumed run must find unchanged."""
        added = [] if self.lessons is self.splits.train else [self.lessons]
        scored = (self.splits.validation, self.splits.test, *added)
        return {
            "teacher": fingerprint(self.teacher.model) if self.teacher else None,
            **{f"teacher {number}": fingerprint(each.model) for number, each in enumerate(self.other_teachers, 2)},
            "student": fingerprint(self.student.model) if self.student else None,
            "data set": [self.data["fingerprint"], *(rows.fingerprint() for rows in scored)],
        }


@contextmanager
def prepared(given: dict[str, Any], teacher_tokenizer: Any = None) -> Iterator[tuple[Run, Job]]:
    """A run that holds its folder, in a process that is set up for it."""
    with quiet_libraries(), tuned_process():
        run = Run(given)
        with trusting_remote_code(run.settings.trust_remote_code), run.folder.occupied() as scratch:
            run.check_start()
            export_backend()
            torch.set_num_threads(run.settings.threads or training_threads())
            for note in run.notes:
                say(note)
            yield run, prepare(run, scratch, teacher_tokenizer)


def prepare(run: Run, scratch: Path, teacher_tokenizer: Any = None) -> Job:
    task, corpus = read_data(run.settings, next(iter(run.settings.teachers), None), run.training, scratch, "train")
    if corpus.soft_column:
        run.given["soft_label_column"] = corpus.soft_column
    run.settle(task)
    settings, args = run.settings, run.args
    if args.world_size > 1 and (settings.is_budget or settings.student == NGRAMS):
        raise DistillError("A budget's search and a bag of n-grams run in one process. Start it without a launcher.")
    unfamiliar, unlabelled = (
        read_inputs(name, settings, task, corpus, scratch) for name in ("ood_data", "unlabeled_data")
    )
    student_tokenizer = settings.student_tokenizer
    if isinstance(student_tokenizer, str | PathLike) and not (
        student_tokenizer := task.load_processor(student_tokenizer)
    ):
        raise DistillError(
            f"{settings.student_tokenizer!r} holds no tokenizer. Give student_tokenizer a model's Hub id or folder."
        )
    models = lineup.load_models(run, task, corpus, teacher_tokenizer, student_tokenizer)
    if settings.student == NGRAMS:
        tokenizer = student_tokenizer or next((each.processor for each in models.values()), None)
        lineup.check_ngrams(task, tokenizer)

    classes, given = match_labels(settings, task, corpus, models, device_for_scoring(args), args.max_length)
    chooses_by_labels = settings.is_budget and settings.max_drop is not None
    splits = _with_stand_in_labels(complete_splits(given, chooses_by_labels), task, run)
    variants = _variants(run, task, splits, unlabelled)
    teacher, student = models.get("teacher"), models.get("student")
    if teacher and not teacher.trained:
        teacher = with_new_head(teacher, classes.names, args.seed)
    if student and student.classes != classes.names:
        student = with_new_head(student, classes.names, args.seed)
    if settings.student == NGRAMS:
        rows = (len(splits.train) + len(unlabelled or ())) * (1 + variants)
        student = bag_of_ngrams(task, tokenizer, teacher, classes.names, rows, settings.max_size_mb)
    lineup.check_student(run, teacher, student)

    arranged = _arranger(teacher or student, classes, args.max_length)
    as_read = splits
    validation, test = (arranged(rows, scored=True) for rows in (splits.validation, splits.test))
    if task.generates and teacher:
        validation, test = (
            rows if rows.labelled.any() else with_completions(rows, teacher, args) for rows in (validation, test)
        )
    splits = replace(splits, train=arranged(splits.train, scored=False), validation=validation, test=test)
    say(f"Rows: {len(splits.train):,} train, {len(splits.validation):,} validation, {len(splits.test):,} test.")
    for line in (describe_labels("Training", splits.train, classes), *splits.notes):
        say(line)
    if not (corpus.soft_labels or (teacher and teacher.trained) or splits.train.labelled.any()):
        raise DistillError(lineup.NOTHING_TO_LEARN_FROM)
    check_gates(settings, splits.test, models)
    metric = load_metric(settings.metric, task, len(classes.names), args.metric_for_best_model)
    for role, each in (("teacher", teacher), ("student", student)):
        if each is not None:
            lineup.try_out(each, role, classes, splits.validation[:2], args.max_length, scratch)
    lessons, first_variant = splits.train, len(splits.train)
    if unlabelled is not None or variants:
        held_out = HeldOut(as_read, task.columns, task.identity)
        real = _with_added_texts(lessons, held_out, unlabelled, partial(arranged, scored=False))
        lessons, first_variant = with_variants(real, variants, held_out, args.seed) if variants else real, len(real)
    if variants:
        say(f"Added {len(lessons) - first_variant:,} variants for the teacher to label; --augment 0 adds none.")
    if task.generates and teacher and settings.teacher_epochs:  # its head is trained, but perhaps on other text
        if not splits.train.labelled.any():
            raise DistillError("teacher_epochs needs texts or completions to train on. Add those, or drop it.")
        teacher = replace(teacher, trained=False)
    others = lineup.load_other_teachers(run, task, classes, models.values())
    for number, other in enumerate(others, 2):
        assert teacher is not None
        known = first_labelled([as_read.train, as_read.validation, as_read.test]) if task.has_classes else splits.train
        match_other_teacher(number, other, teacher, classes, known, args)
    return Job(
        task,
        teacher,
        others,
        student,
        classes,
        splits,
        lessons,
        variants,
        first_variant,
        unfamiliar,
        metric,
        scratch,
        repeated_share=as_read.test.share_among(as_read.train),
    )


def _variants(run: Run, task: Task, splits: Splits, unlabelled: Rows | None) -> int:
    """Of each text. The default is chosen together with the epochs, each of which it makes longer."""
    if run.settings.augment and task.main_input != "input_ids":
        raise DistillError("augment makes variants of texts. Drop it: images are cropped and mirrored already.")
    if run.settings.augment and task.generates:
        raise DistillError("augment edits a text's words, which would teach bad text. Use on_policy for more texts.")
    if run.settings.augment is not None:
        return run.settings.augment
    is_free = run.settings.teachers and not run.training.keys() & {"num_train_epochs", "max_steps"}
    return variants_of_each(task.variants, len(splits.train) + len(unlabelled or ())) if is_free else 0


def _with_added_texts(rows: Rows, held_out: HeldOut, unlabelled: Rows | None, arranged: Callable[[Rows], Rows]) -> Rows:
    if unlabelled is None:
        return rows
    new = new_rows(unlabelled, held_out)
    say(f"Added {len(new):,} texts without labels, and left out {len(unlabelled) - len(new):,} that the data has.")
    return with_unlabelled(rows, arranged(new), held_out) if len(new) else rows


def _with_stand_in_labels(splits: Splits, task: Task, run: Run) -> Splits:
    """With soft labels alone there is no teacher to agree with, so they are what the student is scored against."""

    def labelled(rows: Rows) -> Rows:
        if rows.soft is None or rows.labelled.any():
            return rows
        return rows.with_labels([None if np.isnan(each[0]) else task.likeliest(each) for each in rows.soft])

    validation, test = labelled(splits.validation), labelled(splits.test)
    if test is not splits.test:
        if not test.labelled.any():
            raise DistillError("The test rows have neither labels nor soft labels. Give them one of the two.")
        run.notes.append(SOFT_LABELS_AS_GOLD)
    return replace(splits, validation=validation, test=test)


def _arranger(model: Any, classes: Classes, max_length: int | None) -> Callable[..., Rows]:
    decoder = model.predictor(classes.names, max_length).decoder
    return partial(model.task.arranged, decoder=decoder, processor=model.processor)
