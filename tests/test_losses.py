import math

import pytest
import torch

from hf_distill import DistillError
from hf_distill.features.layer_map import layer_pairs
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
