"""The trainer's loss and updates, against references that share no code with it."""

import copy

import pytest
import torch
from torch.nn import functional
from transformers import DataCollatorWithPadding, Trainer

from hf_distill import DistillError
from hf_distill.compat import GROUP_BY_LENGTH
from tests import every_task, tiny
from tests.two_processes import CASES, run_case, run_task


def reference_terms(student, teacher, projectors, batch, temperature=4.0):
    inputs = {name: value for name, value in batch.items() if name != "labels"}
    ours = student(**inputs, output_hidden_states=True)
    with torch.no_grad():
        theirs = teacher.eval()(**inputs, output_hidden_states=True)
    p, q = (theirs.logits / temperature).softmax(-1), (ours.logits / temperature).softmax(-1)
    real = batch["attention_mask"].bool()
    errors = [
        (project(ours.hidden_states[low])[real] - theirs.hidden_states[high][real]).square().mean()
        for project, (low, high) in zip(projectors, [(1, 2), (2, 4)], strict=True)
    ]
    soft = temperature**2 * (p * (p / q).log()).sum(-1).mean()
    return soft, functional.cross_entropy(ours.logits, batch["labels"]), sum(errors) / 2


def whole_batch(dataset):
    return DataCollatorWithPadding(tiny.tokenizer())(list(dataset.remove_columns("text")))


@pytest.mark.parametrize("max_grad_norm", [0.0, 0.1])
def test_three_steps_equal_a_handwritten_loop(max_grad_norm):
    data = tiny.dataset(unlabelled_every=3)
    trainer = tiny.trainer(train_dataset=data, hidden_weight=0.5, num_train_epochs=3, max_grad_norm=max_grad_norm)
    student, projectors = copy.deepcopy(trainer.model), copy.deepcopy(trainer.projectors.maps)
    parameters = [*student.parameters(), *projectors.parameters()]
    optimizer, history = torch.optim.SGD(parameters, lr=0.05), []
    for _ in range(3):
        soft, hard, hidden = reference_terms(student, tiny.teacher(), projectors, whole_batch(data))
        optimizer.zero_grad()
        (0.7 * soft + 0.3 * hard + 0.5 * hidden).backward()
        torch.nn.utils.clip_grad_norm_(parameters, max_grad_norm or float("inf"))
        optimizer.step()
        history.append([soft.item(), hard.item(), hidden.item()])

    trainer.train()

    torch.testing.assert_close(tiny.weights(trainer), torch.cat([p.flatten() for p in parameters]), atol=2e-6, rtol=0)
    for name, expected in zip(("soft_loss", "hard_loss", "hidden_loss"), zip(*history)):
        assert tiny.logged(trainer, name) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("alpha", "term"), [(1, 0), (0, 1)])
def test_alpha_at_its_ends_selects_one_term(alpha, term):
    trainer = tiny.trainer(alpha=alpha, temperature=2)
    terms = reference_terms(trainer.model, tiny.teacher(), [torch.nn.Linear(16, 24)] * 2, tiny.first_batch(trainer), 2)
    assert tiny.loss(trainer) == pytest.approx(terms[term].item(), abs=1e-6)


@pytest.mark.parametrize("labels", ["some", "none", "no column"])
@pytest.mark.parametrize("architecture", ["bert", "modernbert"])
def test_accumulation_does_not_change_the_update(labels, architecture):
    data = tiny.dataset(22, unlabelled_every=3 if labels == "some" else 1)
    data = data.remove_columns("labels") if labels == "no column" else data
    whole, split = (
        tiny.trained(
            model=tiny.model(architecture),
            train_dataset=data,
            hidden_weight=0.5,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=16 // size,
        )
        for size in (16, 4)
    )
    assert tiny.distance(whole, split) < 1e-6
    assert tiny.logged(split) == pytest.approx(tiny.logged(whole), abs=2e-4)
    assert tiny.weights(whole).isfinite().all()
    assert labels != "none" or tiny.logged(split, "hard_loss") == [0, 0]


def test_two_processes_make_the_update_of_one(tmp_path):
    tiny.torchrun("-m", "tests.two_processes", tmp_path)
    for case in CASES:
        alone = run_case(case, batch_size=16, accumulation=1, folder=tmp_path / "alone")
        first, second = (torch.load(tmp_path / f"{case}-{rank}.pt", weights_only=False) for rank in (0, 1))
        assert torch.equal(first["weights"], second["weights"]), case
        assert (first["weights"] - alone["weights"]).abs().max() < 2e-6, case
        assert first["eval_loss"] == pytest.approx(alone["eval_loss"], abs=1e-5), case
        assert first["predictions"] == pytest.approx(alone["predictions"], abs=1e-4), case
        for ours, expected in zip(first["log"], alone["log"], strict=True):
            assert ours == pytest.approx(expected, abs=2e-4), case
            parts = 0.7 * ours["soft_loss"] + 0.3 * ours["hard_loss"] + 0.5 * ours["hidden_loss"]
            assert parts == pytest.approx(ours["loss"], abs=1e-4), case
    for task in every_task.NAMES:
        alone = run_task(task, batch_size=16, folder=tmp_path / "alone")
        first, second = (torch.load(tmp_path / f"{task}-{rank}.pt") for rank in (0, 1))
        assert torch.equal(first["weights"], second["weights"]), task
        assert (first["weights"] - alone["weights"]).abs().max() < 2e-6, task
        assert first["eval_loss"] == pytest.approx(alone["eval_loss"], rel=1e-4), task


