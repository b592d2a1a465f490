import math

import pytest
import torch

from hf_distill import DistillError
from hf_distill.features.layer_map import layer_pairs
from hf_distill.losses import FEATURE_LOSSES, OUTPUT_LOSSES
from hf_distill.losses.features import feature_mse
from hf_distill.losses.logits import cross_entropy, forward_kl, mix_softened


def test_soft_loss_has_the_value_and_gradient_worked_out_by_hand():
    # At T = 2 the teacher is (3/4, 1/4) and the student (1/2, 1/2).
    student = torch.zeros(1, 2, requires_grad=True)
    value = forward_kl(student, torch.tensor([[2 * math.log(3), 0]]), temperature=2)
    value.sum().backward()
    assert value.item() == pytest.approx(4 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5)), abs=1e-6)
    assert student.grad[0].tolist() == pytest.approx([-0.5, 0.5])


def test_soft_loss_is_finite_for_a_class_that_the_teacher_rules_out():
    assert forward_kl(torch.zeros(1, 2), torch.tensor([[0, -math.inf]]), 1).item() == pytest.approx(math.log(2))


def test_losses_are_computed_in_fp32_with_one_value_for_each_position():
    logits = torch.zeros(2, 5, 3, dtype=torch.bfloat16)
    for value in (forward_kl(logits, logits, 2), feature_mse(logits, logits), cross_entropy(logits, logits[..., 0])):
        assert (value.shape, value.dtype) == ((2, 5), torch.float32)


def kl(first, second):
    return sum(p * math.log(p / q) for p, q in zip(first, second))


def logits(*rows):
    """With these probabilities at T = 2."""
    return 2 * torch.tensor(rows).log()


def sigmoid(value):
    return 1 / (1 + math.exp(-value))


HALVES, QUARTERS = (0.5, 0.5), (0.75, 0.25)
# name: (student, teacher, other inputs, the value for each unit)
ON_OUTPUTS = {
    "kl": (logits(HALVES), logits(QUARTERS), {}, [0.523249]),
    "reverse_kl": (logits(HALVES), logits(QUARTERS), {}, [0.575364]),
    "jsd": (logits(HALVES), logits(QUARTERS), {}, [2 * (kl(HALVES, (5 / 8, 3 / 8)) + kl(QUARTERS, (5 / 8, 3 / 8)))]),
    "mse": ([[1.0, 0]], [[3.0, 0]], {}, [2]),
    # The gold class is the second; without one, the target is the teacher's first.
    "dkd": (
        logits(*[(0.25, 0.5, 0.25)] * 2),
        logits(*[(0.6, 0.2, 0.2)] * 2),
        {"labels": torch.tensor([1, -100])},
        [
            4 * (kl((0.2, 0.8), HALVES) + 8 * kl(QUARTERS, HALVES)),
            4 * (kl((0.6, 0.4), (0.25, 0.75)) + 8 * kl(HALVES, (2 / 3, 1 / 3))),
        ],
    ),
    # Across classes r is 1 and -1. Across the two scored rows it is -1, whatever the third holds.
    "dist": (
        logits((0.6, 0.4), (0.7, 0.3), (0.1, 0.9)),
        logits((0.9, 0.1), (0.2, 0.8), (0.3, 0.7)),
        {"mask": torch.tensor([True, True, False])},
        [4 * (0 + 2), 4 * (2 + 2), 4 * (0 + 2)],
    ),
    # Any two logits become -1 and 1, so at T = 2 they are 1 apart, and KL is (2p - 1) times that.
    "standardized_kl": ([[0.0, 9], [5, 0]], [[3.0, 1], [3, 1]], {}, [4 * (2 * sigmoid(1) - 1), 0]),
    # The margins are off by 1, 3 and 2.
    "margin_mse": ([[5.0, 6, 8, 99]], [[0.0, 0, 0, 0]], {"mask": torch.tensor([[True] * 3 + [False]])}, [14 / 3]),
    "listwise": ([[0.0, 0, 99]], [[2 * math.log(3), 0, 0]], {"mask": torch.tensor([[True, True, False]])}, [0.523249]),
    "distance": ([[1.0, 0]], [[0.6, 0.8]], {}, [2 - 2 * 0.6]),
    "similarity": ([[1.0, 0], [0, 2]], [[1.0, 0, 0], [3, 4, 0]], {"mask": torch.ones(2, dtype=torch.bool)}, [0.36] * 2),
}
ONE, FLAT, PEAKED = [[[1.0], [0.0], [7.0]]], [[[0.0], [0.0], [7.0]]], [[[2.0], [0.0], [9.0]]]
# Each has two real positions, and a third that must not count.
ON_FEATURES = {
    "hidden_mse": ([[[0.0, 0], [1, 1], [0, 0]]], [[[1.0, 3], [1, 1], [0, 0]]], {}, [[5, 0, 0]]),
    "cosine": ([[[1.0, 0], [2, 2], [1, 1]]], [[[3.0, 4], [1, 1], [1, 1]]], {}, [[0.4, 0, 0]]),
    "pkd": ([[[5.0, 0], [1, 2], [3, 3]]], [[[3.0, 4], [9, 1], [0, 1]]], {}, [0.8]),
    # The matrices are [[1, 0], [0, 1]] / 2 and [[1, 1], [1, 1]] / 2.
    "gram": ([[[1.0, 0], [0, 1], [5, 5]]], [[[1.0, 1], [0, 0], [2, 7]]], {}, [2 * 0.25 / 4]),
    # k(s, s) = 1, k(t, t) has the mean 1/2, and so has k(s, t).
    "nst": (ONE, [[[3.0, 0], [0, 2], [4, 4]]], {}, [1 + 0.5 - 2 * 0.5]),
    # Energies (1, 0) and (3, 4), normalised.
    "attention_transfer": (ONE, [[[3**0.5], [2.0], [9]]], {}, [0.8]),
    # On a line at 0, 1, 2 against 0, 2, 1: two distances swap between 3/4 and 3/2, and the middle point changes.
    "rkd": (
        [[[0.0]], [[1.0]], [[2.0]]],
        [[[0.0]], [[2.0]], [[1.0]]],
        {"mask": torch.ones(3, 1, dtype=torch.bool)},
        [2 * 0.75**2 / 2 / 3, 0.75**2 / 2 / 3 + 2 * (2 * 1.5 / 9), 0.75**2 / 2 / 3 + 2 * (2 * 1.5 / 9)],
    ),
    # The first query's scores are (0, 0) and (4, 0).
    "attention_mse": ((FLAT, FLAT), (PEAKED, PEAKED), {}, [[8, 0]]),
    "attention_kl": ((FLAT, FLAT), (PEAKED, PEAKED), {}, [[kl((sigmoid(4), sigmoid(-4)), HALVES), 0]]),
    "minilm": ((FLAT, FLAT, PEAKED), (PEAKED,) * 3, {}, [[2 * kl((sigmoid(4), sigmoid(-4)), HALVES), 0]]),
}


