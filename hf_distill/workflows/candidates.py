"""The students that a budget may try, from the fastest to the slowest."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from transformers import set_seed

from hf_distill.console import say
from hf_distill.deploy.export import export_onnx
from hf_distill.deploy.rewrites.blocks import BLOCK
from hf_distill.depths import can_cut, depth
from hf_distill.errors import DistillError
from hf_distill.models import can_download
from hf_distill.ngrams import NGRAMS
from hf_distill.report.contenders import as_served
from hf_distill.shortcuts import Shortcuts
from hf_distill.students.adapters import merged
from hf_distill.students.checkpoints import small_models_for
from hf_distill.students.linear import int8_megabytes
from hf_distill.students.narrow import FEED_FORWARD
from hf_distill.students.vocabulary import can_trim, trim_vocabulary
from hf_distill.workflows.loading import Loaded, bag_of_ngrams, in_one_direction, load, with_new_head
from hf_distill.workflows.matching import check_gates
from hf_distill.workflows.preparation import Job
from hf_distill.workflows.run import Run
from hf_distill.workflows.starts import Shape, start, texts_of

DEPTHS = (1, 2, 3, 4, 6)
NARROWED = ((2, 1 / 3), (3, 1 / 2))
"""Layers, and the share of the teacher's width."""
LARGEST_VOCABULARY_KEPT = 100_000
"""Of a small model. A multilingual one is nine tenths table, most of it for other languages."""
ROOM_FOR_SCALES, ROOM_FOR_SCALES_OF_BLOCKS = 1.03, 1.01 + 4 / BLOCK
SKIPPED_OF_THE_LAST_LAYER = 5 / 6
"""Where the head reads one token, the others pass only the keys and values."""


@dataclass(frozen=True)
class Candidate:
    name: str
    """Also its folder."""
    description: str
    source: Loaded | None
    """None for the teacher."""
    shape: Shape
    cost: float
    """The weights that each token passes, which latency follows closely."""
    weights: float = 0
    """Those of all its layers, which the time of its training follows."""

    def start(self, run: Run, job: Job) -> tuple[Loaded, dict[str, Any]]:
        return start(run, job, self.source, self.shape)


class Measures(NamedTuple):
    """A candidate's `cost` and `weights`, and about the size of its int8 file."""

    cost: float
    weights: float
    megabytes: float


def all_candidates(run: Run, job: Job) -> list[Candidate]:
    """Those that fit `max_size_mb`, with their vocabulary trimmed if they need that."""
    settings, teacher, found, sizes = run.settings, job.trained_teacher, [], []
    if job.task.is_one_class_for_a_text and not (settings.transformers_only or settings.lora_rank):
        bag = bag_of_ngrams(
            job.task, teacher.processor, teacher, job.classes.names, len(job.lessons), settings.max_size_mb
        )
        sizes.append(int8_megabytes(bag.model))
        if sizes[0] <= (settings.max_size_mb or sizes[0]):
            found.append(Candidate(NGRAMS, "a bag of n-grams", bag, Shape(), 0))
    for name, source in [*_small_models(run, job), ("teacher", teacher)]:
        trimmed = cache(lambda source=source: len(trim_vocabulary(source.model, source.processor, texts_of(job))[1]))
        is_huge = source is not teacher and getattr(source.model.config, "vocab_size", 0) > LARGEST_VOCABULARY_KEPT
        wants_trimming = run.given.get("trim_vocabulary", is_huge and not job.task.shares_tokens)
        for shape in _shapes(source, is_teacher=source is teacher):
            cost, weights, megabytes = _measures(source, shape, None)
            too_large = settings.max_size_mb is not None and megabytes > settings.max_size_mb
            if (too_large or wants_trimming) and can_trim(source.model, source.processor):
                shape, megabytes = replace(shape, trimmed=True), _measures(source, shape, trimmed()).megabytes
            sizes.append(megabytes)
            if megabytes <= (settings.max_size_mb or megabytes):
                own = None if source is teacher else source
                found.append(Candidate(*_names(name, own, source.model, shape), own, shape, cost, weights))
    if not (found or sizes):
        raise DistillError("No student can be cut from this teacher, and no small model is at hand. Name a --student.")
    if not found:
        raise DistillError(
            f"No student can meet --max_size_mb {settings.max_size_mb:g}: the smallest has about {min(sizes):.3g} MB. "
            "Raise it, or name a smaller model with --small_models."
        )
    if len({each.name for each in found}) < len(found):
        raise DistillError("Two of small_models have the same name, or one is named teacher. Rename a folder.")
    return sorted(found, key=lambda each: each.cost)