def test_padding_changes_nothing():
    collators = [DataCollatorWithPadding(tiny.tokenizer(), pad_to_multiple_of=multiple) for multiple in (None, 48)]
    tight, padded = (tiny.loss(tiny.trainer(data_collator=c, hidden_weight=1, teacher_cache="off")) for c in collators)
    assert padded == pytest.approx(tight, abs=1e-5)


def test_a_copy_of_the_teacher_has_no_loss():
    trainer = tiny.trainer(model=tiny.teacher(), alpha=1, hidden_weight=1)
    assert tiny.loss(trainer) == pytest.approx(0, abs=1e-5)
    assert list(trainer.projectors.parameters()) == []


@pytest.mark.parametrize("ours", [{"alpha": 0}, {"teacher_model": None}])
def test_labels_alone_with_smoothing_equal_the_stock_trainer(ours):
    options = {"label_smoothing_factor": 0.1, "per_device_train_batch_size": 8}
    stock = Trainer(
        tiny.model(), tiny.arguments(**options), train_dataset=tiny.dataset(), processing_class=tiny.tokenizer()
    )
    stock.train()
    assert tiny.distance(tiny.trained(**ours, **options), stock) < 1e-6


@pytest.mark.parametrize("uses_count", [True, False])
def test_compute_loss_func_is_the_hard_term(uses_count):
    def doubled(outputs, labels, num_items_in_batch=None):
        if uses_count:
            return 2 * functional.cross_entropy(outputs.logits, labels, reduction="sum") / num_items_in_batch
        return 2 * functional.cross_entropy(outputs.logits, labels)

    shared = {"train_dataset": tiny.dataset(unlabelled_every=2), "alpha": 0}
    split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8}
    custom = tiny.trained(compute_loss_func=doubled, **shared, **split)
    assert tiny.distance(custom, tiny.trained(learning_rate=0.1, **shared)) < 1e-6


def test_balanced_class_weights_give_each_class_the_same_say():
    data = tiny.dataset(8).remove_columns("labels").add_column("labels", [0, 0, 0, 0, 0, 0, 2, -100])
    batch = whole_batch(data)
    labels = batch.pop("labels")
    each = functional.cross_entropy(tiny.model()(**batch).logits, labels, reduction="none")
    for weights in ("balanced", f"{7 / 12},1,3.5"):
        trainer = tiny.trainer(train_dataset=data, alpha=0, class_weights=weights)
        assert tiny.loss(trainer) == pytest.approx((each[:6].mean() + each[6]).item() / 2, abs=1e-6)


def test_gradient_checkpointing_does_not_change_the_update():
    plain, checkpointed = (tiny.trained(hidden_weight=5, gradient_checkpointing=on) for on in (False, True))
    assert tiny.distance(plain, checkpointed) < 1e-6


def test_mixed_precision_covers_the_teacher_and_the_projectors_but_not_the_weights():
    trainer = tiny.trainer(model=tiny.model().half(), bf16=True, hidden_weight=1)
    seen = []
    for module in (trainer.teacher_model.classifier, trainer.projectors.maps[0], trainer.model.classifier):
        module.register_forward_hook(lambda _module, _inputs, output: seen.append(output.dtype))
    trainer.train()
    assert seen == [torch.bfloat16] * 3
    assert {parameter.dtype for parameter in trainer.model.parameters()} == {torch.float32}
    assert tiny.logged(trainer) == pytest.approx(tiny.logged(tiny.trained(hidden_weight=1)), rel=0.02)


def test_a_non_finite_loss_stops_the_run_and_names_the_term():
    student = tiny.model()
    student.classifier.bias.data[0] = float("nan")
    with pytest.raises(DistillError, match=r"at step 1, in the term\(s\) 'soft', 'hard'\. Lower learning_rate"):
        tiny.trained(model=student, hidden_weight=1)


@pytest.mark.parametrize("loss", ["reverse_kl", "jsd"])
def test_a_student_that_has_diverged_is_not_given_a_soft_loss_of_zero(loss):
    student = tiny.model()
    student.classifier.bias.data[0] = float("nan")
    with pytest.raises(DistillError, match="at step 1, in the term"):
        tiny.trained(model=student, soft_loss=loss, alpha=1)


def test_length_groups_cut_the_padding_and_cover_each_row_once_an_epoch():
    trainer = tiny.trainer(train_dataset=tiny.dataset(203), per_device_train_batch_size=8, **GROUP_BY_LENGTH)
    epochs = []
    for trainer.state.epoch in (0, 1):
        batches = list(trainer.get_train_dataloader())
        masks = torch.cat([batch["attention_mask"].flatten() for batch in batches])
        assert masks.float().mean() > 0.93
        epochs.append([tuple(row[row > 0].tolist()) for batch in batches for row in batch["input_ids"]])
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(map(tuple, trainer.train_dataset["input_ids"]))
    assert epochs[0] != epochs[1]
