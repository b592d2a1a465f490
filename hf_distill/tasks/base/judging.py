"""A task's scores. Answers have the form of gold labels, so that the teacher's can stand in for those."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from hf_distill.serving.decoders.base import Array, Decoder
from hf_distill.tasks.base.modelling import Modelled

NOTHING = "(none)"
"""In a table of confusions: a label or an entity that was missed, or made up."""
COST_OF_DISAGREEMENT = 0.25
"""An answer that int8 changes was a close call, so the change is about as often for the better."""


class Judged(Modelled):
    main_metric: ClassVar[str]
    """A fraction of 1, and higher is better."""
    main_metric_counts_tokens: ClassVar[bool] = False
    """Such a score needs a text to go along with, and does not compare across tokenizers."""
    metrics: ClassVar[tuple[str, ...]]
    takes_metric: ClassVar[bool] = False
    """Whether answers are single numbers, which a metric of `evaluate` can score."""
    has_confidence: ClassVar[bool] = False
    edits: ClassVar[tuple[str, ...]] = ("typos", "case", "truncation")
    """The changes to a text that leave its gold label as it is."""
    edited: ClassVar[slice] = slice(None)
    """The parts of an input that they are made in."""

    def kept(self, outputs: Any, gold: Sequence[Any]) -> Any:
        """As much of the decoder's raw outputs as the scores need."""
        return outputs

    def needs_calibration(self, gold: Sequence[Any]) -> bool:
        """Whether `calibrate` has anything to choose, given these labels."""
        return False

    def calibrate(self, decoder: Decoder, outputs: Sequence[Any], gold: Sequence[Any]) -> dict[str, Any]:
        """The decoder's settings that do best on these labelled validation rows."""
        return {}

    @abstractmethod
    def decide(self, decoder: Decoder, outputs: Sequence[Any]) -> list[Any]:
        """The answer for each row."""

    def confidence(self, decoder: Decoder, outputs: Sequence[Any]) -> Array:
        raise NotImplementedError

    def likeliest(self, probabilities: Array) -> Any:
        """The gold label that a soft label stands in for."""
        return int(probabilities.argmax())

    def are_as_hard(self, inputs: Sequence[Any], others: Sequence[Any]) -> bool:
        """Whether chance alone would score the same on both."""
        return True

    def as_gold(self, answer: Any) -> Any:
        return answer

    @abstractmethod
    def tally(self, answers: Sequence[Any], gold: Sequence[Any], classes: Sequence[str]) -> Array:
        """For each row, a few numbers from which every score follows."""

    @abstractmethod
    def scores(self, tallies: Array, weights: Array) -> dict[str, float]:
        """The `metrics`, with each row counted `weights` times, as a bootstrap needs."""

    @abstractmethod
    def errors(self, tallies: Array) -> Array:
        """For each row, how wrong its answer is: 0 for right."""

    def right_and_wrong(self, tallies: Array) -> tuple[Array, Array] | None:
        """The tallies of a typical row that is answered rightly, and wrongly, where an answer is one or the other."""
        return None

    @abstractmethod
    def show(self, label: Any, value: Any, decoder: Decoder) -> str:
        """An answer or a gold label for the input `value`, in words."""

    def quoted(self, value: Any) -> Any:
        """The texts by which a reader knows an input."""
        return value

    def confusions(self, answer: Any, gold: Any, classes: Sequence[str]) -> list[tuple[str, str]]:
        """For each gold class of a row, what was answered in its place."""
        return []

    def matched(self, answer: Any, gold: Any) -> list[tuple[int, int]]:
        """Each answered class with the gold class in its place, to check that both are numbered alike."""
        return []

    def score(self, answers: Sequence[Any], gold: Sequence[Any], classes: Sequence[str]) -> dict[str, float]:
        """The `metrics` over the labelled rows."""
        rows = [row for row, label in enumerate(gold) if label is not None]
        if not rows:
            return {}
        tallies = self.tally([answers[row] for row in rows], [gold[row] for row in rows], classes)
        return self.scores(tallies, np.ones(len(rows), int))

    def points_lost(self, decoder: Decoder, exact: Sequence[Any], other: Sequence[Any], gold: Sequence[Any]) -> float:
        """What the `other` outputs lose against the `exact` ones, in points of the main metric."""
        before, after = self.decide(decoder, exact), self.decide(decoder, other)
        labelled = any(label is not None for label in gold)
        target = gold if labelled else list(map(self.as_gold, before))
        first, second = (self.score(each, target, decoder.labels)[self.main_metric] for each in (before, after))
        return 100 * (first - second) * (1 if labelled else COST_OF_DISAGREEMENT)


def f1(correct: Any, involved: Any) -> Any:
    """`involved` counts what was predicted and what is gold. With none of either, nothing is wrong."""
    return np.divide(2 * correct, involved, out=np.ones(np.shape(involved)), where=involved > 0)


def correlations(first: Array, second: Array, weights: Array) -> dict[str, float]:
    def pearson(one: Array, other: Array) -> float:
        one, other = (each - np.average(each, weights=weights) for each in (one, other))
        spread = np.sqrt((weights * one**2).sum() * (weights * other**2).sum())
        return float((weights * one * other).sum() / spread) if spread else 0.0

    def ranks(values: Array) -> Array:
        _, group = np.unique(values, return_inverse=True)
        sizes = np.bincount(group, weights)
        return (sizes.cumsum() - sizes / 2)[group]

    return {"spearman": pearson(ranks(first), ranks(second)), "pearson": pearson(first, second)}
