import random

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from hf_distill.report import perturb
from hf_distill.report.statistics import calibration_error, paired_differences, separation
from hf_distill.tasks import TASKS


def interval(only_model, only_reference, both, neither):
    """The difference in accuracy, from how many rows each model gets right."""
    counts = [only_model, only_reference, both, neither]
    model, reference = np.repeat([1, 0, 1, 0], counts), np.repeat([0, 1, 1, 0], counts)
    task = TASKS["text-classification"]
    tallies = [task.tally(answers, [1] * sum(counts), ()) for answers in (model, reference)]
    return paired_differences(task.scores, *tallies, task.right_and_wrong(tallies[0]))[0]


def test_the_interval_is_paired_and_matches_the_normal_approximation():
    found = interval(60, 30, both=1200, neither=710)
    each_row = np.repeat([1, -1, 0], [60, 30, 1910])
    expected = stats.norm.interval(0.95, each_row.mean(), stats.sem(each_row))
    assert (found["metric"], found["difference"]) == ("accuracy", pytest.approx(0.015))
    assert (found["low"], found["high"]) == pytest.approx(expected, abs=0.0015)


@pytest.mark.parametrize(
    ("wins", "losses", "outcome"),
    [
        (60, 30, "gain"),
        (30, 60, "loss"),
        (50, 40, "no clear difference"),
        (4, 0, "no clear difference"),
        (9, 0, "gain"),
    ],
)
def test_a_difference_inside_its_interval_is_no_gain(wins, losses, outcome):
    assert interval(wins, losses, 800, 100)["outcome"] == outcome


def test_no_disagreement_on_few_rows_is_no_certainty():
    found = interval(0, 0, both=25, neither=5)
    assert found["low"] < -0.05 < found["difference"] == 0 < 0.05 < found["high"]


def test_calibration_error_by_hand():
    # Four rows at 0.9 of which two are right, and one at 0.5 that is right: 4/5 * 0.4 + 1/5 * 0.5.
    assert calibration_error(np.array([0.9] * 4 + [0.5]), np.array([1, 1, 0, 0, 1])) == pytest.approx(0.42)
    assert calibration_error(np.ones(3), np.ones(3, bool)) == 0


def test_separation_is_auroc_with_ties():
    familiar, other = np.random.default_rng(0).integers(0, 9, (2, 50)) + np.array([[2], [0]])
    assert separation(familiar, other) == pytest.approx(roc_auc_score([1] * 50 + [0] * 50, [*familiar, *other]))


@pytest.mark.parametrize("text", ["the film was great", "央行下调利率两市午后集体上涨"])
def test_a_typo_is_one_small_edit_in_any_script(text):
    variants = {perturb.typos(text, random.Random(seed)) for seed in range(50)}
    assert text not in variants
    assert {len(each) - len(text) for each in variants} == {-1, 0, 1}
    assert all(set(each) <= set(text) for each in variants)


def test_case_and_truncation():
    assert perturb.perturbed(["Nice one", "NBA总决赛", "总决赛"], "case") == ["NICE ONE", "nba总决赛", "总决赛"]
    assert perturb.perturbed([("一二三四五六七八九十", "a")], "truncation") == [("一二三四五六七", "a")]


@pytest.mark.parametrize(("rows", "outcome"), [(3, "no clear difference"), (20, "loss")])
def test_a_few_rows_that_lean_one_way_are_no_loss(rows, outcome):
    def mean(tallies, weights):
        return {"score": np.average(tallies[:, 0], weights=weights)}

    assert paired_differences(mean, np.zeros((rows, 1)), np.ones((rows, 1)))[0]["outcome"] == outcome