@pytest.mark.parametrize("name", [*OUTPUT_LOSSES, *FEATURE_LOSSES])
def test_each_loss_has_the_value_worked_out_by_hand(name):
    *models, others, expected = (ON_OUTPUTS | ON_FEATURES)[name]
    student, teacher = (
        tuple(map(torch.tensor, each)) if isinstance(each, tuple) else torch.as_tensor(each) for each in models
    )
    learned = (student[0] if isinstance(student, tuple) else student).requires_grad_()
    known = {"temperature": 2, "mask": torch.tensor([[True, True, False]]), "heads": (1, 1)} | others

    value, expected = (OUTPUT_LOSSES | FEATURE_LOSSES)[name](student, teacher, **known), torch.tensor(expected).float()

    torch.testing.assert_close(value[..., : expected.shape[-1]], expected, atol=1e-5, rtol=1e-5)
    assert torch.autograd.grad(value.sum(), learned)[0].isfinite().all()


@pytest.mark.parametrize("width", [3, 12])
def test_the_gram_term_equals_its_definition_between_two_layers(width):
    ours, ours_before, theirs, theirs_before = torch.randn(4, 2, 5, width, generator=torch.Generator().manual_seed(0))
    expected = (ours_before.mT @ ours / 5 - theirs_before.mT @ theirs / 5).square().mean((1, 2))
    value = FEATURE_LOSSES["gram"](
        ours, theirs, mask=torch.ones(2, 5, dtype=torch.bool), earlier=(ours_before, theirs_before)
    )
    torch.testing.assert_close(value, expected)


def test_hard_loss_is_zero_without_a_label():
    assert cross_entropy(torch.zeros(2, 4), torch.tensor([1, -100])).tolist() == pytest.approx([math.log(4), 0])


def test_feature_error_is_averaged_over_features():
    assert feature_mse(torch.zeros(1, 2), torch.tensor([[1.0, 3.0]])).item() == 5


@pytest.mark.parametrize("temperature", [1, 3])
def test_teachers_are_mixed_as_probabilities_not_as_logits(temperature):
    logits = [temperature * torch.tensor(probabilities).log() for probabilities in ([0.9, 0.1], [0.5, 0.5])]
    mixed = mix_softened(logits, [0.5, 0.5], temperature)
    assert (mixed / temperature).softmax(-1).tolist() == pytest.approx([0.7, 0.3])


@pytest.mark.parametrize(
    ("layer_map", "depths", "expected"),
    [
        ("uniform", (4, 12), [(1, 3), (2, 6), (3, 9), (4, 12)]),
        ("uniform", (3, 4), [(1, 2), (2, 3), (3, 4)]),
        ("uniform", (3, 2), [(1, 1), (2, 2), (3, 2)]),
        ("last", (3, 12), [(1, 10), (2, 11), (3, 12)]),
        ("last", (3, 2), [(2, 1), (3, 2)]),
        ([(0, 0), (2, 12)], (2, 12), [(0, 0), (2, 12)]),
    ],
)
def test_layer_maps(layer_map, depths, expected):
    assert layer_pairs(layer_map, *depths) == expected


@pytest.mark.parametrize(("pair", "role"), [((3, 1), "student"), ((1, 13), "teacher"), ((-1, 1), "student")])
def test_a_layer_out_of_range_is_refused(pair, role):
    with pytest.raises(DistillError, match=f"the {role} has no layer"):
        layer_pairs([pair], 2, 12)
