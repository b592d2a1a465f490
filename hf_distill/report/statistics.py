"""Intervals, calibration and separation."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hf_distill.results import ERRORS
from hf_distill.serving.decoders.base import Array

RESAMPLES = 1000
FEWEST_ROWS = 20
"""For a gain or a loss without imagined wins. Fewer can all lean one way by chance."""
CALIBRATION_BINS = 15

type Scorer = Callable[[Array, Array], Mapping[str, float]]
"""Scores from each row's tally, and how often each row counts."""


def paired_differences(
    scorer: Scorer, model: Array, reference: Array, right_and_wrong: tuple[Array, Array] | None = None
) -> list[dict[str, Any]]:
    """For each score, the model's minus the reference's, with a 95% bootstrap interval.

    Both are scored on the same resampled rows, so the rows on which they agree add no noise.
    """
    # Rows that are alike are interchangeable, so drawing counts for each kind equals drawing rows, at far less cost.
    kinds, observed = np.unique(np.hstack([model, reference]), axis=0, return_counts=True)
    chances = observed
    if right_and_wrong is not None:
        # One imagined win for each side keeps a handful of disagreements, or none, from giving a false certainty.
        kinds = np.vstack([kinds, np.hstack(right_and_wrong), np.hstack(right_and_wrong[::-1])])
        observed, chances = np.append(observed, [0, 0]), np.append(observed, [1, 1])
    ours, theirs = np.hsplit(kinds, 2)

    def differences(weights: Array) -> dict[str, float]:
        first, second = scorer(ours, weights), scorer(theirs, weights)
        return {name: first[name] - second[name] for name in first}

    random = np.random.default_rng(0)
    draws = [differences(random.multinomial(len(model), chances / chances.sum())) for _ in range(RESAMPLES)]
    results, is_enough = [], right_and_wrong is not None or len(model) >= FEWEST_ROWS
    for name, difference in differences(observed).items():
        low, high = np.percentile([draw[name] for draw in draws], [2.5, 97.5]).tolist()
        above, below = ("loss", "gain") if name in ERRORS else ("gain", "loss")
        outcome = (above if low > 0 else below) if is_enough and (low > 0 or high < 0) else "no clear difference"
        results.append({"metric": name, "difference": difference, "low": low, "high": high, "outcome": outcome})
    return results


def calibration_error(confidence: Array, correct: Array) -> float:
    """The mean gap between confidence and accuracy, over bins of equal width (Guo et al. 2017, arXiv:1706.04599)."""
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    return float(np.abs(np.bincount(bins, weights=confidence - correct)).sum() / len(confidence))


def separation(familiar: Array, unfamiliar: Array) -> float:
    """AUROC: the chance that a familiar text gets more confidence than an unfamiliar one. A tie counts as half."""
    ranked = np.sort(unfamiliar)
    below = np.searchsorted(ranked, familiar, "left") + np.searchsorted(ranked, familiar, "right")
    return float(below.mean() / 2 / len(unfamiliar))
