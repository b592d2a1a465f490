"""Making and fitting the n-gram student. Its loss is convex, so L-BFGS on all rows at once takes seconds."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hf_distill.classes import label_maps
from hf_distill.ngrams import NgramConfig, NgramsForSequenceClassification

MOST_BUCKETS, FEWEST_BUCKETS, MOST_WEIGHTS = 2**20, 2**8, 12_000_000
BUCKETS_FOR_EACH_ROW = 32
BYTES_OF_A_SCALE, BYTES_OF_THE_GRAPH = 4, 10_000
MOST_ROWS, MOST_CHARACTERS = 200_000, 10_000_000
"""Of the texts that are fitted, whose n-grams are all in memory."""
PAIR_WEIGHTS = (0.4, 1.0)
"""Against a single token's. Pairs matter less in English than in Chinese, where they are the words."""
PENALTIES = (3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003)
"""On the squared weights, against the loss summed over the rows. Each fit starts from the one before."""
STEPS_FOR_EACH_PENALTY = 20
SCALES = torch.logspace(-2, 5, 57, base=2)

type Loss = Callable[[Tensor], Tensor]
"""From the logits of all rows to the mean loss."""


def ngram_student(classes: Sequence[str], rows: int, most_mb: float | None = None) -> NgramsForSequenceClassification:
    """As large as so many training rows can use, and as an int8 file no larger than `most_mb`."""
    limits = [MOST_BUCKETS, MOST_WEIGHTS // len(classes), rows * BUCKETS_FOR_EACH_ROW]
    limits += [] if most_mb is None else [int((most_mb * 1e6 - BYTES_OF_THE_GRAPH) / (len(classes) + BYTES_OF_A_SCALE))]
    return NgramsForSequenceClassification(NgramConfig(max(min(limits), FEWEST_BUCKETS), **label_maps(classes)))


def int8_megabytes(student: NgramsForSequenceClassification) -> float:
    return (student.config.buckets * (student.config.num_labels + BYTES_OF_A_SCALE) + BYTES_OF_THE_GRAPH) / 1e6


def fit_ngrams(
    student: NgramsForSequenceClassification,
    batches: Iterable[Mapping[str, Tensor]],
    loss: Loss,
    score: Callable[[], float],
) -> None:
    """Keep the pair weight and the penalty with the best `score`, which judges the student as it then is."""
    counts = _Counts(student, batches)
    best, kept = -math.inf, {}
    for pair_weight in PAIR_WEIGHTS:
        counts.weigh(pair_weight)
        weights = torch.zeros(len(counts.buckets), student.config.num_labels, requires_grad=True)
        bias, scores = torch.zeros_like(weights[0], requires_grad=True), list[float]()
        for penalty in PENALTIES:
            _minimise(loss, counts, weights, bias, penalty)
            student.table.weight.data[counts.buckets] = weights.data * counts.scales[:, None]
            student.bias.data.copy_(bias.data * counts.bias_scale)
            scores.append(score())
            if scores[-1] >= best:
                best, kept = scores[-1], copy.deepcopy(student.state_dict())
            if max(scores[-2:]) < max(scores):
                break
    student.load_state_dict(kept)


def calibrate_ngrams(student: NgramsForSequenceClassification, logits: Sequence[Any], labels: Sequence[int]) -> None:
    """Scale its logits to suit held-out rows (Guo et al. 2017, arXiv:1706.04599), which changes no class.

    The most accurate penalty leaves it far less sure than it is right.
    """
    if not len(labels):
        return
    scores, gold = torch.from_numpy(np.array(logits)), torch.tensor(labels)
    doubt = 1 / (len(gold) + 1)  # or rows that are all answered rightly would make it certain
    scale = min(SCALES, key=lambda each: functional.cross_entropy(scores * each, gold, label_smoothing=doubt).item())
    for weights in student.parameters():
        weights.data *= scale


class _Counts:
    """A sparse matrix, with a row for each text and a column for each bucket in use."""

    def __init__(self, student: NgramsForSequenceClassification, batches: Iterable[Mapping[str, Tensor]]) -> None:
        entries, self.rows = [], 0
        for batch in batches:
            buckets, weights = student.bags(batch["input_ids"], batch["attention_mask"])
            texts = torch.arange(self.rows, self.rows + len(buckets))[:, None, None]
            real = batch["attention_mask"].bool()
            entries.append([each.expand_as(buckets)[real].flatten() for each in (texts, buckets, weights[..., None])])
            self.rows += len(buckets)
        rows, buckets, values = map(torch.cat, zip(*entries))
        del entries
        self.buckets, columns, uses = torch.unique(buckets, return_inverse=True, return_counts=True)
        self._is_token = columns[::2].bincount(minlength=len(uses)) > 0
        self._rarity = (self.rows / uses).clamp(min=1).log() + 1  # the inverse document frequency
        self._squares = columns.bincount(values.square()) / self.rows
        by_column = columns.argsort()
        self._by_row = columns, _starts(rows.bincount(minlength=self.rows)), values
        self._by_column = rows[by_column], _starts(uses), values[by_column]
        # Every row uses the bias. At full size it is so much steeper than any weight that L-BFGS crawls.
        self.bias_scale = self.rows**-0.5

    def weigh(self, pair_weight: float) -> None:
        """Scale the columns, so that a row's length is about 1. The scales go into the table, unseen by serving."""
        scales = self._rarity * torch.where(self._is_token, 1, pair_weight)
        self.scales = scales / (scales.square() @ self._squares).sqrt()

    def times(self, matrix: Tensor, transposed: bool = False) -> Tensor:
        indices, starts, values = self._by_column if transposed else self._by_row
        given = matrix if transposed else matrix * self.scales[:, None]
        product = functional.embedding_bag(indices, given, starts, mode="sum", per_sample_weights=values)
        return product.mul_(self.scales[:, None]) if transposed else product


def _starts(sizes: Tensor) -> Tensor:
    return sizes.cumsum(0) - sizes


def _minimise(loss: Loss, counts: _Counts, weights: Tensor, bias: Tensor, penalty: float) -> None:
    def value() -> Tensor:
        # By hand, since autograd would sort the entries again at each step.
        logits = (counts.times(weights.data) + bias.data * counts.bias_scale).requires_grad_()
        total = loss(logits) * counts.rows
        (slopes,) = torch.autograd.grad(total, logits)
        weights.grad = counts.times(slopes, True).add_(weights.data, alpha=penalty)
        bias.grad = slopes.sum(0) * counts.bias_scale
        return total.detach() + penalty / 2 * weights.data.square().sum()

    options = {"max_iter": STEPS_FOR_EACH_PENALTY, "history_size": 5, "line_search_fn": "strong_wolfe"}
    torch.optim.LBFGS([weights, bias], **options).step(value)  # type: ignore[arg-type,no-untyped-call]
