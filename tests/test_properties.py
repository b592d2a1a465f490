"""Seeded property tests."""

import csv
import math
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import special

from hf_distill.data.readers import read_table
from hf_distill.data.rows import Rows
from hf_distill.data.splits import complete_splits
from hf_distill.data.table import ReadOptions
from hf_distill.features.layer_map import layer_pairs
from hf_distill.losses.logits import forward_kl, mix_softened

quick = settings(
    derandomize=True, database=None, max_examples=60, deadline=None, suppress_health_check=list(HealthCheck)
)
logits = st.lists(st.floats(-30, 30, width=32), min_size=4, max_size=4).map(torch.tensor)
temperatures = st.floats(0.5, 10)
cells = st.text(st.sampled_from([*"ab07 ,;\t|\"'\n=中😀"]), min_size=1, max_size=12).map(str.strip).filter(bool)


@quick
@given(logits, logits, temperatures, st.floats(-10, 10))
def test_soft_loss_is_a_scaled_divergence_that_ignores_a_shift(student, teacher, temperature, shift):
    p, q = (special.softmax(each.double().numpy() / temperature) for each in (teacher, student))
    expected = pytest.approx(temperature**2 * special.rel_entr(p, q).sum(), rel=1e-3, abs=1e-3)
    assert forward_kl(student, teacher, temperature).item() == expected
    assert forward_kl(student + shift, teacher, temperature).item() == expected


@quick
@given(logits, logits, temperatures, st.floats(0, 1))
def test_mixed_logits_soften_to_the_weighted_mean(first, second, temperature, weight):
    mixed = (mix_softened([first, second], [weight, 1 - weight], temperature) / temperature).softmax(-1)
    expected = weight * (first / temperature).softmax(-1) + (1 - weight) * (second / temperature).softmax(-1)
    torch.testing.assert_close(mixed, expected, atol=1e-5, rtol=1e-4)


@quick
@given(st.sampled_from(["uniform", "last"]), st.integers(1, 48), st.integers(1, 48))
def test_a_layer_map_stays_in_range_keeps_the_order_and_ends_at_the_top(kind, student, teacher):
    pairs = layer_pairs(kind, student, teacher)
    assert pairs[-1] == (student, teacher)
    assert all(1 <= low <= student and 1 <= high <= teacher for low, high in pairs)
    assert all(a < b and (c < d or (c == d and student > teacher)) for (a, c), (b, d) in pairwise(pairs))
    assert kind == "last" or pairs[0][1] == math.ceil(teacher / student)


@quick
@given(st.lists(st.integers(0, 500), max_size=200), st.randoms(use_true_random=False))
def test_splits_lose_no_row_part_no_duplicates_and_move_no_old_row(added, random):
    def placed(numbers):
        rows = [(random.choice(["text {}", " TEXT  {}"]).format(number), number % 3) for number in numbers]
        splits = complete_splits({"train": Rows.write(rows, Path())})
        parts = {name: getattr(splits, name) for name in ("train", "validation", "test")}
        assert sorted(np.concatenate([part.positions for part in parts.values()])) == list(range(len(rows)))
        return {(int(text.split()[1]), name) for name, part in parts.items() for text in part.inputs()}

    old, new = placed(range(100)), placed(random.sample([*range(100), *added], 100 + len(added)))
    assert old <= new
    assert len(new) == len({*range(100), *added})


@quick
@given(
    st.lists(st.tuples(cells, cells), min_size=1, max_size=8),
    st.sampled_from(",;|"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([("utf-8", "utf-8"), ("utf-8-sig", "utf-8"), ("gb18030", "gb18030"), ("utf-16", "utf-16")]),
    st.sampled_from([[], [["Export"]], [["Export", ""], ["", ""]]]),
)
def test_a_table_reads_back_however_it_was_saved(rows, separator, line_end, quoting, encodings, titles):
    with open("a.csv", "w", newline="", encoding=encodings[0]) as file:
        csv.writer(file, delimiter=separator, lineterminator=line_end, quoting=quoting).writerows(
            [*titles, ("Text", "label"), *rows]
        )
    table = read_table(Path("a.csv"), ReadOptions(encodings[1]))
    assert [tuple(row.values()) for row in table.rows] == rows
