"""From `layer_map` and the losses in use to what is captured of each model, and the projectors between them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from hf_distill.depths import depth
from hf_distill.errors import DistillError
from hf_distill.features.capture import HIDDEN, Capture, feature_name
from hf_distill.features.layer_map import layer_pairs
from hf_distill.features.layout import width
from hf_distill.features.projectors import Link, Projectors
from hf_distill.losses.registry import FeatureLoss
from hf_distill.parsing import LayerMap
from hf_distill.teachers.assemble import Teachers
from hf_distill.teachers.ensemble import of_member

type Probe = Callable[[Capture, Collection[str]], tuple[Mapping[str, Tensor], Mapping[str, Tensor]]]
"""Runs one batch, and gives the student's captured features and the teachers' named ones."""


def map_features(
    student: Any, teachers: Teachers, layer_map: LayerMap, losses: Sequence[FeatureLoss], probe: Probe
) -> tuple[Projectors, set[str]]:
    """The projectors, and the outputs to ask the teachers for."""
    links = []
    for index, (teacher, weight) in enumerate(zip(teachers.models, teachers.weights, strict=True)):
        pairs = layer_pairs(layer_map, depth(student), depth(teacher))
        heads = _heads(student), _heads(teacher)
        links += [Link(ours, index, theirs, weight / len(pairs), heads) for ours, theirs in pairs]
    read = [(link, kind) for loss in losses for link, _ in shares(loss, links) for kind in loss.reads or [HIDDEN]]
    capture = Capture(student, sorted({feature_name(link.student_layer, kind) for link, kind in read}), "student")
    wanted = {teacher_feature(link, kind) for link, kind in read}
    for index, teacher in enumerate(teachers.models):  # so that a wrong name is refused before any training
        Capture(
            teacher, [feature_name(link.teacher_layer, kind) for link, kind in read if link.teacher == index], "teacher"
        )

    widths = [
        (_width(student, link.student_layer), _width(teachers.models[link.teacher], link.teacher_layer))
        for link in links
    ]
    if any(not loss.reads for loss in losses) and not all(map(all, widths)):
        ours, theirs = probe(capture, wanted)
        widths = [
            (width(ours[feature_name(link.student_layer)]), width(theirs[teacher_feature(link)])) for link in links
        ]
    return Projectors(links, widths if any(loss.projected for loss in losses) else [], capture), wanted


def teacher_feature(link: Link, kind: str = HIDDEN) -> str:
    return of_member(link.teacher, feature_name(link.teacher_layer, kind))


def shares(loss: FeatureLoss, links: Sequence[Link]) -> list[tuple[Link, float]]:
    """The links that a loss compares, among which each teacher's weight is shared."""
    chosen = []
    for _, group in groupby(links, lambda link: link.teacher):
        own = list(group)
        suited = [link for link in own if not loss.reads or link.is_between_layers]
        if not suited:
            raise DistillError("A loss on attention needs a pair of layers in layer_map, each numbered 1 or more.")
        suited = suited[-1:] if loss.last_pair_only else suited
        chosen += [(link, sum(each.weight for each in own) / len(suited)) for link in suited]
    return chosen


def feature_term(loss: FeatureLoss, context: Any) -> Tensor:
    """A loss over the mapped pairs, with a value for each token or each of the model's rows."""
    if not context.links:
        raise DistillError("A term compares layers, but none are mapped. Give it a weight above 0 before `train()`.")
    values, earlier = [], dict[int, Any]()
    for link, share in shares(loss, context.links):
        student, teacher, mask, by_token = context.compared(link, loss.reads, loss.projected)
        before = earlier.get(link.teacher)
        in_step = before is not None and before[0].shape[1] == mask.shape[1]
        each = loss(student, teacher, mask=mask, heads=link.heads, earlier=before if in_step else None)
        if loss.unit == "token":
            each = each * mask if by_token else each.mean(-1, True).expand_as(context.masks["token"])
        values.append(share * each)
        earlier[link.teacher] = None if loss.reads else (student, teacher)
    return torch.stack(values).sum(0)


def _heads(model: Any) -> int:
    return getattr(getattr(model, "config", None), "num_attention_heads", 0)


def _width(model: Any, layer: Any) -> int:
    """0 if only running the model can tell."""
    config = getattr(model, "config", None)
    return 0 if isinstance(layer, str) or hasattr(config, "depths") else getattr(config, "hidden_size", 0)