def fast_enough(run: Run, job: Job, candidates: list[Candidate]) -> list[Candidate]:
    """Training does not change a model's speed, so a few are timed before it."""
    if (limit := run.settings.max_latency_ms) is None:
        return candidates
    say("Timing some candidates before their training.")

    @cache
    def latency(index: int) -> float:
        student, folder = candidates[index].start(run, job)[0], job.scratch / "timed" / candidates[index].name
        job.task.save(*merged(student.model, student.model.state_dict(), job.task), folder, is_checkpoint=False)
        student.processor.save_pretrained(folder)
        export_onnx(folder, task=job.task.name, max_length=run.args.max_length)
        return served_costs(job, folder)["p95_ms"]

    if count := bisect_left(range(len(candidates)), True, key=lambda index: latency(index) > limit):
        return candidates[:count]
    raise DistillError(
        f"No student can meet --max_latency_ms {limit:g} on this machine: the fastest, {candidates[0].description}, "
        f"takes {latency(0):.3g} ms at p95. Raise it, or lower --max_length."
    )


def served_costs(job: Job, folder: Path) -> dict[str, float]:
    return as_served(folder, job.task, job.classes.names, 0).costs(job.splits.validation.glimpse().inputs())


def _small_models(run: Run, job: Job) -> Iterator[tuple[str, Loaded]]:
    names, task = run.settings.small_models, job.task
    if names is None and task.main_input == "input_ids" and not task.shares_tokens:
        suited = small_models_for(
            text for value, _ in job.splits.train.glimpse() for text in task.columns.passages(value)
        )
        names = list(filter(can_download, suited))
        run.notes += [
            f"{name} could not be downloaded, so no student was cut from it." for name in {*suited} - {*names}
        ]
    for name in [] if names in (None, ["none"]) else map(str, names or ()):
        set_seed(run.args.seed)
        loaded = load(name, task, "small model", to_train=True)
        in_one_direction([job.trained_teacher, loaded], run.settings)
        check_gates(run.settings, job.splits.test, {"teacher": job.trained_teacher, "student": loaded})
        loaded = (
            loaded if loaded.classes == job.classes.names else with_new_head(loaded, job.classes.names, run.args.seed)
        )
        yield Path(name).resolve().name if Path(name).is_dir() else name, loaded


def _shapes(source: Loaded, is_teacher: bool) -> list[Shape]:
    if source.is_plain or not can_cut(source.model):
        return []
    config = source.model.config
    if not is_teacher:
        return [Shape(layers) for layers in DEPTHS if layers <= depth(source.model)]
    shapes = [
        Shape(layers) for layers in DEPTHS if layers < depth(source.model) and (layers > 1 or depth(source.model) < 4)
    ]
    if config.model_type in FEED_FORWARD:
        head = config.hidden_size // config.num_attention_heads
        for layers, share in NARROWED:
            if heads := round(share * config.num_attention_heads):
                shapes.append(Shape(min(layers, config.num_hidden_layers), heads * head))
    return list(dict.fromkeys(shapes))


def _measures(source: Loaded, shape: Shape, vocabulary: int | None) -> Measures:
    model, config = source.model, source.model.config
    width = shape.width or config.hidden_size
    weights = {name: each.numel() for name, each in model.named_parameters()}
    in_layers = sum(
        count
        for name, count in weights.items()
        if re.search(r"\.\d+\.", name) and not (config.is_encoder_decoder and "encoder" in name.split("."))
    )
    in_tables = sum(count for name, count in weights.items() if "embeddings" in name)
    rest = sum(weights.values()) - in_layers - in_tables
    share = width / config.hidden_size
    layer, layers = in_layers / depth(model) * share**2, shape.layers or 1
    cost = layer * (layers - SKIPPED_OF_THE_LAST_LAYER * Shortcuts(model).reads_first_token)
    rows = in_tables / config.hidden_size - (config.vocab_size - vocabulary if vocabulary else 0)
    head = model.get_output_embeddings()
    if head and head.weight is model.get_input_embeddings().weight and not source.task.generates:
        rows += config.vocab_size  # an encoder's export holds a tied table twice
    room = ROOM_FOR_SCALES_OF_BLOCKS if source.task.generates else ROOM_FOR_SCALES
    return Measures(cost, layer * layers, room * (layer * layers + rows * width + rest * share**2) / 1e6)


def _names(name: str, source: Loaded | None, model: Any, shape: Shape) -> tuple[str, str]:
    """A candidate's folder, and its description."""
    width = shape.width or model.config.hidden_size
    verb = "projected" if shape.width else "cut"
    description = f"{shape.layers} layer(s) of width {width}, {verb} from {name if source else 'the teacher'}"
    folder = f"{name.rpartition('/')[2]}-{shape.layers}x{width}"
    return folder, description + ", with a trimmed vocabulary" * shape.trimmed
