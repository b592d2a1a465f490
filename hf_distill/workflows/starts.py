"""A run's student before its training, and the training arguments that depend on it."""

from dataclasses import dataclass, replace
from typing import Any

from transformers import set_seed

from hf_distill.classes import label_maps
from hf_distill.depths import depth
from hf_distill.features.layer_map import layer_pairs
from hf_distill.shortcuts import Shortcuts
from hf_distill.students.adapters import with_lora
from hf_distill.students.cut import make_student
from hf_distill.students.vocabulary import trim_vocabulary
from hf_distill.workflows import defaults
from hf_distill.workflows.loading import Loaded
from hf_distill.workflows.preparation import Job
from hf_distill.workflows.run import Run

TEXTS_SAMPLED, TOKENS_SAMPLED = 192, 48


@dataclass(frozen=True)
class Shape:
    """What is kept of a model. None keeps all."""

    layers: int | None = None
    width: int | None = None
    heads: int | None = None
    feed_forward: int | None = None
    trimmed: bool = False
    encoder_layers: int | None = None

    @property
    def is_narrow(self) -> bool:
        return bool(self.width or self.heads or self.feed_forward)


def build_student(run: Run, job: Job) -> Loaded:
    """The student that the settings describe. `run.args` become its own."""
    given = run.settings
    widths = given.student_hidden_size, given.student_heads, given.student_intermediate_size
    shape = Shape(given.student_layers, *widths, given.trim_vocabulary, given.student_encoder_layers)
    student, chosen = start(run, job, job.student, shape)
    run.args = run.arguments(chosen, run.folder.student)
    return student


def start(run: Run, job: Job, source: Loaded | None, shape: Shape) -> tuple[Loaded, dict[str, Any]]:
    """A student from `source`, or else from the teacher, and the defaults of its training."""
    student = replace(source) if source else replace(job.trained_teacher, trained=True)
    rows = job.count_encoded(job.lessons, student, run.args.max_length)
    epochs = defaults.student_epochs(run.args, rows, student.is_plain, job.variants)
    chosen: dict[str, Any] = {"num_train_epochs": epochs}
    if student.is_plain:
        chosen["learning_rate"] = student.learning_rate = defaults.LEARNING_RATE_FROM_SCRATCH
    if is_cut := bool(shape.layers or shape.encoder_layers or shape.is_narrow):
        student.model = _cut(run, job, student, shape)
    if shape.trimmed:
        student.model, student.processor = trim_vocabulary(student.model, student.processor, texts_of(job))
    if is_cut:
        is_small_model = source is not None and run.settings.is_budget
        # A trimmed table is cheap to train, and gains most of a point where single words tell the class.
        thawed = is_small_model and shape.trimmed and "freeze_embeddings" not in run.given
        _embeddings(student.model, run).requires_grad_(thawed or not run.settings.freeze_embeddings)
        if job.task.generates:
            chosen["learning_rate"] = student.learning_rate = defaults.cut_writer_rate(student.model.config)
        elif shape.is_narrow or is_small_model:
            learns_much = shape.is_narrow or len(job.classes.names) > defaults.FEW_CLASSES
            rate = defaults.small_student_rate(student.model.config, learns_much)
            chosen["learning_rate"] = student.learning_rate = rate
        elif source is None and not (job.other_teachers or run.settings.is_budget):
            chosen |= _hidden_state_defaults(run, job, student.model)
    set_seed(run.args.seed)
    job.task.adopt(student.model, [job.teacher.model] if job.teacher else [])  # so the baseline has the same head
    if run.settings.lora_rank:
        student.model = with_lora(student.model, run.settings.lora_rank)
        chosen["learning_rate"] = student.learning_rate = defaults.LEARNING_RATE_FOR_LORA
    return student, chosen


def texts_of(job: Job) -> Any:
    return (text for value, _ in job.lessons for text in job.task.columns.passages(value))


def _cut(run: Run, job: Job, source: Loaded, shape: Shape) -> Any:
    sample = None
    if shape.is_narrow:
        decoder = source.predictor(job.classes.names, run.args.max_length).decoder
        inputs = decoder.flattened(job.splits.train.sample(TEXTS_SAMPLED).inputs())[:TEXTS_SAMPLED]
        sample = job.task.processed(source.processor, inputs, min(TOKENS_SAMPLED, decoder.settings["max_length"]))
    model = make_student(
        source.model,
        shape.layers,
        num_encoder_layers=shape.encoder_layers,
        hidden_size=shape.width,
        num_heads=shape.heads,
        intermediate_size=shape.feed_forward,
        sample=sample,
        dropout=run.settings.student_dropout,
        first_layers=job.task.new_head_reads_first_layers and not source.trained,
    )
    if job.task.has_classes:
        model.config.update(label_maps(job.classes.names))
    return model


def _hidden_state_defaults(run: Run, job: Job, student: Any) -> dict[str, Any]:
    if "hidden_weight" in run.training:  # the default weight, map and learning rate are chosen together
        return {}
    layers = depth(student)
    chosen = defaults.cut_student_defaults(max(layers, student.config.num_hidden_layers))  # an encoder may be whole
    pairs = layer_pairs(run.args.layer_map or "uniform", layers, depth(job.trained_teacher.model))
    if run.args.hidden_loss != "hidden_mse":
        return chosen | {"hidden_weight": 1.0}
    if Shortcuts(student).reads_first_token and layers > 1 and "layer_map" not in run.training:
        pairs = chosen["layer_map"] = pairs[:-1]
    if len(job.classes.names) > defaults.FEW_CLASSES and not defaults.FOR_MANY_CLASSES.keys() & run.training.keys():
        return chosen | defaults.FOR_MANY_CLASSES
    if not all(isinstance(layer, int) for pair in pairs for layer in pair):
        return chosen | {"hidden_weight": 1.0}
    teacher = job.trained_teacher.predictor(job.classes.names, run.args.max_length)
    size = teacher.hidden_mean_square(job.splits.train.sample(16).inputs(), [int(layer) for _, layer in pairs])
    return chosen | {"hidden_weight": defaults.cut_hidden_weight(size, any(layer == layers for layer, _ in pairs))}


def _embeddings(model: Any, run: Run) -> Any:
    """With positions and their norm frozen too, the backward pass ends a layer's three projections sooner."""
    # Reentrant checkpointing gives no gradient to a layer whose input needs none.
    checkpointed = any(value for name, value in run.training.items() if name.endswith("_checkpointing"))
    whole = None if checkpointed else getattr(model.base_model, "embeddings", None)
    return whole or model.get_input_embeddings()
