"""The settings of each command that needs torch, and the checks that need nothing loaded."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from hf_distill.arguments import DistillationArguments, check_teacher_dtype, option
from hf_distill.errors import DistillError
from hf_distill.ngrams import NGRAMS
from hf_distill.teachers.assemble import as_list, shares
from hf_distill.teachers.zero_shot import check_hypotheses


def _as_for_training(name: str) -> Any:
    return option(None, DistillationArguments.__dataclass_fields__[name].metadata["help"])


@dataclass
class ReadingSettings:
    """What every command that runs a teacher on data has."""

    data: str | None = option(None, "A file, a folder of train, validation and test files, or a Hub data set.")
    dataset_config: str | None = option(None, "The subset of a Hub data set that has several.")
    encoding: str = option("utf-8", "The encoding of text files.")
    sheet: str | None = option(None, "The sheet of a workbook that has several.")
    class_names: list[str] | None = option(None, "Names for a teacher's unnamed classes, in its order.")
    hypothesis_template: str | None = option(
        None, "Makes an NLI teacher a classifier of the class_names, each in the place of {}: 'This is about {}.'"
    )
    languages: list[str] | None = option(
        None, "For NLLB or mBART, the source's code and the target's: eng_Latn deu_Latn."
    )
    threads: int | None = option(None, "CPU threads for each process. Default: its share of the cores.")
    trust_remote_code: bool = option(False, "Let the models run code of their own.")
    overwrite: bool = option(False, "Replace the results that are there already.")


@dataclass
class JobSettings(ReadingSettings):
    """What a run and a report have in common."""

    student: str | None = option(None, f"Hub id or folder. A run also takes '{NGRAMS}', for a bag of n-grams.")
    label_column: str | None = option(None, "Column of the labels, where that is ambiguous; 'none' for no labels.")
    metric: str | None = option(None, "One more metric for the table: what `evaluate.load` takes, or returns.")
    ood_data: str | None = option(None, "A file of texts that belong to no class, to see how confident the models are.")
    max_drop: float | None = option(None, "Fail if the int8 student loses more points of its main metric than this.")
    max_latency_ms: float | None = option(None, "Fail if its p95 latency for one text is above this.")
    max_size_mb: float | None = option(
        None, "Fail if its file is larger. With no student named, these three choose one."
    )

    @property
    def limits(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in LIMITS if getattr(self, name) is not None}


@dataclass
class InputSettings:
    """A run has these among its training arguments."""

    task: str | None = _as_for_training("task")
    text_column: str | None = _as_for_training("text_column")
    text_pair_column: str | None = _as_for_training("text_pair_column")
    max_length: int | None = _as_for_training("max_length")
    teacher: str | None = option(None, "Hub id or folder.")


@dataclass
class ReportSettings(JobSettings, InputSettings):
    output_dir: str | None = option(None, "Where to write report.json and report.html.")
    baseline: str | None = option(None, "The student as trained on labels alone, if you have it.")

    def __post_init__(self) -> None:
        _check_values(vars(self), required=("teacher", "student", "data", "output_dir"))


@dataclass
class LabelSettings(ReadingSettings, InputSettings):
    output: str | None = option(None, "The .jsonl file to write.")
    batch_size: int = option(64, "The most texts in a batch.")
    teacher_dtype: str | None = _as_for_training("teacher_dtype")

    def __post_init__(self) -> None:
        check_teacher_dtype(self.teacher_dtype)
        _check_values(vars(self), required=("teacher", "data", "output"))


@dataclass
class RunSettings(JobSettings):
    """What `distill()` takes besides the fields of `DistillationArguments`."""

    teacher: list[str] | None = option(
        None, "Hub ids or folders. The first is fine-tuned if it has no trained head, and is the one in the report."
    )
    student_tokenizer: str | None = option(None, "Hub id or folder of one, for a student that has none of its own.")
    unlabeled_data: str | None = option(None, "More texts, which only the teacher labels.")
    augment: int | None = option(None, "Variants of each text for the teacher to label. Default: 0 to 3, by the task.")
    student_layers: int | None = option(None, "Keep this many layers of the teacher, or of the student if named.")
    student_encoder_layers: int | None = option(None, "Of an encoder-decoder, whose student_layers are the decoder's.")
    student_hidden_size: int | None = option(None, "Narrow it to this width.")
    student_heads: int | None = option(None, "Its attention heads. Default: as many of its source's as fit.")
    student_intermediate_size: int | None = option(None, "Its feed-forward width. Default: in its source's ratio.")
    lora_rank: int | None = option(None, "Train adapters of this rank, which are merged into the student at the end.")
    trim_vocabulary: bool = option(False, "Keep only the training texts' tokens, and those that spell other words.")
    assistant_layers: list[int] | None = option(None, "First distil into models of so many layers, each from the last.")
    max_minutes: float = option(60.0, "For a budget's search. The teacher's fine-tuning and the report come on top.")
    small_models: list[str] | None = option(
        None, "Pretrained models that a budget cuts students from, or 'none'. Default: a MiniLM for the language."
    )
    transformers_only: bool = option(False, "Keep the bag of n-grams out of a budget's search.")
    student_dropout: float = option(0.0, "Dropout of a student that student_layers cuts.")
    freeze_embeddings: bool = option(True, "Leave the embeddings of such a student as they are.")
    teacher_learning_rate: float | None = option(
        None, "For fine-tuning the teacher. Default: by its width and the number of classes."
    )
    teacher_epochs: float | None = option(None, "For fine-tuning the teacher. Default: from 10 on little data to 1.")
    image_size: int | None = option(None, "The side of the student's images. Default: its processor's, or the data's.")
    teacher_image_size: int | None = option(
        None, "The same for a teacher that is fine-tuned. Default: its processor's."
    )
    baseline: bool = option(True, "Also train the student on the labels alone, to see what distillation adds.")
    baseline_learning_rate: float | None = option(None, "For that. Default: 1e-4, or more for a small student.")
    onnx: bool = option(True, "Include onnx/ when pushing to the Hub.")
    notes: list[str] | None = option(None, "Sentences to show under the table and in the model card.")
    automatic: list[str] | None = option(
        None, "In a config: the settings that its run chose, and that are chosen anew for other models or data."
    )

    @property
    def teachers(self) -> list[Any]:
        return as_list(self.teacher)

    @property
    def is_budget(self) -> bool:
        return self.student is None and all(getattr(self, name) is None for name in SHAPE)


POSITIVE = (
    *("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps", "num_train_epochs"),
    *("teacher_epochs", "threads", "max_length", "image_size", "teacher_image_size", "trials", "batch_size"),
    *("max_latency_ms", "max_size_mb", "max_minutes", "lora_rank", "teacher_learning_rate"),
)
LIMITS = ("max_drop", "max_latency_ms", "max_size_mb")
SHAPE = (
    "student_layers",
    "student_encoder_layers",
    "student_hidden_size",
    "student_heads",
    "student_intermediate_size",
)
NEED_A_TEACHER = (
    "max_drop",
    "unlabeled_data",
    "augment",
    "hypothesis_template",
    "assistant_layers",
    "teacher_weights",
    "on_policy",
    "teacher_completions",
)
MOST_VARIANTS = 100
NOT_FOR_NGRAMS = (*SHAPE, "lora_rank", "trim_vocabulary", "schedule", "balance_losses", "teacher_ema")
FOR_A_BUDGET = ("max_minutes", "small_models", "transformers_only")


def check_names(names: Iterable[str]) -> None:
    known = {each.name for kind in (RunSettings, DistillationArguments) for each in fields(kind) if each.init}
    for name in set(names) - known:
        guess = difflib.get_close_matches(name, known, n=1)
        advice = f"Did you mean {guess[0]!r}?" if guess else "`hf-distill run --help` lists them."
        raise DistillError(f"There is no setting {name!r}. {advice}")


def split_settings(given: Mapping[str, Any]) -> tuple[RunSettings, dict[str, Any]]:
    """The run's own settings, and the rest, which are training arguments."""
    check_names(given)
    _check_values(given, required=("data", "output_dir"))
    for name in ("resume_from_checkpoint", "save_only_model"):
        if given.get(name):
            raise DistillError(
                f"Drop {name}: a run keeps whole checkpoints, and goes on when you give the same command."
            )
    if not 0 <= given.get("student_dropout", 0) < 1:
        raise DistillError(f"student_dropout is {given['student_dropout']!r}. Use a number from 0 to below 1.")
    training = dict(given)
    run = RunSettings(**{each.name: training.pop(each.name) for each in fields(RunSettings) if each.name in given})
    _check_teachers(run, given)
    _check_student(run, given)
    return run, training


def _check_teachers(run: RunSettings, given: Mapping[str, Any]) -> None:
    if given.get("teacher_text_column"):
        raise DistillError("A run's models read the same texts. For teacher_text_column, use DistillationTrainer.")
    if run.augment is not None and not (isinstance(run.augment, int) and 0 <= run.augment <= MOST_VARIANTS):
        raise DistillError(f"augment is {run.augment!r}. Use a whole number from 0 to {MOST_VARIANTS}.")
    if run.teachers:
        shares(given.get("teacher_weights"), len(run.teachers))
    elif run.student is None:
        raise DistillError("No teacher was given. Set it with --teacher, or name a --student to train without one.")
    elif needing := [name for name in NEED_A_TEACHER if given.get(name) or (name == "max_drop" and name in run.limits)]:
        raise DistillError(f"{needing[0]} needs a teacher. Set one with --teacher, or drop it.")


def _check_student(run: RunSettings, given: Mapping[str, Any]) -> None:
    if run.is_budget and not run.limits:
        raise DistillError(
            "No student was given. Name one with --student, cut one with --student_layers 3, or have one chosen with "
            "--max_drop, --max_latency_ms or --max_size_mb."
        )
    if not run.is_budget and (unused := [name for name in FOR_A_BUDGET if given.get(name)]):
        raise DistillError(f"{unused[0]} is for a budget that chooses the student. Drop it, or name no student.")
    if run.student == NGRAMS and (unused := [name for name in NOT_FOR_NGRAMS if given.get(name)]):
        raise DistillError(
            f"A bag of n-grams has no layers or vocabulary, and is not fitted in steps. Drop {unused[0]}."
        )
    if run.assistant_layers:
        depths = [*run.assistant_layers, *([run.student_layers] if run.student is None and run.student_layers else [])]
        if depths != sorted(set(depths), reverse=True):
            raise DistillError(f"The cascade's models would have {depths} layers. Give each fewer than the one before.")
        if run.is_budget or len(run.teachers) > 1:
            raise DistillError("assistant_layers leads from one teacher to a student that you name or cut. Drop it.")
    if (run.is_budget or run.assistant_layers) and given.get("layer_map", "last") not in ("uniform", "last"):
        raise DistillError("This run trains models of several depths. Set layer_map to 'uniform' or 'last'.")


def _check_values(given: Mapping[str, Any], required: Iterable[str]) -> None:
    for name in required:
        if given.get(name) is None:
            raise DistillError(f"No {name} was given. Set it with --{name}.")
    for name in POSITIVE:
        if given.get(name) is not None and not given[name] > 0:
            raise DistillError(f"{name} is {given[name]!r}. Use a number above 0.")
    if given.get("hypothesis_template") is not None:
        check_hypotheses(given.get("class_names"), given["hypothesis_template"])
